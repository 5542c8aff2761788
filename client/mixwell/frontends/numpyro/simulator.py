"""The simulator of a NumPyro target, and the cache that targets of one function share."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from numpyro import distributions, handlers

from mixwell.errors import MixwellError
from mixwell.frontends.numpyro import equations
from mixwell.frontends.numpyro.arguments import Arguments, widened
from mixwell.frontends.numpyro.contexts import on_cpu
from mixwell.frontends.numpyro.forward import Forward
from mixwell.frontends.numpyro.sites import Site, is_likelihood
from mixwell.modeling.refusals import refusing
from mixwell.modeling.simulation import Arrays, Fitted, Simulated, Simulator

_KEPT = 64  # compiled functions for each model
_OBSERVATIONS = "mixwell_observations"
_WRAPPERS = distributions.ExpandedDistribution, distributions.Independent, distributions.MaskedDistribution


class Forwards:
    """The most recently used. None stands for a form that the model cannot be traced in."""

    def __init__(self) -> None:
        self._made: OrderedDict[Hashable, Forward | None] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Forward | None]) -> Forward | None:
        with self._lock:
            self._made[key] = made = self._made.pop(key) if key in self._made else make()
            if len(self._made) > _KEPT:
                self._made.popitem(last=False)
        return made


@dataclass(frozen=True)
class _Bound:
    """A model that has all its arguments, and so takes no arrays."""

    model: Callable[[], Any]
    arguments: Arguments  # a target's digest has the ids of some; while they are held, none is reused

    def __call__(self, arrays: Arrays) -> Callable[[], Any]:
        return self.model


class NumPyroSimulator(Simulator):
    def __init__(self, target: Any) -> None:
        """`target` is a `NumPyroModel`."""
        self._target, self._source = target, target._source
        self._arguments: Arguments = target._arguments

    def prior(self, count: int, seed: int) -> Simulated:
        with on_cpu(self._target._double), refusing(equations.locate, equations.explain):
            forward, arrays = self._forward(())
            return forward(None, arrays, count, seed)

    def predict(self, fitted: Fitted, seed: int) -> Simulated:
        with on_cpu(self._target._double), refusing(equations.locate, equations.explain):
            forward, arrays = self._forward(tuple(fitted.observed))
            return forward(fitted.parameters(forward.parameters), arrays, fitted.count, seed)

    def _forward(self, observed: tuple[str, ...]) -> tuple[Forward, Arrays]:
        """With the arrays as its inputs if the model allows it, and otherwise as constants."""
        fn, arguments, inputs = self._source.fn, self._arguments, self._arguments.inputs()
        arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
        settings = {name: x for name, x in inputs.items() if name not in arrays}

        def bind(arrays: Arrays) -> Callable[[], Any]:
            args, kwargs = arguments.from_inputs(settings | arrays)
            return functools.partial(fn, *args, **kwargs)

        def for_any_values() -> Forward | None:
            try:
                return Forward(bind, arrays, observed)
            except MixwellError:
                raise
            except Exception:  # the model reads the values, or has a fault that recurs below
                return None

        def for_these_values() -> Forward:
            args, kwargs = widened((arguments.args, arguments.kwargs))
            return Forward(_Bound(functools.partial(fn, *args, **kwargs), arguments), {}, observed)

        if all(isinstance(x, int | np.integer | str) for x in jax.tree.leaves(settings)):
            shapes = tuple((name, x.shape, x.dtype) for name, x in arrays.items())
            key = observed, tuple(self._source.digests().items()), repr(settings), shapes
            if forward := self._source.forwards.get(key, for_any_values):
                return forward, arrays
        return self._source.forwards.get((observed, self._target._current_digest()), for_these_values), {}

    def masks(self) -> Arrays:
        with on_cpu(self._target._double), refusing(equations.locate, equations.explain):
            args, kwargs = widened((self._arguments.args, self._arguments.kwargs))
            sites = handlers.trace(handlers.seed(self._source.fn, 0)).get_trace(*args, **kwargs)
            return {name: _mask_of(site) for name, site in sites.items() if is_likelihood(site)}

    def with_observations(self, sets: list[Arrays]) -> list[Any]:
        arguments = self._arguments
        conditioned = self._target._untraced_copy()
        conditioned._source = type(self._source)(functools.partial(_conditioned, self._source.fn))
        names = (*arguments.names, _OBSERVATIONS)
        conditioned._arguments = Arguments(arguments.args, arguments.kwargs, arguments.positional, names)
        return [conditioned.with_data(**{_OBSERVATIONS: each}) for each in sets]


def _mask_of(site: Site) -> NDArray[np.bool_]:
    """It broadcasts against the site's value. A mask may lie within other wrappers, and has no event axes."""
    fn, mask = site["fn"], np.array(True)
    while isinstance(fn, _WRAPPERS):
        if isinstance(fn, distributions.MaskedDistribution):
            own = np.asarray(fn._mask, bool)
            mask = mask & own.reshape(own.shape + (1,) * fn.event_dim)
        fn = fn.base_dist
    return mask


def _conditioned(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    observations = kwargs.pop(_OBSERVATIONS)
    return handlers.condition(fn, data=observations)(*args, **kwargs)
