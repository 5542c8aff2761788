"""Keeps a density finite and accurate in the tails, where a library's own spelling rounds to log(0).

Six passes, each of which looks a bounded distance behind a node and remembers what it found:

    Complements   log(1 - F) and log(F(b) - F(a)), where the model starts from log F
    Logarithms    log F, log(1 - F) and log(F(b) - F(a)), where it starts from F
    Large weights c * log(1 + x), in large_weights.py
    Zero weights  0 * log(0) and 0 * log(inf), where the data make both factors so
    Gamma ratios  lgamma(x + d) - lgamma(x), in gamma_ratios.py
    Partial sums  cumsum(x)[j] - cumsum(x)[i], in partial_sums.py
"""

import math
from collections.abc import Callable
from dataclasses import replace

from mixwell_kernels.compiler.graph.deadline import with_deadline
from mixwell_kernels.compiler.graph.model import Model
from mixwell_kernels.compiler.graph.nodes import Fold, Node, ancestors
from mixwell_kernels.compiler.graph.op import CHOICES, VIEWS, Op
from mixwell_kernels.compiler.graph.recurrence import substituted
from mixwell_kernels.compiler.rewrites.cdfs import (
    LOG_HALF,
    MAX_DEPTH,
    CdfFinder,
    CdfSum,
    log_interval,
    log_of_sum,
    moved_as,
)
from mixwell_kernels.compiler.rewrites.gamma_ratios import gamma_ratios
from mixwell_kernels.compiler.rewrites.large_weights import large_weights
from mixwell_kernels.compiler.rewrites.partial_sums import partial_sums

_MOVES = VIEWS | {Op.GATHER}


@with_deadline
def with_stable_tails(model: Model) -> Model:
    """The terms themselves are rewritten, so that log-likelihoods and messages agree with the density.

    So is all that goes with a sum over discrete latents.
    """
    drawn = [node for name, node in model.variables.items() if name in model.drawn]
    others = [*drawn, *model.pointwise.values(), *filter(None, [model.log_conditional])]
    roots = written = [term.node for term in model.terms] + others
    for find in _complements, _logarithms, large_weights, _zero_weights, gamma_ratios, partial_sums:
        if replacements := find(ancestors(roots), model.host.fold):
            roots = substituted(roots, replacements)
    if roots == written:
        return model
    for root, original in zip(roots, written, strict=True):
        root.source = root.source or original.source
    stable = dict(zip(written, roots, strict=True))
    return replace(
        model,
        terms=[replace(term, node=stable[term.node]) for term in model.terms],
        variables={name: stable[x] if name in model.drawn else x for name, x in model.variables.items()},
        pointwise={name: stable[x] for name, x in model.pointwise.items()},
        log_conditional=model.log_conditional and stable[model.log_conditional],
        as_written=model,
    )


def _replacements(nodes: list[Node], rule: Callable[[Node], Node | None]) -> dict[Node, Node]:
    return {node: form for node in nodes if node.varies and (form := rule(node))}


def _complements(nodes: list[Node], fold: Fold) -> dict[Node, Node]:
    return _replacements(nodes, _Complements(CdfFinder(nodes, fold), fold).rewrite)


def _logarithms(nodes: list[Node], fold: Fold) -> dict[Node, Node]:
    logarithms = _Logarithms(nodes, CdfFinder(nodes, fold))
    found = _replacements(nodes, logarithms.rewrite)
    return found | _replacements(nodes, logarithms.rewrite_guard) if found else {}


def _zero_weights(nodes: list[Node], fold: Fold) -> dict[Node, Node]:
    return _replacements(nodes, _ZeroWeights(fold).rewrite)


def _log1mexp_argument(node: Node) -> Node | None:
    """x, if the node is log(1 - exp(x)): as log1p(-exp(x)), as log(-expm1(x)), or as a choice of the two."""
    if node.op is Op.WHERE:
        first, second = (None if x.op is Op.WHERE else _log1mexp_argument(x) for x in node.inputs[1:])
        return first if first is second else None
    if node.op not in (Op.LOG, Op.LOG1P) or not (inner := node.inputs[0].unnegated()):
        return None
    return inner.inputs[0] if inner.op is (Op.EXP if node.op is Op.LOG1P else Op.EXPM1) else None


def _log1mexp(x: Node) -> Node:
    small = (-x.apply(Op.EXP)).apply(Op.LOG1P)
    return x.apply(Op.LESS, LOG_HALF).where(small, (-x.apply(Op.EXPM1)).apply(Op.LOG))


def _log_of_scaled_tail(node: Node) -> Node | None:
    """log(-node), if it is a multiple of exp(a) * erfcx(b), as in PyMC's normal distribution function."""
    for product, factor in (node.inputs, node.inputs[::-1]) if node.op is Op.MUL else ():
        parts = {x.op: x for x in product.inputs}
        if product.op is Op.MUL and set(parts) == {Op.EXP, Op.ERFCX} and not factor.varies:
            return parts[Op.EXP].inputs[0] + (parts[Op.ERFCX] * -factor).apply(Op.LOG)
    return None


