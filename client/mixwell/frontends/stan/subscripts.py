"""Reading and assigning by Stan's indices, which start at 1."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mixwell.frontends.stan.lanes import Frame, Ints, Ragged
from mixwell.frontends.stan.library import special
from mixwell.frontends.stan.library.arrays import expanded, same_sizes
from mixwell.frontends.stan.library.containers import checked_shape
from mixwell.frontends.stan.machine import Machine
from mixwell.frontends.stan.memory import Key, Store, Variable
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, known, reshape, where


class Single(NamedTuple):
    index: Tensor


class Multiple(NamedTuple):
    indices: Tensor | Ragged


class Range(NamedTuple):
    first: Ints
    length: Ints


Subscript = Single | Multiple | Range


def axis_size(machine: Machine, variable: Variable, axis: int) -> Ints:
    if axis or variable.lengths is None:
        return machine.frame.constant(variable.shape[axis])
    return machine.frame.inherit(variable.lengths, variable.lengths_frame)


def read(machine: Machine, variable: Variable, name: str, subscripts: Sequence[Subscript]) -> Tensor | Ragged:
    if isinstance(variable, Store) and variable.lengths is None:
        if not subscripts:
            return machine.frame.inherit(variable.whole(), variable.frame)
        if variable.is_known() and (key := _block(variable, subscripts)) is not None:
            return machine.frame.inherit(variable.read_block(key), variable.frame)
    if any(isinstance(x, Single) and not known(x.index) for x in subscripts):
        return _read_by_comparison(machine, variable, name, subscripts)
    places = _locate(machine, variable, name, subscripts)
    if not isinstance(places, Ragged):
        return machine.read(variable, places)
    with machine.entering(places.frame):
        return replace(places, elements=machine.read(variable, places.elements))


def assign(
    machine: Machine,
    variable: Variable,
    name: str,
    subscripts: Sequence[Subscript],
    value: Tensor | Ragged,
    add: bool,
) -> None:
    frame, update = machine.frame, machine.increase if add else machine.write
    is_plain = isinstance(variable, Store) and variable.lengths is None and machine.guard is variable.guard
    if is_plain and isinstance(variable, Store) and not isinstance(value, Ragged):
        own = value.shape[frame.rank :]
        if add and (not own or not subscripts or variable.is_known()):
            old = read(machine, variable, name, subscripts)
            if not isinstance(old, Ragged):
                same_sizes(old.shape[frame.rank :], own or old.shape[frame.rank :])
                old, value = frame.mixed(old, expanded(value, old.ndim - value.ndim))
                return assign(machine, variable, name, subscripts, old + value, add=False)
        elif not add and not subscripts and frame is variable.frame:
            same_sizes(variable.shape, own)
            return variable.assign(value)
        elif (
            not add
            and known(value)
            and variable.is_known()
            and frame.valid is None
            and (key := _block(variable, subscripts)) is not None
        ):
            kept = (x.stop - x.start for x in key if isinstance(x, slice))
            same_sizes((*kept, *variable.shape[len(key) :]), own)
            return variable.write_block(frame, key, value)
    if any(isinstance(x, Single) and not known(x.index) for x in subscripts):
        return _assign_by_comparison(machine, variable, name, subscripts, value, add)
    places = _locate(machine, variable, name, subscripts)
    if not isinstance(places, Ragged):
        if isinstance(value, Ragged):
            raise value.irregular
        return update(variable, places, value)
    if isinstance(value, Ragged) and value.has_lengths(places.lengths):
        elements = value.elements
    elif add and not isinstance(value, Ragged) and value.ndim == frame.rank:
        elements = places.frame.inherit(value, frame)
    else:
        raise places.irregular
    with machine.entering(places.frame):
        return update(variable, places.elements, elements)


def _block(variable: Variable, subscripts: Sequence[Subscript]) -> Key | None:
    """NumPy's key, if all lanes have the same indices or ranges, and these are in range."""
    key: list[int | slice] = []
    for subscript, size in zip(subscripts, variable.shape, strict=False):
        if isinstance(subscript, Multiple):
            return None
        first, last = subscript[0], subscript[-1]  # of a range, the last is its length
        if not known(first, last) or first.size != 1 or last.size != 1:
            return None
        start = first.item() - 1
        stop = start + (last.item() if isinstance(subscript, Range) else 1)
        if not 0 <= start <= stop <= size:
            return None
        key.append(slice(start, stop) if isinstance(subscript, Range) else start)
    return tuple(key)


def _require_in_range(machine: Machine, name: str, index: Tensor, size: Ints, applies: Tensor = True) -> None:
    size, count = expanded(size, index.ndim - size.ndim), machine.frame.uniform(size)
    index, size = machine.frame.mixed(index, size)
    inside = special.both(index >= 1, index <= size)
    end = "its size" if count is None else count
    rule = f"an index of {name} must be between 1 and {end}"
    machine.require(inside if applies is True else inside | ~applies, rule, index)


