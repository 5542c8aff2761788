"""The summary as a data frame, whose rows go by their positions or by the model's coordinate labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas
from numpy.typing import NDArray

from mixwell.export import Labels, element_labels


def summary_frame(
    table: NDArray[Any],
    columns: Sequence[str],
    shapes: Mapping[str, tuple[int, ...]],
    chosen: Sequence[str],
    labels: Labels,
    labelled: bool | None,
) -> pandas.DataFrame:
    """`table` has a row for each element of each of `shapes`. `labelled` is `summary`'s `labels`."""
    ends = dict(zip(shapes, np.cumsum([np.prod(x, dtype=int) for x in shapes.values()]), strict=True))
    rows: list[int] = []
    names: list[str] = []
    shown: dict[str, str] = {}
    for name in chosen:
        by_position = list(element_labels(name, shapes[name]))
        rows += range(ends[name] - len(by_position), ends[name])
        by_label = by_position if labelled is False else labels.element_names(name, shapes[name])
        names += by_label if labelled else by_position
        if not labelled and _unambiguous(by_position, by_label):
            shown |= {one: other for one, other in zip(by_position, by_label, strict=True) if one != other}
    return pandas.DataFrame(table[rows], _index_showing(names, shown) if shown else names, list(columns))


def batch_frame(
    tables: Sequence[NDArray[Any]],
    columns: Sequence[str],
    entries: Sequence[int],
    layouts: Sequence[Mapping[str, tuple[int, ...]]],
) -> pandas.DataFrame:
    """The summaries of these entries, one below another. Like entries share one layout object."""
    numbers: dict[str, int] = {}
    codes = {
        id(shapes): [
            numbers.setdefault(x, len(numbers)) for name in shapes for x in element_labels(name, shapes[name])
        ]
        for shapes in {id(each): each for each in layouts}.values()
    }
    rows = [codes[id(shapes)] for shapes in layouts]
    places = np.repeat(np.arange(len(rows)), np.array([len(each) for each in rows], int))
    index = pandas.MultiIndex(
        [list(entries), list(numbers)],
        [places, np.concatenate([*rows, []]).astype(int)],
        names=["entry", "variable"],
    )
    return pandas.DataFrame(np.concatenate([*tables, np.empty((0, len(columns)))]), index, list(columns))


def _unambiguous(by_position: list[str], by_label: list[str]) -> bool:
    """False if a label is repeated, or reads as another row's position, as the labels 1, 2, 3 do."""
    pairs = zip(by_position, by_label, strict=True)
    changed = [label for position, label in pairs if label != position]
    return len(set(changed)) == len(changed) and set(changed).isdisjoint(by_position)


def _index_showing(names: list[str], shown: Mapping[str, str]) -> pandas.Index:
    """An index that holds `names`, prints them as `shown` has them, and finds a row by either."""
    held = {label: name for name, label in shown.items()}

    def as_held(key: Any) -> Any:
        return held.get(key, key) if isinstance(key, str) else key

    # Slicing and sorting keep the class of an index but not its attributes, so the class has the labels.
    class LabelledIndex(pandas.Index):
        def get_loc(self, key: Any) -> Any:
            return super().get_loc(as_held(key))

        def get_indexer(self, target: Any, *arguments: Any, **options: Any) -> Any:
            keys = [as_held(key) for key in target]
            return self._plain().get_indexer(pandas.Index(keys, tupleize_cols=False), *arguments, **options)

        def __contains__(self, key: Any) -> bool:
            return super().__contains__(as_held(key))

        def _plain(self) -> pandas.Index:
            return pandas.Index(self.to_numpy(), name=self.name)

        def _printed(self) -> pandas.Index:
            return pandas.Index([shown.get(name, name) for name in self], name=self.name)

        def _format_flat(self, **options: Any) -> Any:  # pandas 2.2 and later print rows with this
            return self._printed()._format_flat(**options)

        def __reduce__(self) -> Any:
            return self._plain().__reduce__()

    # A subclass can look up Python objects, but not pandas' own string type.
    return LabelledIndex._simple_new(np.array(names, object))
