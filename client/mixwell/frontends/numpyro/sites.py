"""Finds a model's sites, and makes NumPyro's checks of its arguments and data at a first point."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions, handlers

from mixwell.errors import MixwellError, ModelError
from mixwell.frontends.numpyro.contexts import NoKeys, deferred_checks
from mixwell.frontends.numpyro.discrete import is_binary, range_of
from mixwell.frontends.numpyro.evaluate import evaluate_jaxpr
from mixwell.modeling.positions import Shape

Site = dict[str, Any]
_FIRST_POINT_SCALES = (1.0, 0.1, 0.0)


@dataclass(frozen=True)
class Sites:
    names: frozenset[str]
    layout: dict[str, Shape]  # each continuous latent's unconstrained shape
    discrete: tuple[str, ...]  # the other latents
    binary: frozenset[str]  # those among them that are 0 or 1
    shapes: dict[str, Shape]  # the constrained shape of each latent
    without_draws: frozenset[str]  # the latents whose random draws do not follow their density
    dims: dict[str, tuple[str | None, ...]]
    observed: dict[str, Any]  # the value of each likelihood
    distributions: dict[str, str]  # and the name of its distribution
    fixed: dict[str, Any]  # the value of each param and mutable site


def find_sites(model: Callable[[], Any]) -> Sites:
    """A bad choice of point is retried.

    A run on plain arrays compiles every operation, so it is only for the models that tracing cannot settle.
    There NumPyro itself raises the error of a failed check.
    """
    try:
        sites = _by_tracing(model)
    except MixwellError:
        raise
    except Exception:
        sites = None
    sites = sites or _by_running(model)
    return dataclasses.replace(sites, observed={name: np.array(x) for name, x in sites.observed.items()})


def _by_tracing(model: Callable[[], Any]) -> Sites | None:
    """None if a check fails at every point, or if some site has an initial value to compute."""
    random = np.random.default_rng(0)
    found: list[Sites] = []

    def outputs(scale: float, marker: Any) -> tuple[list[Any], dict[str, Any]]:
        with deferred_checks() as checks:
            trace = _run(NoKeys(model), scale, random)
        checks += [(distributions.constraints.positive, x["scale"]) for x in trace.values() if _is_scaled(x)]
        found.append(sites := _described(trace))
        valid = checks_in_trace(marker, checks)
        return valid, {name: x for name, x in sites.observed.items() if isinstance(x, jax.core.Tracer)}

    for scale in _FIRST_POINT_SCALES:
        jaxpr, shapes = jax.make_jaxpr(functools.partial(outputs, scale), return_shape=True)(False)
        if (sites := found.pop()).fixed:
            return None
        valid, observed = jax.tree.unflatten(jax.tree.structure(shapes), evaluate_jaxpr(jaxpr, [False]))
        if all(map(np.all, valid)):
            return dataclasses.replace(sites, observed=sites.observed | observed)
    return None


def describe_sites(model: Callable[[], Any]) -> Sites:
    """Within a trace of JAX's, and with none of NumPyro's checks."""
    with deferred_checks():
        return _described(_run(model, 0.0, np.random.default_rng(0)))


def checks_in_trace(marker: Any, checks: list[tuple[Any, Any]]) -> list[Any]:
    """Whether each deferred check holds. `marker` is any tracer of the model's own trace."""
    return [constraint(x) for constraint, x in checks if _in_trace_of(marker, (constraint, x))]


def _is_scaled(site: Site) -> bool:
    """`handlers.scale` checks any scale but a traced one."""
    return isinstance(site.get("scale"), jax.core.Tracer)


def _in_trace_of(marker: Any, values: Any) -> bool:
    """False for what belongs to the body of a loop or a branch, which NumPyro does not check either."""
    return all(x._trace is marker._trace for x in jax.tree.leaves(values) if isinstance(x, jax.core.Tracer))


def _by_running(model: Callable[[], Any]) -> Sites:
    random, seeded = np.random.default_rng(0), handlers.seed(model, 0)
    for scale in _FIRST_POINT_SCALES[:-1]:
        try:
            return _described(_run(seeded, scale, random))
        except ValueError as error:
            if isinstance(error, MixwellError):
                raise
    return _described(_run(seeded, _FIRST_POINT_SCALES[-1], random))


