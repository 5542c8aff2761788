"""A model's densities and values, site by site: as the outputs of a jaxpr, and then in a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from numpyro import handlers
from numpyro.infer.util import potential_energy

from mixwell.frontends.numpyro import equations
from mixwell.frontends.numpyro.diffrax import restating_solves
from mixwell.frontends.numpyro.sites import Sites
from mixwell.frontends.numpyro.translate import Translator
from mixwell.modeling.observations import Observations
from mixwell.modeling.positions import Array
from mixwell.modeling.tensors import Tensor, known, lift, varies
from mixwell.modeling.traced import add_term
from mixwell.v1 import graph_pb2

OutputKey = tuple[str, bool]  # a site's name, and whether the output is its density or its value


def site_outputs(
    model: Callable[[], Any], sites: Sites, free: Sequence[Any]
) -> tuple[dict[OutputKey, Any], Any]:
    """At these unconstrained latents. Also the whole log density."""
    with handlers.trace() as seen, restating_solves():
        energy = potential_energy(model, (), {}, dict(zip(sites.layout, free, strict=True)))
    found = {(name, True): _log_density(site) for name, site in seen.items() if site["type"] == "sample"}
    for name, site in seen.items():
        if name in sites.layout or name in sites.observed or site["type"] == "deterministic":
            found[name, False] = jnp.asarray(site["value"])
    return found, -energy


def translate_outputs(
    translator: Translator, jaxpr: Any, values: dict[Any, Tensor], keys: list[OutputKey], sites: Sites
) -> dict[str, Array]:
    """The first inputs of `jaxpr` are the latents, and its first outputs are those of `keys`.

    Returns the observed data. Values that hold imputed latents are not data.
    """
    observed, graph = dict(sites.observed), translator.graph
    for variable, (name, shape) in zip(jaxpr.invars, sites.layout.items(), strict=False):
        values[variable] = graph.node("parameter", [], (), shape, name=name)
    for (name, density), atom in zip(keys, jaxpr.outvars, strict=False):
        translator.site = name if name in sites.names else name[1 : -len("_log_det")]
        translator.compute(jaxpr.eqns, [atom], values)
        value = equations.value_of(atom, values)
        if density:
            role = graph_pb2.TERM_ROLE_UNSPECIFIED if name in sites.names else graph_pb2.TERM_ROLE_JACOBIAN
            role = graph_pb2.TERM_ROLE_LIKELIHOOD if name in sites.observed else role
            cells = None
            if name in sites.observed and not graph.symbolic:
                cells = Observations(name, sites.observed[name], sites.distributions[name])
            add_term(graph, translator.site, value, role, cells)
        elif name not in observed:
            graph.derived(name, lift(graph, value))
        elif not known(value) and varies(value):
            del observed[name]
    return observed


def _log_density(site: dict[str, Any]) -> Any:
    extra = [site["intermediates"]] if site["intermediates"] else []
    density = site["fn"].log_prob(site["value"], *extra)
    return jnp.asarray(density if site["scale"] is None else site["scale"] * density)
