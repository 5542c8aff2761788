"""lax.scan, with only the true recurrence left in the loop.

NumPyro's scan carries a counter, a random key and the last latent value, and most such models have no
recurrence at all once their latents are given. A carry is settled when its values at all steps are known.
Whatever depends on no unsettled carry is computed for all steps at once with `vmap`, where the server can
share it out between threads. Otherwise each latent, read by the counter, would be a gather in the loop.
"""

import functools
from typing import Any, Protocol

import jax
import numpy as np

from mixwell.frontends.numpyro import equations as eq
from mixwell.frontends.numpyro.evaluate import evaluate_jaxpr
from mixwell.modeling.graph import Graph
from mixwell.modeling.indexing import flip, narrow, select
from mixwell.modeling.tensors import Tensor, broadcast, concat, known, reshape, scan, stack

# Steps of a loop in a flow, which the server takes only as plain operations. `searchsorted` has a few.
_MOST_UNROLLED = 64


class BodyTranslator(Protocol):
    """What a scan needs of `translate.Translator`."""

    graph: Graph
    in_flow: bool  # of a differential equation

    def call(self, jaxpr: Any, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]: ...
    def apply(self, equation: Any, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]: ...
    def compute(self, equations: list[Any], outputs: list[Any], values: dict[Any, Tensor]) -> None: ...


