"""Computes equations whose inputs are all known.

JAX would compile each one, at 30 ms or more. So NumPy runs those that it has rules for, and JAX the rest.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mixwell.frontends.numpyro import equations as eq
from mixwell.frontends.numpyro.numpy_rules import NUMPY_RULES, eigenvalues
from mixwell.modeling.refusals import Unsupported

# From the inputs of an equation or a jaxpr to its outputs. One that is not wanted may be None.
Function = Callable[..., list[Any]]

_DTYPES = frozenset(np.dtype(code) for code in "?bhilqBHILQfd")
_MAX_LOOP_EQUATIONS = 40_000  # over all steps; with more, it is quicker to let JAX compile the loop


def evaluate(equation: Any, inputs: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    try:
        with np.errstate(all="ignore"):
            return _equation_function(equation, wanted)(*map(_typed, inputs, equation.invars))
    except Unsupported:
        return [eq.on_host(x) for x in eq.bind(equation, *inputs)]


def evaluate_jaxpr(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    jaxpr, values = eq.opened(jaxpr)
    values.update(zip(jaxpr.invars, inputs, strict=True))
    equations, live = eq.needed(jaxpr.eqns, jaxpr.outvars)
    for equation in equations:
        operands = [eq.value_of(atom, values) for atom in equation.invars]
        results = evaluate(equation, operands, [x in live for x in equation.outvars])
        values.update(zip(equation.outvars, results, strict=True))
    return [eq.value_of(atom, values) for atom in jaxpr.outvars]


def _typed(x: Any, atom: Any) -> Any:
    return None if x is None else np.asarray(x, atom.aval.dtype)


def _equation_function(equation: Any, wanted: Sequence[bool]) -> Function:
    """Raises Unsupported if any part of the equation needs JAX."""
    name, params = equation.primitive.name, equation.params
    if any(getattr(x.aval, "dtype", None) not in _DTYPES for x in (*equation.invars, *equation.outvars)):
        raise Unsupported(f"NumPy does not compute {name} in these types")
    if name in eq.CALLS:
        return _jaxpr_function(eq.called(equation), wanted)
    if name == "scan":
        return _scan_function(equation, wanted)
    if name == "cond":
        branch = functools.cache(lambda index: _jaxpr_function(params["branches"][index], wanted))
        return lambda index, *operands: branch(int(index))(*operands)
    if name == "custom_linear_solve":
        solve, lengths = _jaxpr_function(params["jaxprs"].solve, wanted), params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        return lambda *inputs: solve(*inputs[start : start + lengths.solve], *inputs[sum(lengths) :])
    rule = eigenvalues if name == "eigh" and not wanted[0] else NUMPY_RULES.get(name)
    if rule is None:
        raise Unsupported(f"there is no NumPy rule for {name}")
    if equation.primitive.multiple_results:
        return lambda *inputs: list(map(_typed, rule(equation, *inputs), equation.outvars))
    dtype = equation.outvars[0].aval.dtype
    return lambda *inputs: [np.asarray(rule(equation, *inputs), dtype)]


def _jaxpr_function(jaxpr: Any, wanted: Sequence[bool]) -> Function:
    """Rules are looked up once, since a loop calls the result at every step."""
    jaxpr, constants = eq.opened(jaxpr)
    outputs = [atom if used else None for atom, used in zip(jaxpr.outvars, wanted, strict=True)]
    equations, live = eq.needed(jaxpr.eqns, [atom for atom in outputs if atom is not None])

    def key_of(atom: Any) -> Any:
        """A literal cannot be hashed, so it is filed among the constants under its id."""
        if atom is None or eq.variables([atom]):
            return atom
        constants[id(atom)] = eq.value_of(atom, {})
        return id(atom)

    steps = [
        (_equation_function(e, [x in live for x in e.outvars]), list(map(key_of, e.invars)), e.outvars)
        for e in equations
    ]
    output_keys = list(map(key_of, outputs))

    def run(*inputs: Any) -> list[Any]:
        values = constants | dict(zip(jaxpr.invars, inputs, strict=True))
        for function, operands, results in steps:
            values.update(zip(results, function(*[values[x] for x in operands]), strict=True))
        return [values.get(key) for key in output_keys]

    return run


def _scan_function(equation: Any, wanted: Sequence[bool]) -> Function:
    body, length = eq.opened(equation.params["jaxpr"])[0], equation.params["length"]
    constants, carries = eq.scan_counts(equation)
    used = list(wanted)
    while True:  # a carry is needed if anything that is needed reads it
        equations, live = eq.needed(body.eqns, [x for x, use in zip(body.outvars, used, strict=True) if use])
        unmarked = [at for at in range(carries) if body.invars[constants + at] in live and not used[at]]
        if not unmarked:
            break
        for at in unmarked:
            used[at] = True
    if length * sum(1 for _ in eq.nested(equations)) > _MAX_LOOP_EQUATIONS:
        raise Unsupported("the loop is long")
    step = _jaxpr_function(equation.params["jaxpr"], used)

    def run(*inputs: Any) -> list[Any]:
        state, series = list(inputs[constants : constants + carries]), inputs[constants + carries :]
        stacked = [np.zeros(x.aval.shape, x.aval.dtype) for x in equation.outvars[carries:]]
        for at in reversed(range(length)) if equation.params["reverse"] else range(length):
            results = step(*inputs[:constants], *state, *[x[at, ...] for x in series])
            state = results[:carries]
            for rows, row in zip(stacked, results[carries:], strict=True):
                if row is not None:
                    rows[at] = row
        return [x if use else None for x, use in zip(state + stacked, used, strict=True)]

    return run
