"""Finds the location-scale distributions of parameters: terms in which (x - location) / scale is squared.

That covers the normal, log-normal, Student's t, Cauchy, Laplace and zero-sum normal densities, however a
library or a user spells them.

A wrong scale only makes the sampler slower. But standardized.py replaces `deviation` and the accurate forms
in the model, so those must be exact.
"""

import functools
import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from mixwell_kernels.compiler.graph.deadline import with_deadline
from mixwell_kernels.compiler.graph.interpret import Interpreter
from mixwell_kernels.compiler.graph.model import Model, Term
from mixwell_kernels.compiler.graph.nodes import Node, ancestors
from mixwell_kernels.compiler.graph.op import VIEWS, Op

LINEAR = VIEWS | {Op.PARAMETER, Op.ADD, Op.GATHER, Op.SCATTER, Op.CONCAT, Op.SUM, Op.CUMSUM}
PRODUCTS = Op.MUL, Op.MATMUL
_MAX_DEPTH = 12  # of nested products or sums
_MAX_VISITS = 20_000

Factors = Counter[Node]  # of a product, with their powers


class Span(NamedTuple):
    """Coordinates of a position."""

    start: int
    stop: int

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.stop and other.start < self.stop


def span_of(node: Node) -> Span | None:
    """If the node is a *block*: a parameter, or a slice of one along its first axis."""
    if node.op is Op.PARAMETER:
        return Span(node.offset, node.offset + node.size)
    if node.op is Op.SLICE and node.axis == 0 and (whole := node.inputs[0]).op is Op.PARAMETER:
        start = whole.offset + node.attributes[1] * whole.size // whole.shape[0]
        return Span(start, start + node.size)
    return None


def unreshaped(node: Node) -> Node:
    while node.op in (Op.RESHAPE, Op.BROADCAST) and node.inputs[0].size == node.size:
        node = node.inputs[0]
    return node


@dataclass(frozen=True)
class LocationScale:
    block: Node  # or a parameter's slice along a later axis, which has no span
    location: Node  # like `scale`, it has the block's shape
    scale: Node
    deviation: Node  # sign * (block - location), as the term computes it
    sign: int
    term: Term
    # Written with `deviation`, so that they keep their digits in a narrow neck:
    accurate_term: Node | None = None  # the term's total
    accurate_nodes: tuple[tuple[Node, Node], ...] = ()  # nodes of the model, each with its new form
    mask: Node | None = None  # false at the elements that the data leave out of the term


_found: WeakKeyDictionary[Model, list[LocationScale]] = WeakKeyDictionary()


@with_deadline
def location_scales(model: Model) -> list[LocationScale]:
    """In the order of the terms. A block may have several."""
    if model not in _found:
        _found[model] = _search(model)
    return _found[model]


class _Part(NamedTuple):
    """Of a term, still to be searched."""

    node: Node
    outer: Factors  # by which the term multiplies it
    in_logarithm: bool
    mask: Node | None


def _search(model: Model) -> list[LocationScale]:
    found: list[LocationScale] = []
    seen: set[tuple[Node, frozenset[tuple[Node, int]]]] = set()
    for term in model.terms:
        pending = [_Part(term.node, Factors(), False, None)] if term.role in ("prior", "likelihood") else []
        while pending and len(seen) < _MAX_VISITS:
            node, outer, in_logarithm, mask = part = pending.pop()
            if not node.varies or (key := (node, frozenset(outer.items()))) in seen:
                continue
            seen.add(key)
            is_joined = node.op is Op.CONCAT and all(x.size == 1 for x in outer)
            if is_joined or node.op in (Op.ADD, Op.WHERE, Op.SUM, Op.RESHAPE):
                pending += [part._replace(node=x, mask=own) for x, own in _masked_inputs(node, mask)][::-1]
            elif node.op in (Op.LOG, Op.LOG1P):
                pending.append(_Part(node.inputs[0], Factors(), True, mask))
            elif node.op in (Op.MUL, Op.ABS):
                own = _factors(node)
                if match := _match(_joined(own, outer), term, in_logarithm):
                    if mask and mask.size == match.block.size:
                        match = replace(match, mask=_shaped(mask, match.block))
                    found.append(match)
                elif node.op is Op.MUL:
                    for weights in (x for x in own if not x.varies and x.literal is None):
                        mask = _both(mask, _shaped(weights, node).apply(Op.EQUAL, 0.0).apply(Op.LOGICAL_NOT))
                    inner = [x for x, power in own.items() if power == 1 and x.size == node.size]
                    for x in inner:
                        others = _joined(own, outer, Factors({x: -1}))
                        pending.append(_Part(x, others, in_logarithm, mask and _shaped(mask, x)))
    return _with_joint_masks(found)


