"""Draws for other libraries: ArviZ and matplotlib."""

import datetime
import importlib
import itertools
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError, ModelError, PreconditionError, emit
from mixwell.version import __version__

_PLOTTED_CHAINS = 4
_DRAW_AXES = ("chain", "draw")


@dataclass(frozen=True)
class Labels:
    """What a model's library knows of it besides its density. It stays on the client."""

    dims: Mapping[str, Sequence[str | None]] = field(default_factory=dict)  # None: an axis with no name
    coords: Mapping[str, Any] = field(default_factory=dict)
    observed: dict[str, NDArray[Any]] = field(default_factory=dict)
    constant: dict[str, NDArray[Any]] = field(default_factory=dict)

    def updated(
        self, dims: Mapping[str, Sequence[str | None] | None] | None, coords: Mapping[str, Any] | None
    ) -> "Labels":
        if not all(x is None or isinstance(x, Mapping) for x in (dims, coords)):
            raise InvalidArgumentError("dims and coords must be dicts, as in dims={'theta': ['school']}")
        named = {name: _as_axes(name, axes) for name, axes in (dims or {}).items()}
        return replace(self, dims={**self.dims, **named}, coords={**self.coords, **(coords or {})})

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse dims that do not fit variables of these shapes, or the data. Front ends call it."""
        lengths = {dim: (len(labels), "its coords have") for dim, labels in self.coords.items()}
        data = {name: array.shape for name, array in (self.observed | self.constant).items()}
        for name, shape in {**data, **shapes}.items():
            if len(dims := self.dims.get(name) or ()) > len(shape):
                raise ModelError(
                    f"{name!r} has shape {shape}, but the {len(dims)} dims {tuple(dims)}; name at most "
                    f"{len(shape)}, or correct its shape"
                )
            for dim, length in zip(dims, shape, strict=False):
                expected, source = lengths.setdefault(dim or "", (length, f"{name!r} has"))
                if dim and length != expected:
                    raise ModelError(
                        f"{name!r} has {length:,} entries along the dim {dim!r}, but {source} {expected:,}; "
                        "correct its dims, its shape or the coords"
                    )

    def element_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """As `element_labels`, with a coordinate's labels in place of positions: "beta[north, 1]"."""
        dims = itertools.chain(self.dims.get(name) or (), itertools.repeat(None))
        axes = []
        for dim, length in zip(dims, shape, strict=False):
            labels = self.coords.get(dim, ()) if dim else ()
            axes.append([label_text(x) for x in (labels if len(labels) == length else range(length))])
        return [f"{name}[{', '.join(index)}]" if shape else name for index in itertools.product(*axes)]

    def saved(self) -> dict[str, Any]:
        dims = {name: list(axes or ()) for name, axes in self.dims.items()}
        coords = {dim: _as_coordinate(labels) for dim, labels in self.coords.items()}
        return {"dims": dims, "coords": coords, "observed": self.observed, "constant": self.constant}

    @classmethod
    def from_saved(cls, state: Mapping[str, Any]) -> "Labels":
        return cls(state["dims"], state["coords"], state["observed"], state["constant"])

    def renamed(self, new: Mapping[str, str]) -> "Labels":
        """The axes `chain` and `draw` keep their names."""
        axes = {name: other for name, other in new.items() if name not in _DRAW_AXES}
        for name, other in new.items():  # an axis with no name follows its variable
            unnamed = (dim for dim in self.coords if str(dim).startswith(f"{name}_dim_"))
            axes |= {dim: other + dim.removeprefix(name) for dim in unnamed}
        dims = {new.get(name, name): [x and axes.get(x, x) for x in old] for name, old in self.dims.items()}
        return replace(self, dims=dims, coords={axes.get(dim, dim): x for dim, x in self.coords.items()})

    def axes(self, name: str, count: int, partial: bool) -> list[str]:
        """A likelihood is `partial`: it has only the first axes of a multivariate observation."""
        given = list(self.dims.get(name) or ())
        if (named := len(given)) > count and not partial:
            raise InvalidArgumentError(f"dims[{name!r}] names {named} axes of {count}; name at most those")
        return [(axis < named and given[axis]) or f"{name}_dim_{axis}" for axis in range(count)]


def _as_axes(name: str, axes: Any) -> list[str | None]:
    if axes is None or isinstance(axes, str):
        return [] if axes is None else [axes]
    if not np.iterable(axes) or not all(isinstance(axis, Hashable) for axis in axes):
        raise InvalidArgumentError(f"dims[{name!r}] is {axes!r}; give a name or None for each axis")
    return list(axes)


def label_text(label: Any) -> str:
    """The parts of a tuple are joined with no quotes, and a time at midnight is its date."""
    if isinstance(label, tuple):
        return f"({', '.join(map(label_text, label))})"
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    return str(label).removesuffix(" 00:00:00") if isinstance(label, datetime.datetime) else str(label)


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PreconditionError(
            f"this needs {module.partition('.')[0]}; install it, or Mixwell's `{extra}` extra ({error})"
        ) from error


