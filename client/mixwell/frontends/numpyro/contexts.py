"""Context managers within which a NumPyro model is traced."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax._src.dtypes
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.distributions import (
    DiscreteUniform,
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    MixtureGeneral,
    TransformedDistribution,
    constraints,
    transforms,
)
from numpyro.primitives import Messenger

from mixwell.modeling.patches import wrapped

_WRAPPERS = ExpandedDistribution, Independent, MaskedDistribution


@contextlib.contextmanager
def on_cpu(double: bool) -> Iterator[None]:
    """On the CPU, JAX takes no memory from a server on the same card."""
    try:
        device = jax.devices("cpu")[0]
    except RuntimeError:
        device = None
    with _private_views(), _traced_supports(), jax.enable_x64(double), jax.default_device(device):
        yield


def _private_views() -> contextlib.AbstractContextManager[None]:
    """JAX remembers its copy of a NumPy array by identity, whichever precision it was made in.

    The user's 32-bit runs and this 64-bit one would break each other, so JAX is shown views here. The arrays
    may come from anywhere in the user's code, and only this private function sees them all.
    """

    def convert(original: Callable[[Any], Any], x: Any) -> Any:
        return original(x.view() if type(x) is np.ndarray else x)

    return wrapped(jax._src.dtypes, "canonicalize_value", convert)


def _has_traced_support(distribution: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(distribution.support))


def _traced_supports() -> contextlib.AbstractContextManager[None]:
    """NumPyro checks a NumPy value with NumPy, which fails if a bound of the support depends on a latent."""

    def check(validate: Callable[..., Any], distribution: Any, value: Any) -> Any:
        if _has_traced_support(distribution):
            value = jnp.asarray(value)
        return validate(distribution, value)

    return wrapped(Distribution, "_validate_sample", check)


@contextlib.contextmanager
def deferred_checks() -> Iterator[list[tuple[Any, Any]]]:
    """Lists each constraint and argument that a new distribution would check on this thread.

    While a model is traced, NumPyro would skip the check of a traced argument, and compile that of any other.
    """
    checks: list[tuple[Any, Any]] = []

    def defer(validate: Callable[..., Any], distribution: Any, strict: bool = True) -> None:
        if strict:
            validate(distribution, strict)
            return
        for name, value in distribution.get_args().items():
            if not constraints.is_dependent(constraint := distribution.arg_constraints[name]):
                checks.append((constraint, value))

    with wrapped(Distribution, "validate_args", defer):
        yield checks


class NoKeys(Messenger):
    """With a fixed seed, the model's own random numbers would be the same at every draw."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "prng_key":
            raise ValueError(
                "numpyro.prng_key() makes the model random at fixed parameters. Make that draw a sample "
                "site, or leave it to Predictive"
            )


class EnforcedBounds(Messenger):
    """Makes the density zero where a latent puts an observation outside its support.

    Without validation, which is off by default before NumPyro 0.22, Uniform(0, top) would ignore `top`.
    """

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            _enforce_bounds(msg["fn"])


def _enforce_bounds(distribution: Any, is_bounded: bool = False) -> None:
    if not type(distribution).__module__.startswith("numpyro."):
        return
    if distribution.is_discrete and not isinstance(distribution, (*_WRAPPERS, DiscreteUniform)):
        return  # a count beyond its total has no density anyway, and a check would refuse fractional counts
    base = getattr(distribution, "base_dist", None)
    is_bounded = is_bounded or _has_traced_support(distribution)
    if type(distribution) is MixtureGeneral:
        # Unless it is given a support, it claims its first component's, which may be the narrowest.
        if bounded := list(filter(_has_traced_support, distribution.component_distributions)):
            if distribution._support is None:
                distribution._validate_args = False
            for component in bounded:
                _enforce_bounds(component)
    elif is_bounded and _is_affine(distribution):
        # The support that it claims takes any traced scale to be positive. Its base's is exact.
        distribution._validate_args = False
        _enforce_bounds(base, is_bounded)
    elif is_bounded or isinstance(distribution, _WRAPPERS):
        distribution._validate_args = True  # a wrapper has no check of its own
        _enforce_bounds(base, is_bounded and isinstance(distribution, _WRAPPERS))


def _is_affine(distribution: Any) -> bool:
    """Whether it only shifts and scales its base."""
    is_plain = type(distribution) is TransformedDistribution
    return is_plain and all(type(each) is transforms.AffineTransform for each in distribution.transforms)


class WithDraws(handlers.substitute):
    """Gives latent sites the values that a trace of the model reports for them.

    A scan with `reverse=True` reports its sites in the order of its sequences, but NumPyro's own `substitute`
    hands values out in the order of its steps.
    """

    def __init__(self, fn: Callable[[], Any], draws: Mapping[str, Any]) -> None:
        super().__init__(fn, substitute_fn=self._draw_of)
        self._draws = draws
        self.reversed_sites: set[str] = set()  # those of such scans, once the model has run

    def _draw_of(self, site: dict[str, Any]) -> Any:
        is_latent = site["type"] == "sample" and not site["is_observed"]
        return self._draws.get(site["name"]) if is_latent else None

    def _reversed_draw_of(self, site: dict[str, Any]) -> Any:
        self.reversed_sites.add(site["name"])
        return None if (draw := self._draw_of(site)) is None else draw[::-1]

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow" and msg["fn"] is scan_wrapper and msg["args"][-1]:
            msg["kwargs"]["substitute_stack"].append(("substitute", self._reversed_draw_of))
        else:
            super().process_message(msg)
