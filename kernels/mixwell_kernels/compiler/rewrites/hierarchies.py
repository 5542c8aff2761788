"""Finds the parameters whose spread depends on other parameters, which is what makes a funnel.

A *centred* block has a prior whose scale varies, or whose location bends. A *non-centred* block has a fixed
prior, and the model multiplies it by something that varies. Either way there is an *effect*, which the rest
of the model sees: the block itself, or that product.
"""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mixwell_kernels.compiler.graph.deadline import with_deadline
from mixwell_kernels.compiler.graph.model import Model
from mixwell_kernels.compiler.graph.nodes import OPERATIONS, Node, ancestors
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.rewrites.couplings import MAX_CORRELATED, Coupling, coupled_priors
from mixwell_kernels.compiler.rewrites.gamma_beta import gamma_and_beta_priors
from mixwell_kernels.compiler.rewrites.packed_factors import packed_factor_priors
from mixwell_kernels.compiler.rewrites.priors import (
    LINEAR,
    PRODUCTS,
    LocationScale,
    Span,
    is_linear,
    location_scales,
    span_of,
)

MAX_HIERARCHIES = 32
_COMPARISONS = Op.LESS, Op.LESS_EQUAL, Op.EQUAL
_FACTORINGS = Op.CHOLESKY, Op.TRIANGULAR_SOLVE
_MAX_STEPS = 16  # from a block to its effect


@dataclass(frozen=True)
class Hierarchy:
    """With z = (block - prior.location) / prior.scale, the effect is location + scale * z."""

    prior: LocationScale
    location: Node
    scale: Node
    span: Span
    parents: frozenset[Span]  # others, on which those locations and scales depend
    coupling: Coupling | None = None  # if the locations also depend on the block's own earlier elements


@with_deadline
def find_hierarchies(model: Model) -> list[Hierarchy]:
    """Parents come before their children, and no two overlap."""
    priors: dict[Node, list[LocationScale]] = defaultdict(list)
    for prior in location_scales(model):
        priors[prior.block].append(prior)
    known = {block for block, own in priors.items() if any(prior.term.role == "prior" for prior in own)}
    for prior in *gamma_and_beta_priors(model, known), *packed_factor_priors(model):
        priors[prior.block].append(prior)
    consumers: dict[Node, list[Node]] = defaultdict(list)
    for node in ancestors(term.node for term in model.terms if term.role != "requirement") if priors else ():
        for source in set(node.inputs) if node.op not in _COMPARISONS else ():
            consumers[source].append(node)
    blocks = sorted(priors, key=lambda block: -block.size)[: 8 * MAX_HIERARCHIES]
    plain = (_candidates(priors[block], consumers) for block in blocks if not _is_entangled(block, consumers))
    chosen: list[Hierarchy] = []
    for candidate in itertools.chain(_coupled_candidates(model), *plain):
        is_free = not any(candidate.span.overlaps(other.span) for other in chosen)
        if is_free and (ordered := _parents_first([*chosen, candidate])):
            chosen = ordered
        if len(chosen) == MAX_HIERARCHIES:
            break
    return chosen


def _coupled_candidates(model: Model) -> Iterator[Hierarchy]:
    for prior, coupling in coupled_priors(model):
        parents, in_forms = _parents(coupling.nodes), _parents([form for _, form in prior.accurate_nodes])
        if (span := span_of(prior.block)) and parents is not None and in_forms is not None:
            parents |= {x for x in in_forms if not x.overlaps(span)}  # those of masked elements
            yield Hierarchy(prior, prior.location, prior.scale, span, parents, coupling)


def _is_entangled(block: Node, consumers: dict[Node, list[Node]]) -> bool:
    """Whether it is a slice that another overlaps, as the first element of a random walk is."""
    own = span_of(block)
    others = [span_of(x) for x in consumers[block.inputs[0]] if x is not block] if block.inputs else []
    return any(own and span and span.overlaps(own) for span in others)


def _candidates(priors: list[LocationScale], consumers: dict[Node, list[Node]]) -> Iterator[Hierarchy]:
    """The likeliest first. An observation of each element, with an unknown error, makes a funnel too."""
    for prior in sorted(priors, key=lambda prior: prior.term.role == "likelihood"):
        if prior.scale.varies or not is_linear(prior.location):
            forms = [(prior.location, prior.scale)]
        else:
            forms = [(a * prior.location + b, a * prior.scale) for a, b in _effects(prior.block, consumers)]
        span = span_of(prior.block)
        for location, scale in forms:
            parents = _parents([prior.location, prior.scale, location, scale])
            if span and parents is not None:
                yield Hierarchy(prior, location, scale, span, parents)


def _effects(block: Node, consumers: dict[Node, list[Node]]) -> list[tuple[Node, Node]]:
    """Pairs (a, b) such that the model computes a * block + b and a varies. The furthest come first."""
    found: list[tuple[Node, Node]] = []
    for node in consumers[block]:
        graph, source, is_mixed = block.graph, block, False
        a, b = graph.constant(1.0, block.shape), graph.constant(0.0, block.shape)
        steps: list[tuple[Node, Node]] = []
        for _ in range(_MAX_STEPS):
            other = node.inputs[-1] if node.inputs[0] is source else node.inputs[0]
            if node.op in (Op.GATHER, Op.BROADCAST) or (node.op is Op.MATMUL and not other.varies):
                is_mixed = is_mixed or node.op is not Op.BROADCAST or node.size > source.size
            elif (
                node.op in (Op.ADD, Op.MUL) and other is not source and not (is_mixed and other.core.size > 1)
            ):
                scalar = other.core.size == 1
                other = (
                    other.core.reshape().broadcast(*block.shape) if scalar else other.reshape(*block.shape)
                )
                if node.op is Op.ADD and is_mixed:
                    break
                a, b = (
                    (a, b + other) if node.op is Op.ADD else (a * other, b if b.literal == 0 else b * other)
                )
                steps += [(a, b)] * (a.varies and other.varies)
            elif node.op is not Op.RESHAPE:
                break
            if len(consumers[node]) != 1:
                break
            source, node = node, consumers[node][0]
        found += reversed(steps)
    return found


def _parents(roots: list[Node]) -> frozenset[Span] | None:
    """None if they need a scan or a large factorisation, which is too much to compute a second time."""
    spans = set()
    for node in ancestors(roots, known=_Blocks()):
        is_small_factoring = node.op in _FACTORINGS and node.size <= MAX_CORRELATED**2
        is_cheap = is_small_factoring or node.op in (*LINEAR, *PRODUCTS)
        if span := span_of(node):
            spans.add(span)
        elif node.varies and not (is_cheap or OPERATIONS[node.op].elementwise):
            return None
    return frozenset(spans)


class _Blocks:
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and (not node.varies or span_of(node) is not None)


def _parents_first(hierarchies: list[Hierarchy]) -> list[Hierarchy] | None:
    """None if one depends on itself."""
    needs = {
        number: [k for k, other in enumerate(hierarchies) if any(map(other.span.overlaps, each.parents))]
        for number, each in enumerate(hierarchies)
    }
    try:
        return [hierarchies[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        return None
