"""Finds priors under which the elements of one parameter depend on each other, one after another.

In a random walk or an autoregression, an element's location is linear in the element before it. In a
multivariate normal, it is linear in all those before it, and its scale is on the Cholesky factor's diagonal.
Either way the locations are B times the block plus a constant, with B strictly lower triangular.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixwell_kernels.compiler.graph.model import Model, Term
from mixwell_kernels.compiler.graph.nodes import OPERATIONS, Node, ancestors, replaced
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.graph.recurrence import affine_form, dependents, substituted
from mixwell_kernels.compiler.rewrites.priors import LocationScale, location_scales

MAX_CORRELATED = 8  # elements of one multivariate normal. The code grows as their square.
_MAX_DEPTH = 10  # of the sums and views around a parameter


@dataclass(frozen=True)
class Walk:
    """After the first along the axis, each element's location is coefficient * the one before + shift."""

    axis: int
    first_location: Node
    first_scale: Node
    coefficients: Node
    shifts: Node
    scales: Node

    @property
    def nodes(self) -> list[Node]:
        return [self.first_location, self.first_scale, self.coefficients, self.shifts, self.scales]

    @property
    def all_scales(self) -> Node:
        return self.joined(self.first_scale, self.scales)

    def joined(self, first: Node, rest: Node) -> Node:
        return first.graph.apply(Op.CONCAT, [first, rest], [self.axis])

    def parts(self, whole: Node) -> tuple[Node, Node]:
        """The first element along the axis, and the rest."""
        return whole.slice(self.axis, 0, 1), whole.slice(self.axis, 1, whole.shape[self.axis])

    def earlier(self, block: Node) -> Node:
        return block.slice(self.axis, 0, block.shape[self.axis] - 1)

    def locations(self, block: Node) -> Node:
        return self.joined(self.first_location, self.coefficients * self.earlier(block) + self.shifts)

    def solve(self, coefficients: Tensor, damping: Tensor, terms: Tensor) -> Tensor:
        """The d for which d = terms + damping * (B d). Each tensor has a leading axis of points."""
        factors = coefficients * damping.narrow(self.axis + 1, 1, coefficients.shape[self.axis + 1])
        return OPERATIONS[Op.LINEAR_RECURRENCE].torch_form(factors, terms, self.axis, 0)


@dataclass(frozen=True)
class Correlation:
    """The locations are means + coefficients @ (vectors - means), with a vector in each column."""

    in_rows: bool  # whether the block, seen as a matrix, has a vector in each row instead
    means: Node
    coefficients: Node
    scales: Node  # a column

    @property
    def nodes(self) -> list[Node]:
        return [self.means, self.coefficients, self.scales]

    def vectors(self, block: Node) -> Node:
        order, count = self.means.shape
        return block.reshape(count, order).transposed() if self.in_rows else block.reshape(order, count)

    def as_block(self, vectors: Node, block: Node) -> Node:
        return (vectors.transposed() if self.in_rows else vectors).reshape(*block.shape)

    def solve(self, coefficients: Tensor, damping: Tensor, terms: Tensor) -> Tensor:
        """As for a `Walk`."""
        (order, count), result = self.means.shape, terms.clone(memory_format=torch.contiguous_format)
        damping, solved = (
            x.reshape(-1, count, order).mT if self.in_rows else x.reshape(-1, order, count)
            for x in (damping, result)
        )
        for j in range(order):
            for i in range(j):
                solved[:, j] += damping[:, j] * coefficients[:, j, i, None] * solved[:, i]
        return result


Coupling = Walk | Correlation


def coupled_priors(model: Model) -> Iterator[tuple[LocationScale, Coupling]]:
    """Each is of a whole parameter, on which its location depends."""
    found = [x if _may_leave_out(x, model) else replace(x, mask=None) for x in location_scales(model)]
    priors = [x for x in found if x.term.role == "prior"]
    observed = {x.block: x for x in found if x.term.role == "likelihood" and x.scale.varies}
    for steps in priors:
        block = steps.block.inputs[0] if steps.block.op is Op.SLICE else steps.block
        if steps.scale.varies and (walk := _walk(block, steps, priors)):
            walk = _broken(walk, steps.mask) if steps.mask else walk
            if block in observed:
                yield _observed_walk(block, walk, steps, observed[block])
            deviation = block - (location := walk.locations(block))
            forms = (_form_of(steps, deviation, walk.axis),)
            yield LocationScale(block, location, walk.all_scales, deviation, 1, steps.term, None, forms), walk
    for term in model.terms:
        for node in ancestors([term.node]) if term.role == "prior" else ():
            if (correlated := _correlation(node, term)) and correlated[0].block not in observed:
                yield correlated