def _with_joint_masks(found: list[LocationScale]) -> list[LocationScale]:
    """An element is not left out if another branch has the same deviation."""
    masks: dict[Node, Node | None] = {}
    for prior in found:
        other = masks.get(prior.deviation, prior.mask)
        masks[prior.deviation] = other and prior.mask and other.apply(Op.LOGICAL_OR, prior.mask)
    return [replace(prior, mask=masks[prior.deviation]) for prior in found]


def _masked_inputs(node: Node, mask: Node | None) -> Iterator[tuple[Node, Node | None]]:
    """The values that the node adds, joins or chooses between, each with a mask of its own shape."""
    if node.op is Op.WHERE and not (condition := node.inputs[0]).varies:
        yield node.inputs[1], _both(mask, condition)
        yield node.inputs[2], _both(mask, condition.apply(Op.LOGICAL_NOT))
        return
    start = 0
    for source in node.inputs[node.op is Op.WHERE :]:
        if mask and node.op is Op.CONCAT:
            yield source, mask.slice(node.axis, start, start + source.shape[node.axis])
            start += source.shape[node.axis]
        elif mask and node.op is Op.SUM:
            yield source, mask.spread(node.attributes, source.shape)
        else:
            yield source, mask and _shaped(mask, source)


def _both(mask: Node | None, other: Node) -> Node:
    return mask.apply(Op.LOGICAL_AND, other) if mask else other


def _joined(*products: Factors) -> Factors:
    result = Factors()
    for product in products:
        result.update(product)
    return Factors({x: power for x, power in result.items() if power})


def _factors(node: Node, depth: int = 0) -> Factors:
    """Each has the node's elements in their order, or is a scalar."""
    node = unreshaped(node.core if node.core.size == 1 else node)
    if depth < _MAX_DEPTH and node.op is Op.MUL:
        return _joined(*(_factors(x, depth + 1) for x in node.inputs))
    if depth < _MAX_DEPTH and node.op is Op.RECIPROCAL:
        return Factors({x: -power for x, power in _factors(node.inputs[0], depth + 1).items()})
    if depth < _MAX_DEPTH and node.op is Op.BROADCAST:
        parts = _factors(node.core, depth + 1).items()
        return Factors(
            {_shaped(x, node.core).broadcast(*node.shape) if x.size > 1 else x: n for x, n in parts}
        )
    return Factors({node: 1})


def _shaped(factor: Node, like: Node) -> Node:
    return factor.reshape().broadcast(*like.shape) if factor.size == 1 else factor.reshape(*like.shape)


def _match(product: Factors, term: Term, in_logarithm: bool) -> LocationScale | None:
    """A product of the form k * deviation^2, or k * |deviation|."""
    for candidate, power in product.items():
        factors, is_square = product, power == 2
        if candidate.op is Op.ABS and power == 1:  # its square has the same deviation
            halves = _joined(product, Factors({candidate: -1}), _factors(candidate.inputs[0]))
            factors = _joined(halves, halves)
        elif not is_square:
            continue
        for deviation in [candidate] if is_square else _factors(candidate.inputs[0]):
            if factors[deviation] != 2:
                continue
            others, is_normal = _joined(factors, Factors({deviation: -2})), is_square and not in_logarithm
            if parts := _difference(deviation):
                block, sign, location = parts
                if all(x.size in (1, block.size) for x in others):
                    return LocationScale(
                        block, location, _scale(others, block, is_normal), deviation, sign, term
                    )
            elif is_normal and (rotated := _rotated_parameter(deviation, others)):
                zeros = rotated.graph.constant(0.0, rotated.shape)
                return LocationScale(rotated, zeros, _scale(others, rotated, True), rotated, 1, term)
    return None


