"""Rewrites a model over coordinates in which its hierarchies have no funnel.

Suppose that the rest of the model says of an effect what one observation would, with a value y and a
precision c. Given the effect's location m and scale s, its standard score z is then normal:

    z = (y - m) c s / D + u / sqrt(D),    D = 1 + c s^2,    u standard normal.

The sampler moves u. That is the non-centred form where s is small and the centred form where it is large,
element by element (Papaspiliopoulos, Roberts and Sköld 2003). It is a bijection whatever y and c are, so they
decide only the speed. They are tuned values, as is a switch that leaves a block as it was written.

Where a location depends on the block's earlier elements, the rest of the model includes the later ones. An
element then moves by 1 / D of any move of its location, so the block solves a triangular system.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from mixwell_kernels.compiler.graph.deadline import with_deadline
from mixwell_kernels.compiler.graph.model import Model, Term
from mixwell_kernels.compiler.graph.nodes import Node, ancestors
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.graph.recurrence import substituted
from mixwell_kernels.compiler.rewrites.couplings import Correlation, Walk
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
        block = each.prior.block
        tunings.append(tuning := Tuning(*(inner.add_tuned(shape, 0.0) for shape in ((), *[block.shape] * 2))))
        blocks[block], exact, log_jacobians = _change(
            each, tuning, _replacements(blocks, slices) | deviations
        )
        # Subtracting the location again would lose the digits of a narrow neck.
        if (deviation := each.prior.deviation) is not block:
            deviations[deviation] = (exact * float(each.prior.sign)).reshape(*deviation.shape)
        for node, form in each.prior.accurate_nodes:
            (deviations[node],) = substituted([form], _replacements(blocks, slices) | deviations)
        jacobians.append(log_jacobians)
    replacements = _replacements(blocks, slices)
    accurate = {x.prior.term: x.prior.accurate_term for x in hierarchies if x.prior.accurate_term}
    roots = substituted([accurate.get(term, term.node) for term in model.terms], replacements | deviations)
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


class _Change(NamedTuple):
    """Functions of the new coordinates."""

    block: Node
    deviations: Node  # from the prior's locations
    log_jacobians: Node


class _Conditional(NamedTuple):
    offsets: Node  # of the block from its prior's location
    damping: Node  # 1 / D
    data_share: Node  # 1 - 1 / D
    log_jacobians: Node


def _conditional(u: Node, c: Node, y: Node, width: Node, location: Node, scale: Node) -> _Conditional:
    """The formula at the top. `width` is the prior's scale, and `location` and `scale` are the effect's."""
    width = width.apply(Op.EQUAL, 0.0).where(1.0, width)  # a masked element can have a scale of zero
    pull = c * scale
    sharpening = pull * scale + 1.0
    shrink = sharpening.apply(Op.POW, -0.5)
    offsets = width * (((y - location) * pull * shrink + u) * shrink)
    log_jacobians = width.apply(Op.ABS).apply(Op.LOG) + sharpening.apply(Op.LOG) * -0.5
    return _Conditional(offsets, shrink * shrink, pull * scale * (shrink * shrink), log_jacobians)


def _change(each: Hierarchy, tuning: Tuning, earlier: dict[Node, Node]) -> _Change:
    """`earlier` has the changes of its parents."""
    prior, coupling = each.prior, each.coupling
    if isinstance(coupling, Walk):
        return _walk_change(prior.block, Walk(coupling.axis, *substituted(coupling.nodes, earlier)), tuning)
    if isinstance(coupling, Correlation):
        changed = Correlation(coupling.in_rows, *substituted(coupling.nodes, earlier))
        return _correlated_change(prior.block, changed, tuning)
    nodes = substituted([prior.location, prior.scale, each.location, each.scale], earlier)
    centre, width, location, scale = (
        _if_usable(node, tuning.switch, default) for node, default in zip(nodes, (0, 1, 0, 1), strict=True)
    )
    own = _conditional(prior.block, tuning.precision, tuning.observation, width, location, scale)
    return _Change(own.offsets + centre, own.offsets + (centre - nodes[0]), own.log_jacobians)


def _walk_change(inner: Node, walk: Walk, tuning: Tuning) -> _Change:
    first_location, first_scale, coefficients, shifts, scales = (
        _if_usable(x, tuning.switch, default) for x, default in zip(walk.nodes, (0, 1, 0, 0, 1), strict=True)
    )
    u, c, y = map(walk.parts, (inner, tuning.precision, tuning.observation))
    first = _conditional(u[0], c[0], y[0], first_scale, first_location, first_scale)
    rest = _conditional(u[1], c[1], y[1], scales, shifts, scales)
    terms = walk.joined(first.offsets + first_location, rest.offsets + shifts)
    block = (coefficients * rest.damping).apply(Op.LINEAR_RECURRENCE, terms, attributes=(walk.axis, 0))
    not_followed = coefficients * rest.data_share + (walk.coefficients - coefficients)
    deviations = walk.joined(
        first.offsets + (first_location - walk.first_location),
        rest.offsets + (shifts - walk.shifts) - not_followed * walk.earlier(block),
    )
    return _Change(block, deviations, first.log_jacobians.total() + rest.log_jacobians.total())


def _correlated_change(inner: Node, correlation: Correlation, tuning: Tuning) -> _Change:
    means, coefficients, scales = (
        _if_usable(x, tuning.switch, default) for x, default in zip(correlation.nodes, (0, 0, 1), strict=True)
    )
    u, c, y = map(correlation.vectors, (inner, tuning.precision, tuning.observation))
    own, unused = _conditional(u, c, y, scales, means, scales), correlation.coefficients - coefficients
    moves, rows, deviations = list[Node](), list[Node](), list[Node]()
    for j in range(means.shape[0]):
        offsets, damping, data_share, gap = (
            x.slice(0, j, j + 1)
            for x in (own.offsets, own.damping, own.data_share, means - correlation.means)
        )
        pulled = _row_product(coefficients, j, moves)
        deviations.append(offsets + gap - data_share * pulled - _row_product(unused, j, rows))
        moves.append(offsets + damping * pulled)
        rows.append(moves[j] + gap)
    block, exact = (inner.graph.apply(Op.CONCAT, pieces, [0]) for pieces in (moves, deviations))
    return _Change(
        correlation.as_block(block + means, inner), correlation.as_block(exact, inner), own.log_jacobians
    )


def _row_product(matrix: Node, row: int, vectors: list[Node]) -> Node:
    entries = matrix.slice(0, row, row + 1)
    return sum((entries.slice(1, i, i + 1) * x for i, x in enumerate(vectors)), matrix.graph.constant(0.0))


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