class Scan:
    def __init__(self, translator: BodyTranslator, equation: Any, inputs: list[Tensor]) -> None:
        self._translator, self._length = translator, equation.params["length"]
        self._reverse = equation.params["reverse"]
        self._body, self._fixed = eq.opened(equation.params["jaxpr"])
        constants, carries = eq.scan_counts(equation)
        pairs = list(zip(self._body.invars, inputs, strict=True))
        self._fixed.update(pairs[:constants])  # the same at every step
        self._first = dict(pairs[constants : constants + carries])
        self._next = dict(zip(self._first, self._body.outvars, strict=False))
        self._series = {x: self._in_order(values) for x, values in pairs[constants + carries :]}
        self._last: dict[Any, Tensor] = {}

    def run(self, wanted: list[bool]) -> list[Tensor]:
        stacked = self._body.outvars[len(self._first) :]
        if not self._length:
            return [*self._first.values(), *(np.zeros((0, *x.aval.shape)) for x in stacked)]
        outputs = [x for x, used in zip(self._body.outvars, wanted, strict=True) if used]
        while True:
            equations, carries, live = self._needs(outputs)
            self._hoist(equations, live)
            if not carries:
                break
            settled = [x for x in carries if self._has(self._next[x])]
            of_data = [x for x in carries if self._reads_data_alone(x)]
            for carry in settled:
                self._settle(carry, self._all_steps(self._next[carry]))
            if not settled:
                self._run_loop(of_data or carries, of_data=bool(of_data))
        results = [functools.partial(self._final, carry) for carry in self._first]
        results += [lambda x=x: self._in_order(self._all_steps(x)) for x in stacked]  # type: ignore[misc]
        return [result() if used else None for result, used in zip(results, wanted, strict=True)]

    def _needs(self, outputs: list[Any]) -> tuple[list[Any], list[Any], set[Any]]:
        """The equations, unsettled carries and variables that the outputs need, over any number of steps."""
        carries: list[Any] = []
        while True:
            targets = outputs + [self._next[x] for x in carries]
            equations, live = eq.needed(self._body.eqns, targets, [*self._fixed, *self._series])
            if carries == (found := [x for x in self._first if x in live and x not in self._series]):
                return equations, carries, live
            carries = found

    def _has(self, atom: Any) -> bool:
        """Whether it is a literal, the same at every step, or computed for all steps."""
        return not eq.variables([atom]) or atom in self._fixed or atom in self._series

    def _hoist(self, equations: list[Any], live: set[Any]) -> None:
        for equation in equations:
            if not all(map(self._has, equation.invars)):
                continue
            axes = [0 if eq.variables([x]) and x in self._series else None for x in equation.invars]
            inputs = [
                self._series[x] if axis == 0 else eq.value_of(x, self._fixed)
                for x, axis in zip(equation.invars, axes, strict=True)
            ]
            wanted = [x in live for x in equation.outvars]
            if 0 in axes:
                specs = [
                    jax.ShapeDtypeStruct(value.shape, x.aval.dtype, weak_type=x.aval.weak_type)
                    for x, value in zip(equation.invars, inputs, strict=True)
                ]
                mapped = jax.make_jaxpr(jax.vmap(functools.partial(eq.bind, equation), tuple(axes)))(*specs)
                results, store = self._translator.call(mapped, inputs, wanted), self._series
            else:
                results, store = self._translator.apply(equation, inputs, wanted), self._fixed
            store.update((x, y) for x, y in zip(equation.outvars, results, strict=True) if y is not None)

    def _reads_data_alone(self, carry: Any) -> bool:
        _, carries, live = self._needs([carry])
        given = [values[x] for values in (self._fixed, self._series) for x in live if x in values]
        return known(*given, *(self._first[x] for x in carries))

    def _run_loop(self, carries: list[Any], of_data: bool) -> None:
        """Settles these carries. A loop over data alone runs now; any other becomes a graph's scan."""
        equations, _, live = self._needs(carries)
        following, read_series = [self._next[x] for x in carries], [x for x in self._series if x in live]

        def step(state: list[Any], entries: list[Any]) -> tuple[list[Any], list[Any]]:
            values = self._fixed | dict(zip(carries + read_series, state + entries, strict=True))
            if of_data:
                for equation in equations:
                    results = eq.bind(equation, *(eq.value_of(x, values) for x in equation.invars))
                    values.update(zip(equation.outvars, results, strict=True))
            else:
                self._translator.compute(self._body.eqns, following, values)
            return (state := [eq.value_of(x, values) for x in following]), state

        def step_with_start(state: list[Any], entries: list[Any]) -> tuple[list[Any], list[Any]]:
            after = step(state, entries)[0]
            return after, [*after, *state]

        first, series = [self._first[x] for x in carries], [self._series[x] for x in read_series]
        starts: dict[Any, Tensor] = {}
        if of_data:
            steps = evaluate_jaxpr(
                jax.make_jaxpr(lambda: jax.lax.scan(step, first, series, self._length)[1])(), []
            )
        elif self._translator.in_flow and self._length <= _MOST_UNROLLED:
            rows = [first]
            for at in range(self._length):
                rows.append(step(rows[-1], [select(x, 0, at) for x in series])[0])
            steps = [stack(column) for column in zip(*rows[1:], strict=True)]
            self._last.update(zip(carries, rows[-1], strict=True))
        else:
            # The server keeps the states before each step anyway, and would else make a copy of them.
            last, outputs = scan(self._translator.graph, step_with_start, first, series, self._length)
            steps, starts = outputs[: len(carries)], dict(zip(carries, outputs[len(carries) :], strict=True))
            self._last.update(zip(carries, last, strict=True))
        for carry, values in zip(carries, steps, strict=True):
            self._settle(carry, values, starts.get(carry))

    def _settle(self, carry: Any, after_each_step: Tensor, before_each_step: Tensor | None = None) -> None:
        if not self._has(self._next[carry]):
            self._series[self._next[carry]] = after_each_step
        if before_each_step is None:
            first, earlier = self._first[carry], narrow(after_each_step, 0, 0, self._length - 1)
            before_each_step = concat([reshape(first, (1, *first.shape)), earlier], 0)
        self._series[carry] = before_each_step

    def _all_steps(self, atom: Any) -> Tensor:
        if eq.variables([atom]) and atom in self._series:
            return self._series[atom]
        return broadcast(eq.value_of(atom, self._fixed), (self._length, *atom.aval.shape))

    def _final(self, carry: Any) -> Tensor:
        if carry in self._last:
            return self._last[carry]
        return select(self._all_steps(self._next[carry]), 0, self._length - 1)

    def _in_order(self, x: Tensor) -> Tensor:
        """Between the order of the sequences and the order of the steps."""
        return flip(x, [0]) if self._reverse else x
