"""Sorts the targets of a batch into groups that share one graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError, MixwellError
from mixwell.modeling.targets import Target


@dataclass(frozen=True)
class TargetGroup:
    """Targets whose graphs are the same, node for node, and differ only in data."""

    entries: list[int]  # places in the input
    target: Target  # the shared graph, with the first entry's data. Its probe, if any, is of that entry.
    # For each data node that may differ between entries, by its name: (len(entries), *its shape).
    data: dict[str, NDArray[Any]] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)  # each entry's true number of rows; [] without padding
    capacity: int = 0  # the padded number of rows, or 0
    # The padded axis of each variable and likelihood that has one. An entry's part of that axis is the
    # first `length - (capacity - rows)` places.
    row_axes: dict[str, int] = field(default_factory=dict)


def group_targets(targets: Sequence[Target]) -> tuple[list[TargetGroup], dict[int, MixwellError]]:
    """Each place in `targets` is in one group, or has an error."""
    groups: list[TargetGroup] = []
    errors: dict[int, MixwellError] = {}
    for place, target in enumerate(targets):
        if isinstance(target, Target):
            groups.append(TargetGroup([place], target))
        else:
            errors[place] = InvalidArgumentError(
                f"targets[{place}] is a {type(target).__name__}; pass targets, such as those of `with_data`"
            )
    return groups, errors