def _rotated_parameter(node: Node, precision: Factors) -> Node | None:
    """The parameter of which the node is a linear function with the same length, as a zero-sum vector is.

    Only if all elements share one unknown precision.
    """
    if any(x.size > 1 for x in precision) or not any(x.varies for x in precision) or node.per_set:
        return None
    leaves = [x for x in ancestors([node]) if x.varies and not x.inputs]
    if len(leaves) != 1 or (parameter := leaves[0]).op is not Op.PARAMETER or not is_linear(node):
        return None
    points = torch.from_numpy(np.random.default_rng(0).normal(size=(2, node.graph.dim)))
    values = Interpreter(torch.device("cpu")).evaluate([node, parameter], points)
    lengths, own_lengths = (x.reshape(2, -1).norm(dim=1) for x in values)
    return parameter if torch.allclose(lengths, own_lengths, rtol=1e-6) else None


def is_linear(root: Node) -> bool:
    return all(
        x.op in LINEAR or (x.op in PRODUCTS and not all(y.varies for y in x.inputs))
        for x in ancestors([root])
        if x.varies
    )


def _scale(precision: Factors, block: Node, is_normal: bool) -> Node:
    """In a heavy-tailed density, factors that are not squared belong to its shape."""
    one = block.graph.constant(1.0, block.shape)

    def product(powers: dict[Node, int]) -> Node:
        factors = (_shaped(x, block).apply(Op.POW, float(power)) for x, power in powers.items())
        return functools.reduce(operator.mul, factors, one)

    squared = {x: -power // 2 for x, power in precision.items() if power % 2 == 0}
    rest = product({x: -power for x, power in precision.items() if power % 2})
    if not is_normal and (not rest.varies or any(x.varies for x in squared)):
        return product(squared)
    return product(squared) * (rest.apply(Op.ABS) * (0.5 if is_normal else 1.0)).apply(Op.SQRT)


def _difference(node: Node) -> tuple[Node, int, Node] | None:
    """The block, the sign and the location, if the node is sign * (block - location)."""
    summands = list(_summands(node, 1, 0))
    blocks = [(x, sign) for x, sign in summands if x.size == node.size and _whole(x).op is Op.PARAMETER]
    # Of two overlapping slices, as in a random walk, the later depends on the earlier.
    blocks = [(x, sign) for x, sign in blocks if not any(_is_next(x, other) for other, _ in blocks)]
    if not blocks:
        return None
    block, sign = chosen = max(blocks, key=lambda pair: pair[1])
    summands.remove(chosen)
    rest = (_shaped(x, block) * float(-sign * own) for x, own in summands)
    return block, sign, sum(rest, block.graph.constant(0.0, block.shape))


def _whole(node: Node) -> Node:
    return node.inputs[0] if node.op is Op.SLICE else node


def _is_next(earlier: Node, later: Node) -> bool:
    if earlier.op is not Op.SLICE or later.op is not Op.SLICE or earlier.inputs != later.inputs:
        return False
    axis, start, stop = earlier.attributes
    return stop > start + 1 and later.attributes == (axis, start + 1, stop + 1)


def _summands(node: Node, sign: int, depth: int) -> Iterator[tuple[Node, int]]:
    node = unreshaped(node.core if node.core.size == 1 else node)
    if depth < _MAX_DEPTH // 2 and node.op is Op.ADD:
        for source in node.inputs:
            yield from _summands(source, sign, depth + 1)
    elif negated := node.unnegated():
        yield from _summands(negated, -sign, depth)
    else:
        yield node, sign
