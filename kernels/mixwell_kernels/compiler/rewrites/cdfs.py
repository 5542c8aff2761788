"""Recognises sums of distribution functions, however they are spelled, and gives their logarithms."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from mixwell_kernels.compiler.graph.nodes import Fold, Node
from mixwell_kernels.compiler.graph.op import CHOICES, VIEWS, Op

MAX_DEPTH = 24  # of the operations between a logarithm and a distribution function
LOG_HALF = -math.log(2)
_FAR = 1e15  # an argument at which a function is 0 or 1. Its square fits in float32.
_TINY = 1e-30  # an incomplete gamma function below this is computed from a continued fraction
_FRACTION_TERMS = 10


class Family(Enum):
    NORMAL = auto()
    LOGISTIC = auto()
    LOWER_GAMMA = auto()
    UPPER_GAMMA = auto()


_GAMMAS = {Op.GAMMAINC: Family.LOWER_GAMMA, Op.GAMMAINCC: Family.UPPER_GAMMA}


@dataclass(frozen=True)
class Cdf:
    family: Family
    arguments: tuple[Node, ...]  # all of one shape
    padded: bool = False  # some elements stand for a constant 0 or 1
    from_erf: bool = False  # the model's own form keeps more digits near 0

    def complement(self) -> "Cdf":
        if self.family is Family.LOWER_GAMMA:
            return replace(self, family=Family.UPPER_GAMMA)
        if self.family is Family.UPPER_GAMMA:
            return replace(self, family=Family.LOWER_GAMMA)
        return replace(self, arguments=(-self.arguments[0],))

    def log(self) -> Node:
        if self.family is Family.NORMAL:
            return self.arguments[0].apply(Op.LOG_NDTR)
        if self.family is Family.LOGISTIC:
            return -(-self.arguments[0]).apply(Op.SOFTPLUS)
        a, x = self.arguments
        return _log_upper_gamma(a, x) if self.family is Family.UPPER_GAMMA else _log_lower_gamma(a, x)


@dataclass(frozen=True)
class CdfSum:
    """A constant plus at most two weighted functions."""

    constant: float
    terms: tuple[tuple[float, Cdf], ...] = ()

    def scaled(self, factor: float) -> "CdfSum":
        return CdfSum(self.constant * factor, tuple((weight * factor, cdf) for weight, cdf in self.terms))

    def moved(self, move: Callable[[Node], Node]) -> "CdfSum":
        terms = ((w, replace(cdf, arguments=tuple(map(move, cdf.arguments)))) for w, cdf in self.terms)
        return CdfSum(self.constant, tuple(terms))

    def single(self) -> tuple[float, Cdf] | None:
        """As a multiple of one function, with no constant."""
        if len(self.terms) != 1:
            return None
        ((weight, cdf),) = self.terms
        if self.constant == -weight:
            return -weight, cdf.complement()
        return None if self.constant else (weight, cdf)

    def difference(self) -> tuple[float, Cdf, Cdf] | None:
        """As a positive multiple of one function less another of its family."""
        if len(self.terms) != 2:
            return None
        (weight, high), (other, low) = sorted(self.terms, key=lambda term: -term[0])
        if self.constant == 0 and other == -weight:
            return (weight, high, low) if high.family is low.family else None
        if self.constant != -weight or other != weight:
            return None
        high, low = (high, low.complement()) if weight > 0 else (high.complement(), low)
        return (abs(weight), high, low) if high.family is low.family else None


Assumption = tuple[Node, bool] | None  # a condition, and the truth that it is taken to have


class CdfFinder:
    def __init__(self, nodes: list[Node], fold: Fold) -> None:
        self._fold = fold
        self._found: dict[tuple[Node, Assumption], CdfSum | None] = {}
        # A model that takes erfcx of the same argument has branches of its own for the tails.
        self._handled = {node.inputs[0] for node in nodes if node.op is Op.ERFCX}
        self.reached: set[Node] = set()  # the nodes that depend on a distribution function
        for node in nodes:
            is_cdf = node.op in (Op.ERF, Op.ERFC, Op.SIGMOID, Op.LOG_NDTR, *_GAMMAS)
            if node.varies and (is_cdf or not self.reached.isdisjoint(node.inputs)):
                self.reached.add(node)

    def number(self, node: Node) -> float | None:
        """The value of a literal, or of data with a single element."""
        if node.literal is not None or node.varies or node.per_set or node.core.size != 1:
            return node.literal
        return float(self._fold(node.core).item())

    def find(self, node: Node, given: Assumption = None, depth: int = MAX_DEPTH) -> CdfSum | None:
        if not node.varies:
            values = torch.empty(0) if node.per_set else self._fold(node.core).flatten()
            uniform = len(values) and values[0].isfinite() and (values == values[0]).all()
            return CdfSum(float(values[0])) if uniform else None
        if not depth or not (given or node in self.reached):
            return None
        if (node, given) not in self._found:
            self._found[node, given] = self._recognised(node, given, depth - 1)
        return self._found[node, given]

    def _recognised(self, node: Node, given: Assumption, depth: int) -> CdfSum | None:
        op, inputs = node.op, node.inputs
        if op in VIEWS or op is Op.GATHER:
            inner = self.find(inputs[0], given, depth)
            return inner and inner.moved(lambda x: moved_as(node, x))
        if op is Op.CONCAT:
            parts = [self.find(x, given, depth) for x in inputs]
            return _merged(parts, inputs, lambda pieces: node.graph.apply(op, pieces, node.attributes))
        if op in CHOICES:
            if given and inputs[0].core is given[0]:
                return self.find(inputs[1 if given[1] else 2], given, depth)
            return _chosen(inputs[0], [self.find(x, given, depth) for x in inputs[1:]])
        if op is Op.MUL and not given and (condition := self._sign_condition(node)):
            cases = [self.find(node, (condition.core, truth), depth) for truth in (True, False)]
            return _chosen(condition.broadcast(*node.shape), cases)
        if op in (Op.ADD, Op.MUL):
            x = self.find(inputs[0], given, depth)
            y = x and self.find(inputs[1], given, depth)
            return _combined(op, x, y) if x and y else None
        return self._function(node)

    def _sign_condition(self, product: Node) -> Node | None:
        """Of a factor such as where(condition, 1, -1), by which NumPyro reflects a tail."""
        for factor in (x.core for x in product.inputs):
            if factor.op is Op.WHERE and all(self.number(x) in (1, -1) for x in factor.inputs[1:]):
                return factor.inputs[0]
        return None

    def _function(self, node: Node) -> CdfSum | None:
        if node.op is Op.SIGMOID:
            return CdfSum(0, ((1, Cdf(Family.LOGISTIC, node.inputs)),))
        if node.op in _GAMMAS:
            return CdfSum(0, ((1, Cdf(_GAMMAS[node.op], node.inputs)),))
        if node.op is Op.EXP and node.inputs[0].op is Op.LOG_NDTR:
            return CdfSum(0, ((1, Cdf(Family.NORMAL, node.inputs[0].inputs)),))
        if node.op is Op.ERFC:
            return CdfSum(0, ((2, Cdf(Family.NORMAL, (node.inputs[0] * -math.sqrt(2),))),))
        if node.op is Op.ERF and node.inputs[0] not in self._handled:
            return CdfSum(-1, ((2, Cdf(Family.NORMAL, (node.inputs[0] * math.sqrt(2),), from_erf=True)),))
        return None


def moved_as(move: Node, x: Node) -> Node:
    """`x`, through the view or the gather that made `move`."""
    return x.apply(move.op, *move.inputs[1:], attributes=move.attributes)


def _combined(op: Op, x: CdfSum, y: CdfSum) -> CdfSum | None:
    if op is Op.ADD:
        terms = x.terms + y.terms
        return CdfSum(x.constant + y.constant, terms) if len(terms) <= 2 else None
    factor, other = (y, x) if x.terms else (x, y)
    return other.scaled(factor.constant) if factor.constant and not factor.terms else None


def _chosen(condition: Node, parts: list[CdfSum | None]) -> CdfSum | None:
    if not all(part and part.terms for part in parts):
        return None
    return _merged(parts, (condition, condition), lambda pieces: condition.where(*pieces))


def _merged(
    parts: list[CdfSum | None], sources: tuple[Node, ...], join: Callable[[list[Node]], Node]
) -> CdfSum | None:
    """One function whose arguments are joined from those of the parts. `sources` give their shapes."""
    singles = [part.single() if part else None for part in parts]
    if not (first := next(filter(None, singles), None)):
        return None
    weight, model = first
    pieces, padded = [], False
    for part, single, source in zip(parts, singles, sources, strict=True):
        if single and single[0] == weight and single[1].family is model.family:
            pieces.append(single[1].arguments)
            padded |= single[1].padded
        elif part and not part.terms and part.constant in (0, weight) and len(model.arguments) == 1:
            pieces.append((source.graph.constant(_FAR if part.constant else -_FAR, source.shape),))
            padded = True
        else:
            return None
    arguments = tuple(join(list(each)) for each in zip(*pieces, strict=True))
    return CdfSum(0, ((weight, Cdf(model.family, arguments, padded)),))


def log_of_sum(found: CdfSum, plain: Node) -> Node | None:
    """`plain` is the model's own form of the logarithm."""
    if single := found.single():
        weight, cdf = single
        return cdf.log() + math.log(weight) if weight > 0 and not cdf.padded else None
    if not (difference := found.difference()):
        return None
    weight, high, low = difference
    stable = _log_interval(high, low) + math.log(weight)
    if not (high.from_erf and low.from_erf):
        return stable
    reach = high.arguments[0].apply(Op.ABS) + low.arguments[0].apply(Op.ABS)
    return reach.apply(Op.LESS, 1.0).where(plain, stable)


