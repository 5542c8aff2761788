"""Calls a built-in function on all lanes, also where its containers are ragged."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mixwell.frontends.stan import subscripts
from mixwell.frontends.stan.lanes import Irregular, NotVectorizable, Ragged
from mixwell.frontends.stan.library import arrays
from mixwell.frontends.stan.library.containers import checked_shape
from mixwell.frontends.stan.library.signatures import Builtin, Raggedness
from mixwell.frontends.stan.machine import Machine, nan_where_failed
from mixwell.frontends.stan.syntax import Call, Declaration, Function, Name, Type, descendants
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, known, lift, reshape, shrunk
from mixwell.v1 import graph_pb2

Invoke = Callable[[Function, Sequence[Any]], Any]
_MOST_KINDS_OF_FLOW = 16  # each is solved by code of its own


def dense(x: Any) -> Any:
    if isinstance(x, Ragged):
        raise x.irregular
    return x


class BuiltinCall:
    """It is also the `Call` that the function is given."""

    def __init__(self, machine: Machine, node: Call, invoke: Invoke) -> None:
        self._machine, self._node, self._invoke = machine, node, invoke
        self._builtin: Builtin = node.function
        self.types: Sequence[Type] = [x.type for x in node.arguments]
        self.random, self.lanes = machine.random, machine.frame.shape

    def require(self, condition: Tensor, rule: str, value: Tensor = None) -> None:
        name = self._node.name
        self._machine.require(condition, f"in {name}, {rule}" if name[0].isalpha() else rule, value)

    def require_form(self, x: Tensor, holds: Callable[[Any], Any], rule: str) -> None:
        machine, before = self._machine, len(self._machine.failures)
        if known(x):
            self.require(holds(x), rule, x)
            machine.failures[before:] = [each._replace(is_form=True) for each in machine.failures[before:]]
        else:
            machine.has_unchecked_forms = True

    def where_active(self, x: Tensor, harmless: Tensor) -> Tensor:
        return self._machine.where_active(x, harmless)

    def active(self, as_known: bool) -> Tensor:
        frame = self._machine.frame
        if as_known:
            return frame.constant(True) if frame.valid is None else frame.valid
        lanes = self._machine.where_active(frame.constant(1.0), 0.0)
        return frame.scan.entry(lanes) if frame.scan else lanes

    def density_so_far(self) -> Tensor:
        machine = self._machine
        if not machine.graph:
            raise Unsupported("target() has no value after sampling; call it from the model block")
        if machine.frame.rank:
            raise NotVectorizable("it calls target()")
        terms = (x.value for x in machine.addends if x.role != graph_pb2.TERM_ROLE_REQUIREMENT)
        return sum((arrays.total(x, x.ndim) for x in terms), np.zeros(()))

    def flow_arguments(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        machine, frame = self._machine, self._machine.frame
        assert function.body
        read = {x.name for x in descendants(function.body) if isinstance(x, Name)}

        def prepared(x: Any, declaration: Declaration) -> Any:
            is_data = isinstance(x, np.ndarray) and x.size
            if not is_data or math.prod(shrunk(x).shape[: frame.rank]) == 1:
                return x
            if declaration.type.base != "int" or frame.scan:
                assert machine.graph
                return lift(machine.graph, x)
            # Integers may serve as sizes, so they stay known. Many different ones are likely to be indices.
            kinds = np.unique(frame.filled(x).reshape(frame.size, -1), axis=0, return_inverse=True)[1]
            if declaration.name in read and kinds.max() < _MOST_KINDS_OF_FLOW:
                raise Irregular(frame, kinds.reshape(frame.shape))
            return x

        return list(map(prepared, arguments, function.arguments[2:]))

    def invoke(self, function: Function, arguments: Sequence[Tensor]) -> Tensor:
        machine, frame, mark = self._machine, self._machine.frame, self._machine.mark()
        # Under a mask, a flow in the graph would read the step of the scan around it, and other lanes.
        with machine.entering(frame if known(*arguments[:2]) else frame.unmasked()):
            result = dense(self._invoke(function, arguments))
        result = frame.scan.entry(result) if frame.scan else result
        if (checks := machine.addends[mark.addends :]) and math.prod(frame.shape[bool(frame.scan) :]) > 1:
            raise NotVectorizable(f"{function.name} checks its arguments")
        del machine.addends[mark.addends :]
        return nan_where_failed(result, checks)

    def invoke_each(self, function: Function, count: int, arguments: Sequence[Tensor]) -> Tensor:
        machine, outer = self._machine, self._machine.frame
        if not count:
            return outer.constant(np.zeros(0))
        inner, _ = outer.repeat(outer.constant(count))
        mark = machine.mark()
        if inner.chosen is None:
            with machine.entering(inner):
                results = self._invoke(function, arguments)
            if not isinstance(results, Ragged):
                return arrays.merged(broadcast(results, (*results.shape[:-2], count, results.shape[-1])), 2)
            if outer.size == 1 and results.frame.chosen is not None:
                return reshape(results.frame.filled(results.elements), (*outer.shape, results.frame.size))
        machine.roll_back(mark)
        each = ([arrays.entry(x, min(at, x.shape[-2] - 1), -2) for x in arguments] for at in range(count))
        return arrays.join(outer.mixed(*(dense(self._invoke(function, own)) for own in each)), 1)

    def value(self, arguments: list[Any], summed: bool = True) -> Any:
        """Without `summed`, a density gives its terms."""
        frame, kind = self._machine.frame, self._builtin.ragged
        if kind is Raggedness.REPEATS and known(arguments[1]) and frame.uniform(arguments[1]) is None:
            self.require(arguments[1] >= 0, "the size must not be negative", arguments[1])
            inner, turns = frame.repeat(lengths := np.maximum(arguments[1], 0))
            return Ragged(lengths, inner, turns, inner.inherit(dense(arguments[0]), frame))
        if not (ragged := next((x for x in arguments if isinstance(x, Ragged)), None)):
            result = self._run(arguments)
            return arrays.total(result) if self._builtin.pointwise and summed else result
        if kind is Raggedness.COUNTS:
            return ragged.lengths
        if kind is Raggedness.REVERSES:
            places = replace(ragged, elements=ragged.frame.inherit(ragged.lengths, frame) - ragged.turns)
            store = self._machine.store_of(ragged, self._node.type.base == "int")
            return subscripts.read(self._machine, store, "", [subscripts.Multiple(places)])
        if kind is Raggedness.IGNORES_LOWEST:
            return self._run_padded(ragged, arguments, summed)
        result = self._run_by_element(ragged, arguments)
        if kind is Raggedness.AVERAGES:
            self.require(ragged.lengths > 0, "the container must not be empty")
            return operator.truediv(
                *frame.mixed(ragged.frame.total(ragged.frame.zeroed(result), frame), ragged.lengths)
            )
        if kind is not Raggedness.SUMS or not summed:
            return replace(ragged, elements=result)
        return ragged.frame.total(ragged.frame.zeroed(result), frame)

    def _run_padded(self, ragged: Ragged, arguments: list[Any], summed: bool) -> Any:
        machine = self._machine
        if self._node.type.base == "int":
            raise ragged.irregular
        if not machine.frame.flat(ragged.lengths).all():  # padding alone would have no gradient
            raise Irregular(machine.frame, np.minimum(ragged.lengths, 1))
        padded = machine.store_of(ragged, is_int=False, padding=-math.inf).whole()
        result = self.value([padded if x is ragged else x for x in arguments], summed)
        if not self._node.type.rank:
            return result
        kept = subscripts.Range(machine.frame.constant(1), ragged.lengths)
        return subscripts.read(machine, machine.store_of(result, is_int=False), "", [kept])

    def _run_by_element(self, ragged: Ragged, arguments: list[Any]) -> Tensor:
        """Each element, or row, is given to the function as a container of length 1."""
        kind, outer, inner = self._builtin.ragged, self._machine.frame, ragged.frame
        operands = []
        for at, (x, given) in enumerate(zip(arguments, self.types, strict=True)):
            is_mapped = at == 0 if kind is Raggedness.MAPS_FIRST else given.rank > 0
            fits = (
                isinstance(x, Ragged) and x.has_lengths(ragged.lengths)
                if is_mapped
                else not isinstance(x, Ragged)
            )
            if not fits or kind in (None, Raggedness.REPEATS):
                raise ragged.irregular
            shape = x.elements.shape if is_mapped else ()
            own = (*shape[: inner.rank], 1, *shape[inner.rank :])
            operands.append(reshape(x.elements, own) if is_mapped else inner.inherit(x, outer))
        with self._machine.entering(inner):
            self.lanes = inner.shape
            result = self._run(operands)
        return reshape(result, result.shape[: inner.rank] + result.shape[inner.rank + 1 :])

    def _run(self, arguments: list[Any]) -> Any:
        machine, builtin, result_type = self._machine, self._builtin, self._node.type
        frame, keeps_ints = machine.frame, result_type.base == "int"
        operands = list(arguments)
        for at, x in enumerate(operands):
            if at in builtin.sizes:
                if not known(x):
                    raise Unsupported("a size must not depend on a parameter; compute it from data")
                operands[at] = frame.size_from(x)
            elif self.types[at].base == "int" and not keeps_ints and known(x):
                operands[at] = x.astype(np.float64)
        if frame.rank:
            tensors = [x for x in operands if not isinstance(x, int | tuple)]
            lanes = np.broadcast_shapes(*(x.shape[: frame.rank] for x in tensors))
            if builtin.ragged is Raggedness.MAPS or builtin.pointwise:
                checked_shape(*lanes, max((math.prod(x.shape[frame.rank :]) for x in tensors), default=1))
            operands = frame.mixed(*operands)
        result = builtin.run(self, *operands) if builtin.takes_call else builtin.run(*operands)
        if result_type.parts:
            return tuple(map(self._typed, result, result_type.parts))
        return self._typed(result, result_type)

    def _typed(self, x: Tensor, kind: Type) -> Tensor:
        if not known(x) and x.size:
            return x
        x = np.asarray(x if known(x) else np.zeros(x.shape), np.int64 if kind.base == "int" else np.float64)
        self._machine.count_work(x.size)
        return x
