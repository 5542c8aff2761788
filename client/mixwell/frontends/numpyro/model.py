"""A NumPyro model as a target."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer.util import potential_energy, unconstrain_fn

from mixwell.errors import InvalidArgumentError, ModelError
from mixwell.export import Labels
from mixwell.frontends.numpyro import equations
from mixwell.frontends.numpyro.contexts import NoKeys, deferred_checks, on_cpu
from mixwell.frontends.numpyro.reference import Reference
from mixwell.frontends.numpyro.sites import Sites, find_sites
from mixwell.frontends.numpyro.translate import Translator
from mixwell.modeling.graph import Graph
from mixwell.modeling.observations import Observations
from mixwell.modeling.positions import Array
from mixwell.modeling.refusals import refusing
from mixwell.modeling.tensors import Tensor, known, lift, varies
from mixwell.modeling.traced import Trace, TracedModel, add_term
from mixwell.v1 import graph_pb2

OutputKey = tuple[str, bool]  # a site's name, and whether the output is its density or its value


class NumPyroModel(TracedModel):
    """Made by `mixwell.from_numpyro`."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not callable(fn):
            raise InvalidArgumentError(
                f"fn is a {type(fn).__name__}; pass the model's function, then its data"
            )
        self._fn = fn
        self._arguments = args, kwargs
        self._double = True  # whether JAX runs it in 64 bits
        super().__init__()

    def _state(self) -> Iterable[Any]:
        leaves, structure = jax.tree.flatten(self._arguments)
        pandas = sys.modules.get("pandas")  # slow to import, and loaded if an argument comes from it
        yield structure
        for x in leaves:
            if pandas and isinstance(x, pandas.DataFrame):
                yield from (part for label, column in x.items() for part in (label, column.to_numpy()))
            elif pandas and isinstance(x, pandas.Series):
                yield x.to_numpy()
            else:
                yield x if isinstance(x, np.ndarray | int | float) else id(x)

    def _named_arguments(self) -> dict[str, Array]:
        args, kwargs = self._arguments
        try:
            named = inspect.signature(self._fn).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):
            return {}
        pandas, arrays = sys.modules.get("pandas"), {}
        for name, x in named.items():
            is_table = isinstance(x, dict) or (pandas and isinstance(x, pandas.DataFrame))
            parts = {f"{name}[{key!r}]": column for key, column in x.items()} if is_table else {name: x}
            for label, part in parts.items():
                if isinstance(dtype := getattr(part, "dtype", None), np.dtype) and dtype.kind == "f":
                    arrays[label] = np.asarray(part)
        return arrays

    def _make_trace(self) -> Trace:
        with refusing(equations.locate, equations.explain):
            try:
                return self._traced(double=True)
            except TypeError as error:
                # A loop that starts from a float32 array of the model's own cannot carry float64.
                if jax.config.jax_enable_x64 or "32[" not in str(error):
                    raise
                return self._traced(double=False)

    def _traced(self, double: bool) -> Trace:
        self._double = double
        with on_cpu(double):
            args, kwargs = _widened(self._arguments)
            model = functools.partial(self._fn, *args, **kwargs)
            sites = find_sites(model)
            if not sites.layout:
                raise ModelError(
                    "the model has no latent sample site, so there is nothing to sample; add one"
                )
            self._model = NoKeys(handlers.substitute(model, data=sites.fixed))
            closed, keys = _traced_outputs(self._model, sites)
            jaxpr, values = equations.opened(closed)
            translator, observed = _translated(jaxpr, values, keys, sites)
            reference = Reference(jaxpr, values, sites.layout, double)
        return Trace(
            translator.graph,
            sites.layout,
            sites.shapes,
            Labels(dims=sites.dims, observed=observed),
            reference,
            translator.single_precision,
            probe_can_wait=not reference.needs_user_code(),
        )

    def _free_values(self, values: dict[str, Array]) -> dict[str, Array]:
        def with_check(values: dict[str, Any]) -> dict[str, Any]:
            sites = handlers.trace(handlers.substitute(self._model, data=values)).get_trace()
            free = unconstrain_fn(self._model, (), {}, values)
            inside = {name: jnp.all(sites[name]["fn"].support(x)) for name, x in values.items()}
            return {name: jnp.where(inside[name], free[name], jnp.nan) for name in values}

        with on_cpu(self._double), refusing(equations.locate, equations.explain):
            return {name: np.asarray(x) for name, x in jax.jit(jax.vmap(with_check))(values).items()}


def _widened(x: Any) -> Any:
    """Arguments in 64 bits. `jax.tree.map` would change the order of a dict."""
    if type(x) is dict:
        return {key: _widened(entry) for key, entry in x.items()}
    if type(x) in (list, tuple):
        return type(x)(map(_widened, x))
    if not (isinstance(x, jax.Array) or type(x) is np.ndarray) or not jnp.issubdtype(x.dtype, jnp.number):
        return x
    array = np.asarray(x)
    array = array.astype({"f": np.float64, "i": np.int64}.get(array.dtype.kind, array.dtype))
    return jnp.asarray(array) if isinstance(x, jax.Array) else array


def _traced_outputs(model: Callable[[], Any], sites: Sites) -> tuple[Any, list[OutputKey]]:
    """A jaxpr of the unconstrained latents. It has an output for each key, and then the whole density."""
    keys: list[OutputKey] = []

    def outputs(*free: Any) -> list[Any]:
        with handlers.trace() as seen:
            energy = potential_energy(model, (), {}, dict(zip(sites.layout, free, strict=True)))
        found = {(name, True): _log_density(site) for name, site in seen.items() if site["type"] == "sample"}
        for name, site in seen.items():
            if name in sites.layout or name in sites.observed or site["type"] == "deterministic":
                found[name, False] = jnp.asarray(site["value"])
        keys.extend(found)
        return [*found.values(), -energy]

    with deferred_checks():  # `find_sites` has made them
        return jax.make_jaxpr(outputs)(*map(np.zeros, sites.layout.values())), keys


def _translated(
    jaxpr: Any, values: dict[Any, Tensor], keys: list[OutputKey], sites: Sites
) -> tuple[Translator, dict[str, Array]]:
    """Also the observed data. Values that hold imputed latents are not data."""
    observed = dict(sites.observed)
    translator = Translator(graph := Graph())
    for variable, (name, shape) in zip(jaxpr.invars, sites.layout.items(), strict=True):
        values[variable] = graph.node("parameter", [], (), shape, name=name)
    for (name, density), atom in zip(keys, jaxpr.outvars[:-1], strict=True):
        translator.site = name if name in sites.names else name[1 : -len("_log_det")]
        translator.compute(jaxpr.eqns, [atom], values)
        value = equations.value_of(atom, values)
        if density:
            role = graph_pb2.TERM_ROLE_UNSPECIFIED if name in sites.names else graph_pb2.TERM_ROLE_JACOBIAN
            role = graph_pb2.TERM_ROLE_LIKELIHOOD if name in sites.observed else role
            cells = None
            if name in sites.observed:
                cells = Observations(name, sites.observed[name], sites.distributions[name])
            add_term(graph, translator.site, value, role, cells)
        elif name not in observed:
            graph.derived(name, lift(graph, value))
        elif not known(value) and varies(value):
            del observed[name]
    return translator, observed


def _log_density(site: dict[str, Any]) -> Any:
    extra = [site["intermediates"]] if site["intermediates"] else []
    density = site["fn"].log_prob(site["value"], *extra)
    return jnp.asarray(density if site["scale"] is None else site["scale"] * density)
