"""Traces a model with JAX's tracers in place of its data, for a graph that many data sets can share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mixwell.export import Labels
from mixwell.frontends.numpyro import equations
from mixwell.frontends.numpyro.contexts import NoKeys, deferred_checks
from mixwell.frontends.numpyro.outputs import OutputKey, site_outputs, translate_outputs
from mixwell.frontends.numpyro.sites import Sites, checks_in_trace, describe_sites
from mixwell.frontends.numpyro.translate import Translator
from mixwell.modeling.graph import Graph, symbolic_graph
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.symbolic import Inputs
from mixwell.modeling.tensors import lift

Bind = Callable[[Inputs], Callable[[], Any]]  # from inputs to the model, with its arguments filled in


def trace_symbolically(bind: Bind, inputs: Inputs) -> tuple[Graph, Callable[[Inputs], Labels] | None]:
    """The parts of a SymbolicTrace. Code that reads a value, in Python or NumPy, makes JAX raise."""
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}

    def model_of(data: list[Any]) -> Callable[[], Any]:
        return NoKeys(bind({**inputs, **dict(zip(arrays, data, strict=True))}))

    sites = _sites(model_of, arrays)
    keys: list[OutputKey] = []

    def outputs(free: list[Any], data: list[Any]) -> list[Any]:
        with deferred_checks() as checks:
            found, _ = site_outputs(model_of(data), sites, free)
        keys.extend(found)
        return [*found.values(), *checks_in_trace(free[0], checks)]

    closed = jax.make_jaxpr(outputs)(list(map(np.zeros, sites.layout.values())), list(arrays.values()))
    jaxpr, values = equations.opened(closed)
    translator = Translator(graph := symbolic_graph())
    latents, data = jaxpr.invars[: len(sites.layout)], jaxpr.invars[len(sites.layout) :]
    values.update(zip(data, map(graph.data, arrays, arrays.values()), strict=True))
    observed = translate_outputs(translator, jaxpr, values, keys, sites).observed
    # An ordinary trace makes NumPyro's checks on the client. Here those of the data go with the graph.
    for atom in jaxpr.outvars[len(keys) :]:
        read = equations.needed(jaxpr.eqns, [atom])[1]
        if read.isdisjoint(latents) and not read.isdisjoint(data):
            translator.compute(jaxpr.eqns, [atom], values)
            graph.require("the check of data that are a distribution's argument", lift(graph, values[atom]))
    named = all(name is not None for name in observed.values())
    labels = functools.partial(_labels, sites.dims, observed) if named else None
    return graph, labels


def _sites(model_of: Callable[[list[Any]], Callable[[], Any]], arrays: Inputs) -> Sites:
    """In place of each observed value is the name of the input that it is, or None."""
    found: list[Sites] = []

    def run(data: list[Any]) -> None:
        sites = describe_sites(model_of(data))
        names = dict(zip(map(id, data), arrays, strict=True))
        observed = {site: names.get(id(value)) for site, value in sites.observed.items()}
        found.append(dataclasses.replace(sites, observed=observed))

    jax.make_jaxpr(run)(list(arrays.values()))
    if found[0].fixed or not found[0].layout:
        raise Unsupported("the model has no latent site, or has a site whose first value must be computed")
    if found[0].discrete:
        raise Unsupported("the sum over discrete latents follows the values of the data")
    return found[0]


def _labels(dims: Any, sources: dict[str, Any], inputs: Inputs) -> Labels:
    return Labels(dims=dims, observed={site: np.array(inputs[name]) for site, name in sources.items()})