def element_labels(name: str, shape: tuple[int, ...]) -> Iterator[str]:
    """In row-major order: "beta[0, 1]"."""
    return (f"{name}{list(index)}" if shape else name for index in np.ndindex(*shape))


def to_arviz(
    groups: Mapping[str, Mapping[str, NDArray[Any]]], attributes: dict[str, Any], labels: Labels | None = None
) -> Any:
    """Builds the data sets itself, because `from_dict` means different things in ArviZ 0.x and 1.x."""
    arviz, xarray = import_extra("arviz", "arviz"), import_extra("xarray", "arviz")
    attributes = attributes | {"inference_library": "mixwell", "inference_library_version": __version__}
    labels = labels or Labels()
    data = {"observed_data": labels.observed, "constant_data": labels.constant}
    groups = {**groups, **{group: arrays for group, arrays in data.items() if arrays}}
    new = _new_names([*itertools.chain(*groups.values())], labels)
    labels, datasets = labels.renamed(new), {}
    for group, arrays in groups.items():
        arrays = {new.get(name, name): array for name, array in arrays.items()}
        first = [] if group in data else list(_DRAW_AXES)
        names = Labels() if group == "sample_stats" else labels
        variables = {
            name: (first + names.axes(name, array.ndim - len(first), group == "log_likelihood"), array)
            for name, array in arrays.items()
        }
        try:
            dataset = xarray.Dataset(variables, attrs=attributes)
            axes = {dim: size for dim, size in dataset.sizes.items() if dim not in variables}
            coords = {dim: labels.coords.get(dim, np.arange(size)) for dim, size in axes.items()}
            datasets[group] = dataset.assign_coords({dim: _as_coordinate(x) for dim, x in coords.items()})
        except ValueError as error:
            raise InvalidArgumentError(f"dims and coords do not fit {group}: {error}; correct them") from None
    old = arviz.__version__.startswith("0.")
    return arviz.InferenceData(**datasets) if old else xarray.DataTree.from_dict(datasets)


def _new_names(variables: Sequence[str], labels: Labels) -> dict[str, str]:
    """For what ArviZ cannot hold. Trees and netCDF take a slash, as from NumPyro's `scope`, for a path."""
    axes = [axis for named in labels.dims.values() for axis in named if isinstance(axis, str)]
    new, taken = {}, {*_DRAW_AXES, *variables, *axes}
    for name in sorted(taken):
        if "/" in name or (name in _DRAW_AXES and name in variables):
            new[name] = name.replace("/", ".")
            while new[name] in taken:
                new[name] += "_"
            taken.add(new[name])
    if new:
        changes = ", ".join(f"{name!r} is called {other!r}" for name, other in new.items())
        emit([f"ArviZ keeps 'chain' and 'draw' for axes and takes no '/' in a name, so {changes}."])
    return new


def _as_coordinate(values: Any) -> Any:
    """One label to an entry, each unchanged. NumPy alone would split tuples, and turn mixed types to text."""
    if hasattr(values, "dtype") and np.ndim(values) == 1:
        return np.asarray(values)
    if isinstance(values, str) or not np.iterable(values):
        raise ValueError(f"{values!r} is not a list of labels")
    labels = [tuple(x) if isinstance(x, list | np.ndarray) else x for x in values]
    plain = all(isinstance(x, str) for x in labels) or all(isinstance(x, numbers.Number) for x in labels)
    plain = plain or all(isinstance(x, np.datetime64) for x in labels)
    return np.asarray(labels) if plain else np.fromiter(labels, object)


def plot_traces(draws: Mapping[str, NDArray[Any]], names: Sequence[str], rows: int) -> Any:
    pyplot = import_extra("matplotlib.pyplot", "plot")
    elements = (
        (label, draws[name].reshape(*draws[name].shape[:2], -1)[..., place])
        for name in names
        for place, label in enumerate(element_labels(name, draws[name].shape[2:]))
    )
    shown = list(itertools.islice(elements, rows))
    figure = pyplot.figure(figsize=(9, 0.4 + 1.3 * len(shown)), layout="constrained")
    axes = figure.subplots(len(shown), 2, squeeze=False, width_ratios=(1, 2))
    for (label, values), (density, trace) in zip(shown, axes, strict=True):
        density.hist(values[np.isfinite(values)].astype(float), bins=60, density=True, color="0.55")
        density.set(ylabel=label, yticks=[])
        trace.plot(values[:_PLOTTED_CHAINS].T, linewidth=0.5, alpha=0.8)
        trace.margins(x=0)
    axes[0, 0].set_title("all chains", fontsize="medium")
    axes[0, 1].set_title(f"first {min(len(shown[0][1]), _PLOTTED_CHAINS)} chains", fontsize="medium")
    axes[-1, 1].set_xlabel("draw")
    return figure
