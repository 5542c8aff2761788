"""JAX's own value and gradient of a traced density, for the probe."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mixwell.frontends.numpyro import equations as eq
from mixwell.frontends.numpyro.contexts import on_cpu
from mixwell.frontends.numpyro.odeint import is_odeint
from mixwell.modeling.positions import Array, Shape, split
from mixwell.modeling.probe import Point
from mixwell.modeling.refusals import refusing

# The code runs about three times, so only the time to compile it matters.
_QUICK_COMPILE = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# Tried in order, since XLA refuses an option that it has dropped, as JAX 0.11 has this one.
_OPTIONS = (_QUICK_COMPILE | {"xla_cpu_use_fusion_emitters": False}, _QUICK_COMPILE)
_FACTORISATIONS = ("cholesky", "lu", "qr", "geqrf", "eigh", "eig", "svd")


class Reference:
    """Compiled at the first call. It keeps copies of the data, so the model may change before then."""

    def __init__(
        self,
        jaxpr: Any,
        values: dict[Any, Any],
        parameters: Mapping[str, Any],
        latents: Sequence[Any],
        densities: Sequence[Any],
        deterministics: Mapping[str, Any],
        double: bool,
    ) -> None:
        """`values` are the constants of `jaxpr`, and what was translated. The next two are among its inputs, and
        the two after among its outputs. Any other input is a site that is drawn afterwards."""
        self._parameters, self._latents = list(parameters.values()), latents
        self._densities, self._deterministics, self._double = densities, deterministics, double
        self._layout: dict[str, Shape] = {name: tuple(x.aval.shape) for name, x in parameters.items()}
        idle = {
            x: np.ones(x.aval.shape, x.aval.dtype)
            for x in jaxpr.invars
            if x not in (*self._parameters, *latents)
        }
        given = {x: values[x] for x in (*jaxpr.constvars, *_factors_of_data(jaxpr, values))} | idle
        self._equations, live = eq.needed(jaxpr.eqns, [*densities, *deterministics.values()], given)
        self._inputs = [x for x in given if x in live]
        self._data = [given[x].copy() for x in self._inputs]

    def needs_user_code(self) -> bool:
        """Whether JAX will call a function of the user's, or read an array that one closes over."""
        return any(map(_needs_user_code, eq.nested(self._equations)))

    def __call__(self, position: Array, *latents: Array) -> Point:
        typed = [x.astype(variable.aval.dtype) for x, variable in zip(latents, self._latents, strict=True)]
        with on_cpu(self._double), refusing(eq.locate, eq.explain):
            (value, reported), slopes = self._compiled(position, [*typed, *self._data])
            variables = dict(zip(self._deterministics, map(np.asarray, reported), strict=True))
            return Point(float(value), np.asarray(slopes), variables)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        arguments = np.zeros(sum(x.aval.size for x in self._parameters)), self._data
        lowered = None
        # odeint's slopes come from a solve backwards in time, which for a decaying system may never end.
        if not any(map(is_odeint, eq.nested(self._equations))):
            with contextlib.suppress(ValueError, NotImplementedError):  # JAX lacks some, such as betainc's
                lowered = jax.jit(jax.value_and_grad(self._density), keep_unused=True).lower(*arguments)
        if lowered is None:
            lowered = jax.jit(lambda q, data: (self._density(q, data), q * np.nan), keep_unused=True).lower(
                *arguments
            )
        # The text of a program does not say which Python function a callback calls.
        return _compile(lowered) if self.needs_user_code() else _compile_once(_Program(lowered))

    def _density(self, position: Any, data: list[Any]) -> Any:
        inputs = [*split(position, self._layout).values(), *data]
        values = dict(zip([*self._parameters, *self._latents, *self._inputs], inputs, strict=True))
        total = sum(
            map(jnp.sum, eq.run(eq.needed(self._equations, self._densities)[0], values, self._densities))
        )
        # JAX may lack a slope that only a deterministic would need.
        values = (
            {x: jax.lax.stop_gradient(value) for x, value in values.items()} if self._deterministics else {}
        )
        reported = list(self._deterministics.values())
        return total, eq.run(eq.needed(self._equations, reported, values)[0], values, reported)


class _Program:
    """Compared by its text. The data are arguments, so new data of the same shapes give the same program."""

    def __init__(self, lowered: Any) -> None:
        self.lowered = lowered
        self._key = hashlib.blake2b(lowered.as_text().encode()).digest(), lowered.in_tree

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self._key == other._key


@functools.lru_cache(8)
def _compile_once(program: _Program) -> Any:
    return _compile(program.lowered)


def _compile(lowered: Any) -> Any:
    for options in _OPTIONS:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return lowered.compile(options)
    return lowered.compile()


def _factors_of_data(jaxpr: Any, values: dict[Any, Any]) -> list[Any]:
    """The probe takes these from the translation. Computed twice, from matrices that differ by rounding,
    they could differ by far more than its tolerance, or in the sign of an eigenvector."""
    factors = []
    for equation in jaxpr.eqns:
        results = [x for x in equation.outvars if x in values]
        if results and all(isinstance(values.get(x), np.ndarray) for x in eq.variables(equation.invars)):
            factored = any(inner.primitive.name in _FACTORISATIONS for inner in eq.nested([equation]))
            factors += results if factored else []
    return factors


def _needs_user_code(equation: Any) -> bool:
    name = equation.primitive.name
    if "callback" in name:
        return True
    if name not in eq.CALLS:
        return False
    body = eq.called(equation)
    late = name.startswith("custom_") or len(eq.opened(body)[1]) > 0
    return late and not eq.source_of(body)[1].startswith((eq.JAX, eq.NUMPYRO))
