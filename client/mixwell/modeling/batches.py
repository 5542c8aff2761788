"""Sorts the targets of a batch into groups that share one graph."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError, MixwellError, emit
from mixwell.modeling.graph import Graph
from mixwell.modeling.padding import PaddedGraph, stack_padded
from mixwell.modeling.positions import Array
from mixwell.modeling.probe import Probe, encode_probe, with_probe
from mixwell.modeling.regression import RegressionGraph
from mixwell.modeling.row_laws import Length
from mixwell.modeling.sharing import Form, Match, TemplateFinder, capacity_for, form_of
from mixwell.modeling.symbolic import Inputs, SymbolicTarget
from mixwell.modeling.targets import PendingProbe, Regression, Target
from mixwell.modeling.templates import Template
from mixwell.v1 import target_pb2
from mixwell.wire.transport import Sender, Uploaded

_COMPARED_ENTRIES = 64  # in the choice of a probe; a batch has thousands


@dataclass(frozen=True)
class TargetGroup:
    """Targets whose graphs are the same, node for node, and differ only in data."""

    entries: list[int]  # places in the input, not always in order
    target: Target  # the shared graph, with the first entry's data. Its probe, if any, is of that entry.
    # For each data node that may differ between entries, by its name: (len(entries), *its shape).
    data: dict[str, NDArray[Any]] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)  # each entry's true number of rows; [] without padding
    capacity: int = 0  # the padded number of rows, or 0
    # The padded axis of each variable and likelihood that has one. An entry's part of that axis is the
    # first `length - (capacity - rows)` places.
    row_axes: dict[str, int] = field(default_factory=dict)
    # Each entry's own `Graph.start`, (len(entries), dim), if the library has one. It may depend on the data.
    starts: Array | None = None
    # The number of the group whose probe stands for this one's. If that probe fails, this group must too.
    probed_in: int | None = None


@dataclass(eq=False)
class _Entry:
    place: int
    target: SymbolicTarget
    inputs: Inputs
    rows: int = 0
    start: Array | None = None


@dataclass(eq=False)
class _Members:
    """A group, before its graph is built."""

    match: Match
    capacity: int
    entries: list[_Entry] = field(default_factory=list)
    get_probe: Callable[[], Probe | None] | None = None


@dataclass(frozen=True, eq=False)
class _SharedGraph(Target):
    graph: Graph
    first: _Entry
    get_probe: Callable[[], Probe | None] | None

    def _target_message(self, send: Sender) -> target_pb2.Target:
        target, pending = self._message_without_probe(send)
        return with_probe(target, pending(send) if pending else None)

    def _message_without_probe(self, send: Sender) -> tuple[target_pb2.Target, PendingProbe | None]:
        target, get_probe = self.graph._target_message(send), self.get_probe
        if self.first.start is not None:
            target.graph.start.extend(self.first.start)
        return target, (lambda send: encode_probe(get_probe(), send)) if get_probe else None

    def _unconstrain(self, values: Mapping[str, Any]) -> Any:
        return self.first.target._unconstrain(values)


def group_targets(targets: Sequence[Target]) -> tuple[list[TargetGroup], dict[int, MixwellError]]:
    """Each place in `targets` is in one group, or has an error.

    A target that can share nothing is a group of its own. It is traced only when its message is asked for,
    which may then raise.
    """
    groups: list[TargetGroup] = []
    errors: dict[int, MixwellError] = {}
    by_origin: dict[Hashable, list[_Entry]] = defaultdict(list)
    for place, target in enumerate(targets):
        try:
            if symbolic := _as_symbolic(place, target):
                entry = _Entry(place, symbolic, symbolic._inputs())
                by_origin[symbolic._origin()].append(entry)
            else:
                groups.append(TargetGroup([place], target))
        except MixwellError as error:
            errors[place] = error
    for entries in by_origin.values():
        _refuse_overwritten_data(entries)
        _warn_of_shared_arrays({entry.place: targets[entry.place] for entry in entries})
        shared, alone = _sorted_by_template(entries, errors)
        groups += [TargetGroup([entry.place], targets[entry.place]) for entry in alone]
        for family in shared:
            _choose_probe(family, errors)
            family = [members for members in family if members.entries]
            probed = next((len(groups) + at for at, members in enumerate(family) if members.get_probe), None)
            groups += [_build_group(members, probed) for members in family]
    return groups, dict(sorted(errors.items()))


def _as_symbolic(place: int, target: Any) -> SymbolicTarget | None:
    if not isinstance(target, Target):
        raise InvalidArgumentError(
            f"targets[{place}] is a {type(target).__name__}; pass targets, such as those of `with_data`"
        )
    if isinstance(target, Regression) and not any(isinstance(x, Uploaded) for x in (target.X, target.y)):
        return RegressionGraph(target)
    return target if isinstance(target, SymbolicTarget) else None


def _refuse_overwritten_data(entries: list[_Entry]) -> None:
    """As after a loop of `pm.set_data` and `from_pymc`, whose targets all hold the last data."""

    def arrays(entry: _Entry) -> list[int]:
        return [id(x) for x in entry.inputs.values() if isinstance(x, np.ndarray)]

    for entry in (each for each in entries if each.target._is_outdated()):
        for other in entries:
            if other.target is not entry.target and arrays(entry) and arrays(other) == arrays(entry):
                raise InvalidArgumentError(
                    f"the data of targets[{entry.place}] changed after it was made, and are now those of "
                    f"targets[{other.place}]; make one target, and the others from it with with_data"
                )


def _warn_of_shared_arrays(targets: Mapping[int, Target]) -> None:
    """As after a loop that refills one dict or buffer, and makes a `Model` or a `Regression` of it."""
    first_with: dict[tuple[int, ...], tuple[int, dict[str, Any]]] = {}  # the data keep their ids in use
    for place, target in targets.items():
        data = target._named_data()
        first, _ = first_with.setdefault(tuple(map(id, data.values())), (place, data))
        if data and targets[first] is not target:
            emit([
                f"targets[{first}] and targets[{place}] hold the very same data objects, so their fits are "
                "equal. If a loop refilled those, make each target with with_data, which copies them."
            ])  # fmt: skip
            return


def _sorted_by_template(
    entries: list[_Entry], errors: dict[int, MixwellError]
) -> tuple[list[list[_Members]], list[_Entry]]:
    """Families of groups, each of which needs one probe; and the entries that share nothing."""
    forms = [form_of(entry.inputs) for entry in entries]
    matches = TemplateFinder(entries[0].target).match(dict.fromkeys(forms))
    groups: dict[tuple[Form, int], _Members] = {}
    alone = []
    for entry, form in zip(entries, forms, strict=True):
        match = matches.get(form)
        if match is None or any(entry.inputs[x].min(initial=0) < 0 for x in match.template.trace.indices):
            alone.append(entry)
            continue
        try:
            entry.rows, entry.start = match.rows, entry.target._start()
        except MixwellError as error:
            errors[entry.place] = error
            continue
        entry.target._note_shared(match.template.trace)
        capacity = match.rows and capacity_for(match.rows)
        groups.setdefault((match.form, capacity), _Members(match, capacity)).entries.append(entry)
    families: dict[Hashable, list[_Members]] = defaultdict(list)
    for members in groups.values():
        operations = tuple(node.op for node in members.match.template.nodes)
        arrays = [x for x in members.entries[0].inputs.values() if isinstance(x, np.ndarray)]
        # A narrow type can overflow in the library, and then only its own probe may fail.
        dtypes = tuple(x.dtype for x in arrays)
        # A graph broadcasts any axis of length 1, where the library may refuse to.
        unit_axes = tuple(
            tuple(length == Length(0, 1) for length in node.shape)
            for node in members.match.template.nodes
            if node.op == "input"
        )
        families[bool(members.capacity), operations, dtypes, unit_axes].append(members)
    return list(families.values()), alone


def _choose_probe(family: list[_Members], errors: dict[int, MixwellError]) -> None:
    """Moves an entry with good data to the front of its group, and takes the probe from it.

    The probe comes from that entry's ordinary trace, so it checks the symbolic trace and the padding at once.
    """
    candidates = [(members, entry) for members in family for entry in members.entries]
    doubtful = []
    for members, entry in _best_to_probe_first(candidates):
        if not all(np.isfinite(x).all() for x in entry.inputs.values() if isinstance(x, np.ndarray)):
            doubtful.append((members, entry))
        elif _try_probe(members, entry, errors, need_valid=True):
            return
        elif entry.place not in errors:
            doubtful.append((members, entry))
    for members, entry in doubtful:  # a model may mask its missing values
        if _try_probe(members, entry, errors, need_valid=False):
            return


def _best_to_probe_first(candidates: list[tuple[_Members, _Entry]]) -> list[tuple[_Members, _Entry]]:
    """A full entry has no padding to check. One with a constant column would fail its probe if the model
    standardizes that, since one rounding error is then divided by another."""

    def is_full(pair: tuple[_Members, _Entry]) -> bool:
        return pair[1].rows == pair[0].capacity

    def constant_columns(entry: _Entry) -> int:
        arrays = [x for x in entry.inputs.values() if isinstance(x, np.ndarray) and x.ndim and len(x)]
        return sum(int((x == x[0]).all(0).sum()) for x in arrays)

    ordered = sorted(candidates, key=is_full)
    first, rest = ordered[:_COMPARED_ENTRIES], ordered[_COMPARED_ENTRIES:]
    return sorted(first, key=lambda pair: (is_full(pair), constant_columns(pair[1]))) + rest


def _try_probe(members: _Members, entry: _Entry, errors: dict[int, MixwellError], need_valid: bool) -> bool:
    try:
        check = entry.target._own_check()
        if check.get_probe and (check.data_are_valid or not need_valid):
            check.get_probe()  # it is kept. Were it to raise later, the whole family would fail.
    except MixwellError as error:
        errors[entry.place] = error
        members.entries.remove(entry)
        return False
    if need_valid and not check.data_are_valid:
        return False
    members.entries.remove(entry)
    members.entries.insert(0, entry)
    members.get_probe = check.get_probe
    return True


def _warn_of_crossed_rows(template: Template, graph: Graph) -> None:
    """A column of shape (n, 1) that meets a vector gives a term for every pair of rows."""
    nodes = template.nodes
    columns = {
        node.shape[0]: node.original.name
        for node in nodes
        if node.op == "input" and node.shape[1:] == (Length(0, 1),) and node.shape[0].offset > 2
    }
    for term in template.terms:
        node = nodes[term.node]
        while node.op in ("sum", "reshape"):
            node = nodes[node.inputs[0]]
        if len(node.shape) == 2 and node.shape[0] == node.shape[1] and node.shape[0] in columns:
            n = node.shape[0].offset
            graph.warn(
                f"The data {columns[node.shape[0]]!r} have shape ({n}, 1), and the density has {n} x {n} "
                f"terms, as happens when that shape meets ({n},). Unless you want all pairs, flatten the "
                "column."
            )
            return


def _build_group(members: _Members, probed_in: int | None) -> TargetGroup:
    entries, capacity = members.entries, members.capacity
    padded = PaddedGraph(members.match.template, capacity)
    _warn_of_crossed_rows(members.match.template, padded.graph)
    rows = np.array([entry.rows for entry in entries])
    data = {name: np.ascontiguousarray(compute(rows)) for name, compute in padded.computed.items()}
    for name, axis in padded.inputs.items():
        data[name] = stack_padded([entry.inputs[name] for entry in entries], axis, capacity)
    padded.fill({name: np.asarray(arrays[0]) for name, arrays in data.items()})
    return TargetGroup(
        [entry.place for entry in entries],
        _SharedGraph(padded.graph, entries[0], members.get_probe),
        data,
        rows.tolist() if capacity else [],
        capacity,
        padded.row_axes,
        None if entries[0].start is None else np.array([entry.start for entry in entries]),
        probed_in,
    )