def _run(model: Callable[[], Any], scale: float, random: np.random.Generator) -> dict[str, Site]:
    def choose(site: Site) -> Any:
        _refuse_unsupported(site)
        if not is_latent(site):
            return None
        shape = site["kwargs"].get("sample_shape", ()) + site["fn"].shape()
        if site["fn"].support.is_discrete:
            # The top of its range, if it has one, and at the last try the bottom.
            low, high = range_of(site["fn"])
            inside = (
                jnp.where(jnp.isfinite(high), high, jnp.maximum(low, 1)) if scale else jnp.maximum(low, 0)
            )
            return jnp.broadcast_to(inside, shape).astype(int)
        transform = distributions.biject_to(site["fn"].support)
        return transform(jnp.asarray(scale * random.uniform(0, 1, transform.inverse_shape(shape))))

    trace = handlers.trace(handlers.substitute(model, substitute_fn=choose)).get_trace()
    for site in trace.values():
        _refuse_unsupported(site)
    return trace


def _described(trace: dict[str, Site]) -> Sites:
    latents = {name: site for name, site in trace.items() if is_latent(site)}
    discrete = tuple(name for name, site in latents.items() if site["fn"].support.is_discrete)
    return Sites(
        names=frozenset(trace),
        layout={name: _free_shape(site) for name, site in latents.items() if name not in discrete},
        discrete=discrete,
        binary=frozenset(name for name in discrete if is_binary(latents[name]["fn"])),
        without_draws=frozenset(name for name, site in latents.items() if not _has_draws(site)),
        shapes={name: jnp.shape(site["value"]) for name, site in latents.items()},
        dims=_dims(trace),
        observed={name: site["value"] for name, site in trace.items() if is_likelihood(site)},
        distributions={
            name: type(base_distribution(x)).__name__ for name, x in trace.items() if is_likelihood(x)
        },
        fixed={name: site["value"] for name, site in trace.items() if site["type"] in ("param", "mutable")},
    )


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _has_draws(site: Site) -> bool:
    fn = base_distribution(site)
    is_improper = isinstance(getattr(fn, "base_dist", fn), distributions.ImproperUniform)
    return (
        site.get("scale") is None
        and not is_improper
        and type(fn).sample is not distributions.Distribution.sample
    )


def _free_shape(site: Site) -> Shape:
    return tuple(distributions.biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"])))


def _refuse_unsupported(site: Site) -> None:
    name = site.get("name")
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ModelError(
            f"the plate {name!r} subsamples {site['args'][1]} of {site['args'][0]}, and Mixwell needs the "
            "exact density; remove subsample_size"
        )
    if site["type"] == "deterministic" and isinstance(site["value"], dict):
        raise ModelError(f"the deterministic site {name!r} is a dict; give each of its arrays a site")
    if not is_latent(site):
        return
    fn = base_distribution(site)
    if isinstance(fn, distributions.Delta):
        raise ModelError(f"the latent site {name!r} is a Delta; use numpyro.deterministic for it")


def base_distribution(site: Site) -> Any:
    fn = site["fn"]
    while isinstance(fn, distributions.ExpandedDistribution | distributions.Independent):
        fn = fn.base_dist
    return fn


def is_likelihood(site: Site) -> bool:
    fn = site.get("fn")
    while isinstance(fn, distributions.ExpandedDistribution | distributions.MaskedDistribution):
        fn = fn.base_dist
    return site["type"] == "sample" and site["is_observed"] and not isinstance(fn, distributions.Unit)


def _dims(trace: dict[str, Site]) -> dict[str, tuple[str | None, ...]]:
    """Axes are named after their plates."""
    dims = {}
    for name, site in trace.items():
        if site["type"] not in ("sample", "deterministic"):
            continue
        shape = jnp.shape(site["value"])
        batch = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
        names: list[str | None] = [None] * len(shape)
        for plate in site.get("cond_indep_stack", ()):
            if plate.dim is not None and batch + plate.dim >= 0 and shape[batch + plate.dim] == plate.size:
                names[batch + plate.dim] = plate.name
        if len(events := site.get("infer", {}).get("event_dims", ())) == len(shape) - batch:
            names[batch:] = events
        dims[name] = tuple(names)
    return dims
