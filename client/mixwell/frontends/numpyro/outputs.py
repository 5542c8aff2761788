"""A model's densities and values, site by site: as the outputs of a jaxpr, and then in a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from numpyro import handlers
from numpyro.infer.util import potential_energy

from mixwell.errors import ModelError
from mixwell.frontends.numpyro import equations
from mixwell.frontends.numpyro.contexts import EnforcedBounds, WithDraws
from mixwell.frontends.numpyro.diffrax import restating_solves
from mixwell.frontends.numpyro.discrete import checks_its_support, range_of
from mixwell.frontends.numpyro.sites import Sites
from mixwell.frontends.numpyro.translate import Translator
from mixwell.modeling.afterwards import drawn_afterwards
from mixwell.modeling.discrete.summation import DiscreteLatent
from mixwell.modeling.observations import Observations
from mixwell.modeling.positions import Array
from mixwell.modeling.pruning import names_read
from mixwell.modeling.refusals import FROM_ZERO
from mixwell.modeling.tensors import Tensor, known, lift, reads
from mixwell.modeling.traced import add_term
from mixwell.v1 import graph_pb2


class OutputKey(NamedTuple):
    site: str
    kind: Literal["density", "value", "low", "high"]


@dataclass(frozen=True)
class Translated:
    observed: dict[str, Array]  # values that hold imputed latents are not data, and are left out
    summed: list[DiscreteLatent]
    afterwards: list[str]  # the latent and deterministic sites that the graph lacks
    densities: list[Any]  # the outputs of the jaxpr that the graph adds up
    deterministics: dict[str, Any]  # and those that it reports


def site_outputs(
    model: Callable[[], Any], sites: Sites, free: Sequence[Any]
) -> tuple[dict[OutputKey, Any], Any]:
    """At these unconstrained latents, which the discrete ones follow. Also the whole log density."""
    given = dict(zip([*sites.layout, *sites.discrete], free, strict=True))
    if sites.discrete:
        model = WithDraws(model, {name: given.pop(name) for name in sites.discrete})
    with handlers.trace() as seen, restating_solves():
        energy = potential_energy(EnforcedBounds(model), (), {}, given)
    found = {OutputKey(name, "density"): _log_density(x) for name, x in seen.items() if x["type"] == "sample"}
    for name, site in seen.items():
        if name in sites.shapes or name in sites.observed or site["type"] == "deterministic":
            found[OutputKey(name, "value")] = jnp.asarray(site["value"])
    for name in sites.discrete:
        fn, density = seen[name]["fn"], OutputKey(name, "density")
        if not checks_its_support(fn):  # the sum runs over a box, which may be larger than the support
            found[density] = jnp.where(fn.support(seen[name]["value"]), found[density], -jnp.inf)
        low, high = range_of(fn)
        found[OutputKey(name, "low")] = _fitted(low, sites.shapes[name], jnp.min)
        found[OutputKey(name, "high")] = _fitted(high, sites.shapes[name], jnp.max)
    return found, -energy


def _fitted(bound: Any, shape: tuple[int, ...], extreme: Callable[[Any], Any]) -> Any:
    """A scan stacks a bound along its steps, however few other axes the bound has."""
    bound = jnp.asarray(bound)
    fits = bound.ndim == len(shape) and all(n in (1, m) for n, m in zip(bound.shape, shape, strict=True))
    return bound if fits or not bound.ndim else extreme(bound)


def translate_outputs(
    translator: Translator, jaxpr: Any, values: dict[Any, Tensor], keys: list[OutputKey], sites: Sites
) -> Translated:
    """The first inputs of `jaxpr` are the latents, and its first outputs are those of `keys`."""
    graph, atoms = translator.graph, dict(zip(keys, jaxpr.outvars, strict=False))
    inputs = dict(zip([*sites.layout, *sites.discrete], jaxpr.invars, strict=False))
    translator.binary = sites.binary
    for name, variable in inputs.items():
        op = "parameter" if name in sites.layout else "latent"
        values[variable] = graph.node(op, [], (), tuple(variable.aval.shape), name=name)

    def compute(key: OutputKey) -> Tensor:
        translator.site = _owner(key.site, sites)
        translator.compute(jaxpr.eqns, [atoms[key]], values)
        return equations.value_of(atoms[key], values)

    later = _later_latents(compute, keys, sites) if sites.discrete else set()
    result = Translated(dict(sites.observed), [], [], [], {})
    for key in keys:
        name = key.site
        if _owner(name, sites) in later:
            result.afterwards.extend([name] * (key.kind == "value"))
        elif key.kind == "density":
            role = graph_pb2.TERM_ROLE_UNSPECIFIED if name in sites.names else graph_pb2.TERM_ROLE_JACOBIAN
            role = graph_pb2.TERM_ROLE_LIKELIHOOD if name in sites.observed else role
            cells = None
            if name in sites.observed and not graph.symbolic:
                cells = Observations(name, sites.observed[name], sites.distributions[name])
            add_term(graph, _owner(name, sites), compute(key), role, cells)
            result.densities.append(atoms[key])
        elif key.kind == "low":
            bounds = compute(key), compute(OutputKey(name, "high"))
            result.summed.append(DiscreteLatent(name, values[inputs[name]], *bounds))
        elif key.kind == "value" and name in sites.observed:
            if not known(value := compute(key)) and reads(value, "parameter", "carry", "latent"):
                del result.observed[name]
        elif key.kind == "value" and name in sites.shapes:
            graph.derived(name, lift(graph, compute(key)))
        elif key.kind == "value":
            value = _deterministic(compute, key, graph.symbolic)
            if value is None or (later and not known(value) and names_read(value) & later):
                result.afterwards.append(name)
            else:
                graph.derived(name, lift(graph, value))
                result.deterministics[name] = atoms[key]
    return result


def _owner(name: str, sites: Sites) -> str:
    """NumPyro adds a site for the Jacobian of each latent."""
    return name if name in sites.names else name[1 : -len("_log_det")]


def _deterministic(compute: Callable[[OutputKey], Tensor], key: OutputKey, symbolic: bool) -> Tensor | None:
    """None if the graph has no operation for it. An index out of range is a fault wherever it is computed."""
    try:
        value = compute(key)
    except ModelError as error:
        if symbolic or FROM_ZERO in str(error):
            raise
        return None
    return None if known(value) and value.dtype.kind == "c" else value


def _later_latents(compute: Callable[[OutputKey], Tensor], keys: list[OutputKey], sites: Sites) -> set[str]:
    parents: dict[str, set[str]] = {}
    for key in keys:
        if key.kind != "value":
            value = compute(key)
            parents.setdefault(_owner(key.site, sites), set()).update(
                () if known(value) else names_read(value)
            )
    anchors = [name for name in parents if name not in sites.shapes or name in sites.without_draws]
    return drawn_afterwards(parents, sites.discrete, anchors)


def _log_density(site: dict[str, Any]) -> Any:
    extra = [site["intermediates"]] if site["intermediates"] else []
    density = site["fn"].log_prob(site["value"], *extra)
    return jnp.asarray(density if site["scale"] is None else site["scale"] * density)
