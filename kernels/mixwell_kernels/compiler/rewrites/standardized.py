"""Rewrites a model over coordinates in which its hierarchies have no funnel.

Suppose that the rest of the model says of an effect what one observation would, with a value y and a
precision c. Given the effect's location m and scale s, its standard score z is then normal:

    z = (y - m) c s / D + u / sqrt(D),    D = 1 + c s^2,    u standard normal.

The sampler moves u. That is the non-centred form where s is small and the centred form where it is large,
element by element (Papaspiliopoulos, Roberts and Sköld 2003). It is a bijection whatever y and c are, so they
decide only the speed. They are tuned values, as is a switch that leaves a block as it was written.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from mixwell_kernels.compiler.graph.deadline import with_deadline
from mixwell_kernels.compiler.graph.model import Model, Term
from mixwell_kernels.compiler.graph.nodes import Node, ancestors
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.graph.recurrence import substituted
from mixwell_kernels.compiler.rewrites.hierarchies import Hierarchy
from mixwell_kernels.compiler.rewrites.priors import span_of


class Tuning(NamedTuple):
    """The tuned values of one hierarchy. All are zero while it is switched off."""

    switch: Node
    precision: Node
    observation: Node


@dataclass(frozen=True)
class Standardized:
    model: Model  # over the new coordinates
    mapping: Model  # its gradient is the position in the user's coordinates, and its value the log Jacobian
    tunings: list[Tuning]


@with_deadline
def standardize(model: Model, hierarchies: list[Hierarchy]) -> Standardized:
    inner, graph = replace(model), model.graph
    blocks: dict[Node, Node] = {}  # each as a function of the new coordinates
    deviations: dict[Node, Node] = {}
    slices = [x for x in ancestors(term.node for term in model.terms) if x.op is Op.SLICE and span_of(x)]
    tunings, jacobians = [], []
    for each in hierarchies:
        prior, block = each.prior, each.prior.block
        tunings.append(tuning := Tuning(*(inner.add_tuned(shape, 0.0) for shape in ((), *[block.shape] * 2))))
        written = [prior.location, prior.scale, each.location, each.scale]
        nodes = substituted(written, _replacements(blocks, slices) | deviations)
        centre, width, location, scale = (
            _if_usable(node, tuning.switch, default)
            for node, default in zip(nodes, (0, 1, 0, 1), strict=True)
        )
        pull = tuning.precision * scale
        sharpening = pull * scale + 1.0
        shrink = sharpening.apply(Op.POW, -0.5)
        offset = width * (((tuning.observation - location) * pull * shrink + block) * shrink)
        blocks[block] = offset + centre
        if (
            prior.deviation is not block
        ):  # subtracting the location again would lose the digits of a narrow neck
            exact = (offset + (centre - nodes[0])) * float(prior.sign)
            deviations[prior.deviation] = exact.reshape(*prior.deviation.shape)
        jacobians.append(width.apply(Op.ABS).apply(Op.LOG) + sharpening.apply(Op.LOG) * -0.5)
    replacements = _replacements(blocks, slices)
    roots = substituted([term.node for term in model.terms], replacements | deviations)
    for root, term in zip(roots, model.terms, strict=True):
        root.source = root.source or term.node.source
    added = [
        Term(x.prior.term.name, node, "jacobian") for x, node in zip(hierarchies, jacobians, strict=True)
    ]
    inner.terms = [replace(term, node=root) for term, root in zip(model.terms, roots, strict=True)] + added

    def frozen(node: Node) -> Node:
        return node.apply(Op.STOP_GRADIENT)

    terms = [replace(term, node=frozen(term.node)) for term in added]
    terms += [
        Term(name, frozen(replacements.get(x, x)) * (x - frozen(x))) for name, x in model.parameters.items()
    ]
    mapping = Model(graph, model.parameters, terms, model.variables, host=model.host, tuned=inner.tuned)
    return Standardized(inner, mapping, tunings)


def _if_usable(node: Node, switch: Node, default: int) -> Node:
    """A masked element can have an infinite scale, and a branch that is not taken can have any."""
    if node.literal == default:
        return node
    return switch.apply(Op.LOGICAL_AND, node.is_finite()).where(node, float(default))


def _replacements(blocks: dict[Node, Node], slices: list[Node]) -> dict[Node, Node]:
    """Also joins each parameter from its slices. A slice that has no part in those blocks stays as it is."""
    result = dict(blocks)
    for whole in dict.fromkeys(x.inputs[0] for x in blocks if x.op is Op.SLICE):
        changed = sorted((x for x in blocks if whole in x.inputs), key=lambda x: x.attributes)
        pieces, end = [], 0
        for piece in changed:
            pieces += [whole.slice(0, end, piece.attributes[1]), blocks[piece]]
            end = piece.attributes[2]
        result[whole] = whole.graph.apply(Op.CONCAT, [*pieces, whole.slice(0, end, whole.shape[0])], [0])
        for node in slices:
            _, start, stop = node.attributes
            if whole in node.inputs and all(
                x.attributes[2] <= start or stop <= x.attributes[1] for x in changed
            ):
                result[node] = node
    return result