def _locate(machine: Machine, variable: Variable, name: str, given: Sequence[Subscript]) -> Ints | Ragged:
    """The row-major places of the elements."""
    frame, shape = machine.frame, variable.shape
    sizes = [axis_size(machine, variable, axis) for axis in range(len(shape))]
    subscripts = [*given, *(Range(frame.constant(1), size) for size in sizes[len(given) :])]
    for subscript, size in zip(given, sizes, strict=False):
        index = subscript[0].elements if isinstance(subscript[0], Ragged) else subscript[0]
        if not known(index):
            raise Unsupported(
                f"this index of {name} depends on a parameter, which is supported only for a single "
                "index; use a loop"
            )
        if isinstance(subscript, Range):
            for end in index, index + subscript.length - 1:
                _require_in_range(machine, name, end, size, subscript.length > 0)
        elif isinstance(ragged := subscript[0], Ragged):
            with machine.entering(ragged.frame):
                _require_in_range(machine, name, index, ragged.frame.inherit(size, frame))
        else:
            _require_in_range(machine, name, index, size)
    kept = [axis for axis, x in enumerate(subscripts) if not isinstance(x, Single)]
    for axis in kept[1:]:
        if isinstance(later := subscripts[axis][0], Ragged):
            raise later.irregular
    first = subscripts[kept[0]] if kept else None
    if isinstance(first, Multiple) and isinstance(first.indices, Ragged):
        ragged = first.indices
    elif isinstance(first, Range) and frame.uniform(first.length) is None:
        inner, turns = frame.repeat(first.length)
        ragged = Ragged(first.length, inner, turns, inner.inherit(first.first, frame) + turns)
    else:
        return _places(frame, name, shape, subscripts)
    inherited = [
        Single(ragged.elements) if axis == kept[0] else type(x)(*(ragged.frame.inherit(y, frame) for y in x))
        for axis, x in enumerate(subscripts)
    ]
    return replace(ragged, elements=_places(ragged.frame, name, shape, inherited))


def _places(frame: Frame, name: str, shape: Sequence[int], subscripts: Sequence[Subscript]) -> Ints:
    """An index that is out of range has failed its check, or is in a lane that does not run."""
    places = frame.constant(0)
    for axis, subscript in enumerate(subscripts):
        own = places.ndim - frame.rank
        if isinstance(subscript, Single):
            index = expanded(subscript.index, own)
        else:
            index = subscript[0]
            if isinstance(subscript, Range):
                index = expanded(index) + np.arange(*checked_shape(frame.size_from(subscript.length)))
            places, index = expanded(places), index.reshape(*index.shape[:-1], *[1] * own, index.shape[-1])
        if index.size and not shape[axis]:
            raise Unsupported(f"{name} is empty, and cannot be indexed")
        checked_shape(*np.broadcast_shapes(places.shape, index.shape))
        places = places + np.clip(index - 1, 0, shape[axis] - 1) * math.prod(shape[axis + 1 :])
    return places


class _Comparison(NamedTuple):
    """For an index that depends on a parameter: all entries along its axis are read, and compared with it."""

    subscripts: list[Subscript]  # with the whole axis in its place
    choices: Tensor
    axis: int  # of `choices`
    hits: Tensor


def _compared(machine: Machine, variable: Variable, name: str, given: Sequence[Subscript]) -> _Comparison:
    at, (index,) = next((at, x) for at, x in enumerate(given) if isinstance(x, Single) and not known(x.index))
    frame, size = machine.frame, axis_size(machine, variable, at)
    _require_in_range(machine, name, index, size)
    subscripts = [
        *given[:at],
        Range(frame.constant(1), frame.constant(frame.size_from(size))),
        *given[at + 1 :],
    ]
    if isinstance(choices := read(machine, variable, name, subscripts), Ragged):
        raise choices.irregular
    axis = frame.rank + sum(not isinstance(x, Single) for x in given[:at])
    numbers = expanded(np.arange(choices.shape[axis]) + 1, choices.ndim - axis - 1)
    return _Comparison(
        subscripts, choices, axis, special.equal(expanded(index, choices.ndim - frame.rank), numbers)
    )


def _read_by_comparison(
    machine: Machine, variable: Variable, name: str, given: Sequence[Subscript]
) -> Tensor:
    _, choices, axis, hits = _compared(machine, variable, name, given)
    hits, choices = machine.frame.mixed(hits, choices)
    return where(hits, choices, 0).sum(axis)


def _assign_by_comparison(
    machine: Machine,
    variable: Variable,
    name: str,
    given: Sequence[Subscript],
    value: Tensor | Ragged,
    add: bool,
) -> None:
    if isinstance(value, Ragged):
        raise value.irregular
    frame = machine.frame
    outline = machine.new_store(variable.shape, variable.is_int) if add else variable  # a sum reads nothing
    subscripts, choices, axis, hits = _compared(machine, outline, name, given)
    own = value.shape[frame.rank :]
    if own or not add:
        same_sizes(choices.shape[frame.rank : axis] + choices.shape[axis + 1 :], own)
    value = (
        reshape(value, (*value.shape[:axis], 1, *value.shape[axis:]))
        if own
        else expanded(value, hits.ndim - frame.rank)
    )
    hits, value, otherwise = frame.mixed(
        hits, value, frame.constant(np.zeros(choices.shape[frame.rank :])) if add else choices
    )
    assign(machine, variable, name, subscripts, where(hits, value, otherwise), add)