def _log_interval(high: Cdf, low: Cdf) -> Node:
    a, b = high.arguments[0], low.arguments[0]
    if high.family is Family.LOGISTIC:
        # sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a))
        return high.log() + low.complement().log() + _log1mexp_of_gap(a, b)
    if high.family is Family.NORMAL:
        left = b.apply(Op.LESS, 0.0)
        return _log_difference(left.where(a, -b).apply(Op.LOG_NDTR), left.where(b, -a).apply(Op.LOG_NDTR))
    return log_interval(high.log(), low.log(), high.complement().log(), low.complement().log())


def log_interval(high: Node, low: Node, above_high: Node, above_low: Node) -> Node:
    """log(F(high) - F(low)), from the logarithms of F and of 1 - F at both ends."""
    left = low.apply(Op.LESS, LOG_HALF)
    return _log_difference(left.where(high, above_low), left.where(low, above_high))


def _log_difference(larger: Node, smaller: Node) -> Node:
    return larger + _log1mexp_of_gap(larger, smaller)


def _log1mexp_of_gap(larger: Node, smaller: Node) -> Node:
    gap = smaller.apply(Op.EQUAL, -math.inf).where(-math.inf, smaller - larger)
    return (-gap.apply(Op.EXPM1)).apply(Op.LOG)


