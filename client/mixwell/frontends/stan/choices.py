"""Joins the values that the branches of `?:`, or the `return`s of a function, give in different lanes."""

from typing import Any, NamedTuple

import numpy as np

from mixwell.frontends.stan import subscripts
from mixwell.frontends.stan.lanes import Frame, Irregular, Ragged
from mixwell.frontends.stan.machine import Machine
from mixwell.frontends.stan.memory import Guard
from mixwell.frontends.stan.syntax import Type
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import known


class Choice(NamedTuple):
    frame: Frame
    guard: Guard | None
    value: Any


def promoted(value: Any, kind: Type) -> Any:
    """With reals for integers, where the type has them."""
    if kind.parts:
        return tuple(map(promoted, value, kind.parts))
    is_dense = not isinstance(value, Ragged) and known(value)
    return np.asarray(value, np.float64) if is_dense and kind.base != "int" else value


def joined(machine: Machine, choices: list[Choice], kind: Type) -> Any:
    """In the machine's frame, of which the choices' frames are descendants."""
    frame = machine.frame
    if len(choices) == 1 and choices[0].frame is frame:  # under a guard, the other lanes have been rejected
        return promoted(choices[0].value, kind)
    if kind.parts:
        parts = ([x._replace(value=x.value[at]) for x in choices] for at in range(len(kind.parts)))
        return tuple(joined(machine, own, part) for own, part in zip(parts, kind.parts, strict=True))
    shapes = np.zeros((frame.size, kind.rank), np.int64)
    is_set = np.zeros(frame.size, bool)
    for own, _, value in choices if kind.rank else ():
        lanes = own.flat(own.ids(frame))
        if isinstance(value, Ragged):
            shape = np.empty((len(lanes), kind.rank), np.int64)
            shape[:, 0], shape[:, 1:] = own.flat(value.lengths), value.elements.shape[value.frame.rank :]
        else:
            shape = np.array(value.shape[own.rank :])
        if (is_set[lanes] & (shapes[lanes] != shape).any(1)).any():
            raise Unsupported("the size of this result depends on a parameter; give all choices one size")
        shapes[lanes], is_set[lanes] = shape, True
    shapes[~is_set] = shapes[is_set.argmax()]
    if (shapes[:, 1:] != shapes[0, 1:]).any():
        raise Irregular(frame, np.unique(shapes, axis=0, return_inverse=True)[1].reshape(frame.shape))
    lengths = shapes[:, 0].reshape(frame.shape) if (shapes != shapes[0]).any() else None
    store = machine.new_store(tuple(shapes.max(0).tolist()), kind.base == "int", lengths=lengths)
    for number, (own, guard, value) in enumerate(choices):
        with machine.entering(own, guard if number else None):  # later choices replace the first
            machine.write_leading(store, value)
    return subscripts.read(machine, store, "", [])
