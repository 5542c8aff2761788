"""Runs a jaxpr on tensors: what depends on data alone is computed at once, and the rest becomes nodes."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from mixwell.frontends.numpyro import equations as eq
from mixwell.frontends.numpyro.diffrax import restated_as_stiff
from mixwell.frontends.numpyro.evaluate import evaluate
from mixwell.frontends.numpyro.loops import Scan
from mixwell.frontends.numpyro.odeint import is_odeint, translate_odeint
from mixwell.frontends.numpyro.primitives import RULES
from mixwell.frontends.numpyro.whole_functions import whole_function
from mixwell.modeling.elementwise import elementwise, holds_bits
from mixwell.modeling.graph import Graph
from mixwell.modeling.refusals import Place, Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, known, lift, where

_SHORT_FLOATS = frozenset(map(np.dtype, ("float32", "float16")))
_MAX_ITERATIONS = 1000  # of a while loop
_REMEDIES = {
    "while": "Use lax.scan or lax.fori_loop with a fixed number of steps",
    **dict.fromkeys(["eig", "schur"], "For a symmetric matrix use eigh; otherwise apply it to data alone"),
    "svd": "Use eigh of x.T @ x, or apply it to data alone",
    "lu": "Use solve, inv or slogdet, or apply it to data alone",
    "pure_callback": "The server runs no Python; write it with jax.numpy",
}


class Translator:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.single_precision = False
        self.site = ""  # the one being translated, for messages
        self.binary: Collection[str] = ()  # the discrete latents that are 0 or 1
        self.in_flow = False  # of a differential equation
        self._line = Place()
        self._in_library = False
        self._stiff = False  # whether an odeint stands for one of diffrax's implicit solvers

    def call(self, jaxpr: Any, inputs: list[Tensor], wanted: list[bool] | None = None) -> list[Tensor]:
        """The outputs, with None for those that are not wanted."""
        jaxpr, values = eq.opened(jaxpr)
        values.update(zip(jaxpr.invars, inputs, strict=True))
        chosen = list(zip(jaxpr.outvars, wanted or [True] * len(jaxpr.outvars), strict=True))
        self.compute(jaxpr.eqns, [atom for atom, used in chosen if used], values)
        return [eq.value_of(atom, values) if used else None for atom, used in chosen]

    def compute(self, equations: Sequence[Any], outputs: Sequence[Any], values: dict[Any, Tensor]) -> None:
        """Add the outputs to `values`."""
        equations, live = eq.needed(equations, outputs, values)
        for equation in equations:
            inputs = [eq.value_of(atom, values) for atom in equation.invars]
            results = self.apply(equation, inputs, [x in live for x in equation.outvars])
            values.update((x, y) for x, y in zip(equation.outvars, results, strict=True) if y is not None)

    def apply(self, equation: Any, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
        name = equation.primitive.name
        if known(*inputs):
            self.single_precision |= any(map(_rounds, eq.nested([equation])))
            return evaluate(equation, inputs, wanted)
        self.single_precision |= _rounds(equation)
        outer, line = self._line, eq.locate(eq.callers(equation))
        # The body of a library function keeps the line of whichever call traced it first.
        self._line = line if line.name and not (outer.name and self._in_library) else outer
        self.graph.source = self._line.name
        try:
            results = self._translate(name, equation, inputs, wanted)
        except Unsupported as problem:
            place = ", ".join(filter(None, [self._line.name, self.site and f"the site {self.site!r}"]))
            raise Place(place, self._line.text).error(str(problem)) from None
        finally:
            self._line = outer
        pairs = zip(results, equation.outvars, strict=True)
        return [None if x is None else _conformed(x, variable.aval) for x, variable in pairs]

    def _translate(self, name: str, equation: Any, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
        params = equation.params
        if name in ("and", "or", "xor") and self.binary and all(holds_bits(x, self.binary) for x in inputs):
            return [elementwise(name, *inputs)]
        if name in RULES:
            results = RULES[name](equation, *inputs)
            return results if equation.primitive.multiple_results else [results]
        if is_odeint(equation):
            return translate_odeint(self, eq.called(equation), inputs, self._stiff)
        if name in eq.CALLS:
            return self._inline(equation, eq.called(equation), inputs, wanted)
        if name == "scan":
            return Scan(self, equation, inputs).run(wanted)
        if name == "cond":
            return self._branch(params["branches"], inputs[0], inputs[1:], wanted)
        if name == "while":
            return self._repeat(params, inputs)
        if name == "custom_linear_solve":
            return self._linear_solve(params["jaxprs"], params["const_lengths"], inputs)
        raise _unsupported(name)

    def _inline(self, equation: Any, body: Any, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
        name, outer = eq.library_function(body), self._in_library
        if (results := whole_function(name, equation, inputs)) is not None:
            return results
        self._in_library = bool(name)
        try:
            return self.call(body, inputs, wanted)
        finally:
            self._in_library = outer

    def _branch(self, branches: Any, index: Tensor, inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
        if (stiff := restated_as_stiff(branches)) is not None:
            self._stiff = stiff
            results = self.call(branches[-1], inputs, wanted)
            self._stiff = False
            return results
        if known(index):
            return self.call(branches[int(index)], inputs, wanted)
        results = self.call(branches[0], inputs, wanted)
        for number, branch in enumerate(branches[1:], 1):
            pairs = zip(self.call(branch, inputs, wanted), results, strict=True)
            results = [None if x is None else where(index >= number, x, y) for x, y in pairs]
        return results

    def _linear_solve(self, jaxprs: Any, lengths: Any, inputs: list[Tensor]) -> list[Tensor]:
        """JAX's factors carry no gradient to the matrix. One step of iterative refinement does."""
        matrix, right = inputs[: lengths.matvec], inputs[sum(lengths) :]
        factors = inputs[lengths.matvec + lengths.vecmat :][: lengths.solve]
        first = [lift(self.graph, x).apply("stop_gradient") for x in self.call(jaxprs.solve, factors + right)]
        residuals = [b - y for b, y in zip(right, self.call(jaxprs.matvec, matrix + first), strict=True)]
        return [x + step for x, step in zip(first, self.call(jaxprs.solve, factors + residuals), strict=True)]

    def _repeat(self, params: dict[str, Any], inputs: list[Tensor]) -> list[Tensor]:
        """Unrolls a while loop whose length the data settle."""
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        state = inputs[second:]
        for _ in range(_MAX_ITERATIONS):
            (going,) = self.call(params["cond_jaxpr"], inputs[:first] + state)
            if not known(going):
                break
            if not going:
                return state
            state = self.call(params["body_jaxpr"], inputs[first:second] + state)
        raise _unsupported("while")


def _rounds(equation: Any) -> bool:
    return any(getattr(x.aval, "dtype", None) in _SHORT_FLOATS for x in equation.outvars)


def _unsupported(name: str) -> Unsupported:
    remedy = _REMEDIES.get(name, "Write that step with other operations, or apply it to data alone")
    return Unsupported(f"JAX's operation {name!r} cannot depend on a parameter. {remedy}")


def _conformed(x: Tensor, aval: Any) -> Tensor:
    return broadcast(np.asarray(x, aval.dtype) if known(x) else x, aval.shape)