def _may_leave_out(prior: LocationScale, model: Model) -> bool:
    """Whether some elements may be masked. The data can hold anything at those."""
    return prior.mask is not None and (prior.mask.per_set or not model.host.fold(prior.mask).all())


def _broken(walk: Walk, mask: Node) -> Walk:
    """Starts again after each masked step, as where several series are joined end to end."""
    if mask.shape != walk.scales.shape:
        first, mask = walk.parts(mask)
        walk = replace(
            walk,
            first_location=first.where(walk.first_location, 0.0),
            first_scale=first.where(walk.first_scale, 1.0),
        )
    coefficients, shifts = (mask.where(x, 0.0) for x in (walk.coefficients, walk.shifts))
    return replace(walk, coefficients=coefficients, shifts=shifts, scales=mask.where(walk.scales, 1.0))


def _walk(block: Node, steps: LocationScale, priors: list[LocationScale]) -> Walk | None:
    """`steps` is of all elements but the first, or of all, after a start that is not among them."""
    earlier, *later = dependents([steps.location], [block]) or [block]
    if earlier.op is not Op.SLICE:
        return None
    graph, axis, length = block.graph, earlier.axis, block.shape[earlier.axis]
    if earlier.attributes != (axis, 0, length - 1):
        return None
    if steps.block is block.slice(axis, 1, length):
        form, shape = affine_form(steps.location, earlier), replaced(block.shape, axis, 1)
        stated = ((x.location, x.scale) for x in priors if x.block is block.slice(axis, 0, 1))
        location, scale = next(stated, (graph.constant(0.0, shape), graph.constant(1.0, shape)))
        if form and form.factor:
            return Walk(axis, _finite(location), scale, _finite(form.factor), _finite(form.term), steps.scale)
    elif steps.block is block and later and later[0].op is Op.CONCAT and later[0].inputs[1:] == (earlier,):
        form = affine_form(steps.location, joined := later[0])
        if form and form.factor and joined.shape == block.shape:
            factor, term, scale = (x.slice(axis, 0, 1) for x in (form.factor, form.term, steps.scale))
            rest = (x.slice(axis, 1, length) for x in (_finite(form.factor), _finite(form.term), steps.scale))
            return Walk(axis, _finite(factor * joined.inputs[0] + term), scale, *rest)
    return None


def _form_of(prior: LocationScale, deviation: Node, axis: int) -> tuple[Node, Node]:
    """The prior's own deviation, from that of the whole walk."""
    length = deviation.shape[axis]
    own = deviation.slice(axis, length - prior.block.shape[axis], length) * float(prior.sign)
    own = _undefined_with(own, prior.location, prior.sign)
    if prior.mask:
        own = prior.mask.where(own, prior.deviation.reshape(*own.shape))
    return prior.deviation, own.reshape(*prior.deviation.shape)


def _observed_walk(
    block: Node, walk: Walk, steps: LocationScale, observed: LocationScale
) -> tuple[LocationScale, Walk]:
    """An observation of each element, with an unknown error, is a second funnel. Its product with the prior
    is a walk again, which has neither."""

    def shares(ratio: Node, is_observed: Node) -> tuple[Node, Node]:
        """Of the prior and of the observation, in the precision. `ratio` is of their scales."""
        odds = is_observed.where(_finite(ratio), 0.0).apply(Op.POW, 2.0)
        return (odds + 1.0).apply(Op.RECIPROCAL), odds / (odds + 1.0)

    values = _finite(observed.location)
    (first_value, later_values), (first_error, errors) = walk.parts(values), walk.parts(observed.scale)
    first_mask, mask = walk.parts(observed.mask or block.graph.constant(1.0, block.shape))
    first_kept, first_taken = shares(walk.first_scale / first_error, first_mask)
    kept, taken = shares(walk.scales / errors, mask)
    product = Walk(
        walk.axis,
        first_kept * walk.first_location + first_taken * first_value,
        first_kept.apply(Op.SQRT) * walk.first_scale,
        kept * walk.coefficients,
        kept * walk.shifts + taken * later_values,
        kept.apply(Op.SQRT) * walk.scales,
    )
    deviation, gaps = block - (location := product.locations(block)), values - walk.locations(block)
    forms = (
        _form_of(steps, deviation + walk.joined(first_taken, taken) * gaps, walk.axis),
        _form_of(observed, deviation - walk.joined(first_kept, kept) * gaps, walk.axis),
    )
    return LocationScale(block, location, product.all_scales, deviation, 1, steps.term, None, forms), product


