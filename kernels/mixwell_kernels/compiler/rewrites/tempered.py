"""Rewrites a model so that tuned values weigh its prior, the rest of it, and a normal reference."""

from dataclasses import replace
from typing import NamedTuple

import torch

from mixwell_kernels.compiler.graph.deadline import with_deadline
from mixwell_kernels.compiler.graph.model import Model, Term
from mixwell_kernels.compiler.graph.nodes import Node

_FAR = 100  # scales from the centre, where a proper prior has fallen
_FALL = 2  # nats


class Prior(NamedTuple):
    terms: frozenset[Term]
    parameters: frozenset[str]  # those that it holds to a finite region


@with_deadline
def find_prior(model: Model, centres: torch.Tensor, scales: torch.Tensor) -> Prior:
    """A parameter's prior is the terms that have its name, if they fall off on both sides.

    In a model that marks its likelihood, terms with other names may be the prior of the other parameters.
    Any choice gives the right posterior and evidence. It decides only the way there.
    """
    terms = [term for term in model.terms if term.role in ("prior", "jacobian")]
    named = {term.name for term in terms if term.role == "prior"} & set(model.parameters)
    is_marked = any(term.role == "likelihood" for term in model.terms)
    unnamed = [term for term in terms if term.name not in model.parameters] * is_marked
    groups: list[tuple[list[str], list[Term]]]
    groups = [([name], []) for name in model.parameters if name in named or not unnamed]
    groups += [([name for name in model.parameters if name not in named], unnamed)] * bool(unnamed)
    chosen, parameters = set(), set()
    for names, shared in groups:
        own = [term for term in terms if term.name in names] + shared
        if names and own and _falls_off(model, own, [model.parameters[x] for x in names], centres, scales):
            chosen.update(own)
            parameters.update(names)
    return Prior(frozenset(chosen), frozenset(parameters))


def _falls_off(
    model: Model, terms: list[Term], parameters: list[Node], centres: torch.Tensor, scales: torch.Tensor
) -> bool:
    points = centres.repeat(1 + 2 * len(parameters), 1)
    for number, node in enumerate(parameters):
        span = slice(node.offset, node.offset + node.size)
        points[1 + 2 * number, span] += _FAR * scales[span]
        points[2 + 2 * number, span] -= _FAR * scales[span]
    heights = torch.stack(model.host.evaluate([term.node.total() for term in terms], points)).sum(0)
    return bool(heights[0].isfinite()) and not (heights[1:] > heights[0] - _FALL).any()


@with_deadline
def tempered(model: Model, in_prior: list[bool], centres: torch.Tensor) -> Model:
    """`in_prior` has an entry for each term.

    The new tuned values are the weights of the prior and of the rest, and each coordinate's precision.
    """
    result, graph = replace(model, as_written=None), model.graph
    weights = {is_prior: result.add_tuned((), 1.0) for is_prior in (True, False)}
    result.terms = [
        term if term.role == "requirement" else replace(term, node=term.node.total() * weights[is_prior])
        for term, is_prior in zip(model.terms, in_prior, strict=True)
    ]
    for name, node in model.parameters.items():
        if node.size:
            offsets = node - graph.add_data(centres[node.offset : node.offset + node.size].view(node.shape))
            result.terms.append(Term(name, offsets * offsets * result.add_tuned(node.shape, 0.0) * -0.5))
    return result