def _log_gamma_kernel(a: Node, x: Node) -> Node:
    return a * x.apply(Op.LOG) - x - a.apply(Op.LGAMMA)


def _log_upper_gamma(a: Node, x: Node) -> Node:
    """Far out, by Legendre's continued fraction."""
    value, fraction = a.apply(Op.GAMMAINCC, x), x - a + (2.0 * _FRACTION_TERMS + 1)
    for n in range(_FRACTION_TERMS, 0, -1):
        fraction = x - a + (2.0 * n - 1) + (a - float(n)) * float(n) / fraction
    far = value.apply(Op.LESS, _TINY) * (a + 20.0).apply(Op.LESS, x) * x.is_finite()
    return far.where(_log_gamma_kernel(a, x) - fraction.apply(Op.LOG), value.apply(Op.LOG))


def _log_lower_gamma(a: Node, x: Node) -> Node:
    """Far out, by the fraction a - a x / (a + 1 + x / (a + 2 - (a + 1) x / (a + 3 + 2 x / ...)))."""
    value, fraction = a.apply(Op.GAMMAINC, x), a + 2.0 * _FRACTION_TERMS
    for n in range(_FRACTION_TERMS, 0, -1):
        fraction = a + (2.0 * n - 1) + x * float(n) / fraction
        fraction = a + (2.0 * n - 2) - (a + (n - 1.0)) * x / fraction
    far = value.apply(Op.LESS, _TINY) * (-x).apply(Op.LESS, 0.0)
    return far.where(_log_gamma_kernel(a, x) - fraction.apply(Op.LOG), value.apply(Op.LOG))