def _finite(node: Node) -> Node:
    """One masked element must not spoil all that follow it."""
    return node if node.literal in (0, 1) else node.is_finite().where(node, 0.0)


def _undefined_with(deviation: Node, location: Node, sign: int) -> Node:
    """Undoes `_finite` in the density, where a location that is NaN or infinite must rule the point out."""
    if location.op is Op.SLICE and location.inputs[0].op is Op.PARAMETER:
        return deviation
    return location.is_finite().where(deviation, location.apply(Op.STOP_GRADIENT) * float(-sign))


def _correlation(node: Node, term: Term) -> tuple[LocationScale, Correlation] | None:
    """If the node solves a Cholesky factor for the deviations of a parameter's vectors."""
    solve = node.inputs[0].core if node.op is Op.MATMUL else node
    if solve.op is not Op.TRIANGULAR_SOLVE or solve.attributes != (1,):
        return None
    graph, factor, deviations = node.graph, solve.inputs[0], node.inputs[1]
    order, last = factor.shape[-1], len(deviations.shape) - 1
    if order > MAX_CORRELATED or factor.size != order**2 or not factor.varies:
        return None
    factor, identity = factor.reshape(order, order), graph.pattern(torch.eye(order))
    if solve is not node and solve.inputs[1].core is not identity:
        return None
    by_element, count = deviations.transpose(last - 1, *range(last - 1), last), deviations.size // order
    deviations = by_element.reshape(order, count)
    in_order = np.arange(deviations.size)
    for block, sign, places in sorted(_summed_parameters(deviations), key=lambda found: -found[1]):
        in_rows = np.array_equal(places.T.ravel(), in_order)
        reached = {block, *dependents([deviations], [block])}
        is_used_once = all(sum(x in reached for x in each.inputs) <= 1 for each in reached)
        if not is_used_once or not (in_rows or np.array_equal(places.ravel(), in_order)):
            continue
        means = substituted([deviations], {block: graph.constant(0.0, block.shape)})[0] * float(-sign)
        scales = (factor * identity).sum(1).reshape(order, 1)
        inverse = factor.apply(Op.TRIANGULAR_SOLVE, identity, attributes=[1])
        coefficients = inverse * scales * graph.pattern(-torch.ones(order, order).tril(-1))
        found = Correlation(in_rows, _finite(means), coefficients, scales)
        location = found.as_block(found.means + coefficients @ (found.vectors(block) - found.means), block)
        scale = found.as_block(scales.broadcast(order, count), block)
        deviation = block - location
        scores = _undefined_with(found.vectors(deviation) / scales * float(sign), means, sign)
        scores = scores.reshape(*by_element.shape)
        forms = ((node, scores.transpose(*range(1, last), 0, last)),)
        return LocationScale(block, location, scale, deviation, 1, term, None, forms), found
    return None


def _summed_parameters(node: Node, depth: int = 0) -> Iterator[tuple[Node, int, NDArray[np.int64]]]:
    """Those that the node adds up, each with its sign and the place in it of each of the node's elements."""
    if node.op is Op.PARAMETER:
        yield node, 1, np.arange(node.size).reshape(node.shape)
    is_negation = node.unnegated() is not None
    if depth < _MAX_DEPTH and (is_negation or node.op in (Op.ADD, Op.RESHAPE, Op.TRANSPOSE, Op.BROADCAST)):
        for source in (x for x in node.inputs if x.size == node.size):
            for block, sign, places in _summed_parameters(source, depth + 1):
                moved = places.transpose(node.attributes) if node.op is Op.TRANSPOSE else places
                yield block, -sign if is_negation else sign, moved.reshape(node.shape)