class _Complements:
    def __init__(self, finder: CdfFinder, fold: Fold) -> None:
        self._finder, self._fold = finder, fold
        self._found: dict[Node, Node | None] = {}

    def rewrite(self, node: Node) -> Node | None:
        if x := _log1mexp_argument(node):
            return self._complement(x) or self._log_ratio(x)
        return self._signed_sum(node.inputs[0]) if node.op is Op.LOG else None

    def _complement(self, node: Node, depth: int = MAX_DEPTH) -> Node | None:
        """log(1 - p), if the node is a known form of log(p)."""
        if not node.varies:
            return _log1mexp(node)
        if depth and node not in self._found:
            self._found[node] = self._recognised(node, depth - 1)
        return self._found.get(node)

    def _recognised(self, node: Node, depth: int) -> Node | None:
        if x := _log1mexp_argument(node):
            # Where x is positive, the model's form is NaN, which keeps chains away.
            return x.apply(Op.LESS_EQUAL, 0.0).where(x, math.nan)
        if node.op in _MOVES:
            inner = self._complement(node.inputs[0], depth)
            return inner and moved_as(node, inner)
        if node.op is Op.WHERE and any(x.varies for x in node.inputs[1:]):
            known = {x: self._complement(x, depth) for x in node.inputs[1:] if x.varies}
            if not any(known.values()):
                return None
            return node.inputs[0].where(*(known.get(x) or _log1mexp(x) for x in node.inputs[1:]))
        if node.op is Op.LOG_NDTR:
            return (-node.inputs[0]).apply(Op.LOG_NDTR)
        if (softplus := node.unnegated()) and softplus.op is Op.SOFTPLUS:
            return -(-softplus.inputs[0]).apply(Op.SOFTPLUS)
        if node.op is Op.LOG and (found := self._finder.find(node.inputs[0])):
            single = found.single()
            return (-node.inputs[0]).apply(Op.LOG1P) if single and single[0] == 1 else None
        if node.op is Op.LOG1P and (found := self._finder.find(node.inputs[0])):
            single = found.scaled(-1).single()
            return (-node.inputs[0]).apply(Op.LOG) if single and single[0] == 1 else None
        return _log_of_scaled_tail(node.inputs[0]) if node.op is Op.LOG1P else None

    def _log_interval(self, high: Node, low: Node) -> Node | None:
        above_high, above_low = self._complement(high), self._complement(low)
        return above_high and above_low and log_interval(high, low, above_high, above_low)

    def _log_ratio(self, gap: Node) -> Node | None:
        """log(1 - exp(low - high)), which is how PyMC takes the difference of two log CDFs."""
        if gap.op is Op.WHERE and gap.inputs[1].op is Op.ADD and not gap.inputs[2].varies:
            condition, valid, otherwise = gap.inputs  # PyTensor has merged the checks of both ends
            ratio = self._log_ratio(valid)
            return ratio and condition.where(ratio, _log1mexp(otherwise))
        if gap.op is not Op.ADD:
            return None
        for low, negated in gap.inputs, gap.inputs[::-1]:
            core = negated.core
            high = -core if core.op is Op.SOFTPLUS else core.unnegated()
            if high and high.varies and (interval := self._log_interval(high, low)):
                return high.apply(Op.EQUAL, -math.inf).where(math.nan, interval - high)
        return None

    def _signed_sum(self, size: Node) -> Node | None:
        """The logarithm of |sum(exp([a, b] - shift) * [1, -1])|, from JAX's weighted logsumexp."""
        if size.op is not Op.ABS or (total := size.inputs[0]).op is not Op.SUM:
            return None
        if len(total.attributes) != 1 or total.inputs[0].op is not Op.MUL:
            return None
        axis, (powers, weights) = total.axis, total.inputs[0].inputs
        if powers.op is not Op.EXP or weights.varies or weights.per_set or powers.inputs[0].op is not Op.ADD:
            return None
        pair, shift = powers.inputs[0].inputs
        if pair.op is not Op.CONCAT or pair.axis != axis or (len(pair.inputs), pair.shape[axis]) != (2, 2):
            return None
        shared = ((1,) * len(pair.shape) + shift.core.shape)[axis - len(pair.shape)] == 1
        signs = self._fold(weights)
        if not shared or (signs.abs() != 1).any() or signs.sum(axis).any():
            return None
        a, b = pair.inputs
        if not (above_a := self._complement(a)) or not (above_b := self._complement(b)):
            return None
        swap = a.apply(Op.LESS, b).apply(Op.LOGICAL_OR, above_b.apply(Op.LESS, above_a))
        ends = (swap.where(x, y) for x, y in [(b, a), (a, b), (above_b, above_a), (above_a, above_b)])
        return (log_interval(*ends) + shift.slice(axis, 0, 1)).reshape(*total.shape)


class _Logarithms:
    def __init__(self, nodes: list[Node], finder: CdfFinder) -> None:
        self._finder = finder
        self._logs: dict[Node, Node | None] = {}
        self._logs_of_sums: dict[CdfSum, Node | None] = {}  # log1p has no node for its 1 + x
        self._in_log_space: set[Node] = set()  # these depend on a function that is meant for the tails
        for node in nodes:
            if node.op in (Op.ERFCX, Op.LOG_NDTR) or not self._in_log_space.isdisjoint(node.inputs):
                self._in_log_space.add(node)

    def rewrite(self, node: Node) -> Node | None:
        if node.op is Op.LOG:
            return self._log(node.inputs[0])
        if node.op is Op.LOG1P and (found := self._finder.find(node.inputs[0])):
            total = CdfSum(found.constant + 1, found.terms)
            self._logs_of_sums[total] = log_of_sum(total, node)
            return self._logs_of_sums[total]
        return None

    def rewrite_guard(self, node: Node) -> Node | None:
        """Libraries test for p = 0 or 0 < p before they take log(p). The test must not underflow either."""
        if node.op not in (Op.EQUAL, Op.LESS):
            return None
        p, zero = node.inputs if node.op is Op.EQUAL else node.inputs[::-1]
        if self._finder.number(zero) != 0:
            return None
        found = self._finder.find(p)
        log = self._logs.get(p) or self._logs.get(p.core) or (found and self._logs_of_sums.get(found))
        return node.graph.apply(node.op, [-math.inf, log]).broadcast(*node.shape) if log else None

    def _log(self, node: Node, depth: int = MAX_DEPTH) -> Node | None:
        if node not in self._finder.reached and node not in self._in_log_space:
            return None
        if depth and node not in self._logs:
            self._logs[node] = self._recognised(node, depth - 1)
        return self._logs.get(node)

    def _recognised(self, node: Node, depth: int) -> Node | None:
        if node.op is Op.BROADCAST:
            inner = self._log(node.core, depth)
            return inner and inner.broadcast(*node.shape)
        if node.op is Op.EXP:
            return node.inputs[0] if node in self._in_log_space else None
        if (found := self._finder.find(node)) and (log := log_of_sum(found, node.apply(Op.LOG))):
            return log
        if node.op in _MOVES:
            inner = self._log(node.inputs[0], depth)
            return inner and moved_as(node, inner)
        if node.op in CHOICES:
            logs = [self._log(x, depth) for x in node.inputs[1:]]
            if any(logs):
                condition = self.rewrite_guard(node.inputs[0]) or node.inputs[0]
                pairs = zip(logs, node.inputs[1:], strict=True)
                return condition.where(*(log or x.apply(Op.LOG) for log, x in pairs))
        return None


class _ZeroWeights:
    """A row with no exposure and no count has the term 0 * log(0), whose limit is 0."""

    def __init__(self, fold: Fold) -> None:
        self._fold = fold
        self._masks: dict[tuple[Node, bool], Node | None] = {}

    def rewrite(self, node: Node) -> Node | None:
        if node.op is not Op.MUL:
            return None
        weight, log = sorted(node.inputs, key=lambda x: x.varies)
        if weight.varies or log.op not in (Op.LOG, Op.LOG1P) or not self._may_equal(weight, 0):
            return None
        singular = self._mask(log.inputs[0], infinite=True)
        if log.op is Op.LOG:
            singular = _either(singular, self._mask(log.inputs[0], infinite=False))
        if not singular:
            return None
        empty = singular.apply(Op.LOGICAL_AND, weight.apply(Op.EQUAL, 0.0))
        return empty.where(0.0, node) if self._may_equal(empty, 1) else None

    def _may_equal(self, data: Node, value: float) -> bool:
        return data.per_set or bool((self._fold(data.core) == value).any())

    def _mask(self, node: Node, infinite: bool, depth: int = MAX_DEPTH) -> Node | None:
        """The elements that the data make infinite, or else zero. None if there are none."""
        if depth and (node, infinite) not in self._masks:
            self._masks[node, infinite] = self._recognised(node, infinite, depth - 1)
        return self._masks.get((node, infinite))

    def _recognised(self, node: Node, infinite: bool, depth: int) -> Node | None:
        if not node.varies:
            value = math.inf if infinite else 0.0
            return node.apply(Op.EQUAL, value) if self._may_equal(node, value) else None
        if node.op in _MOVES:
            inner = self._mask(node.inputs[0], infinite, depth)
            return inner and moved_as(node, inner)
        if node.op is Op.RECIPROCAL:
            return self._mask(node.inputs[0], not infinite, depth)
        if node.op is Op.MUL or (node.op is Op.ADD and infinite):
            return _either(*(self._mask(x, infinite, depth) for x in node.inputs))
        if node.op in CHOICES and infinite and node.inputs[2].literal is not None:
            return self._mask(node.inputs[1], infinite, depth)  # the guard of xlogy or xlog1py
        return None


def _either(x: Node | None, y: Node | None) -> Node | None:
    return x.apply(Op.LOGICAL_OR, y) if x and y else x or y
