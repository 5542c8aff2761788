"""Finds log determinants, quadratic forms and solves that a model computes from a large Cholesky factor.

Libraries spell these with different transposes, reshapes, masks and gathers. So the spelling is ignored, and
what is compared is which elements arrive where.
"""

import math

import torch

from mixwell_kernels.compiler.graph.nodes import OPERATIONS, Fold, Node, ancestors
from mixwell_kernels.compiler.graph.op import CHOICES, VIEWS, Op
from mixwell_kernels.compiler.graph.recurrence import substituted
from mixwell_kernels.compiler.ops.products import SMALL_ORDER

_ELSEWHERE = -1  # the number of an element that does not come from the source


def with_closed_forms(root: Node, fold: Fold) -> Node:
    nodes = ancestors([root])
    if not any(_is_large_factor(node) for node in nodes):
        return root
    forms = _Forms(fold)
    replacements = {node: form for node in nodes if node.varies and (form := forms.of(node))}
    return substituted([root], replacements)[0] if replacements else root


def _is_large_factor(node: Node) -> bool:
    return node.op is Op.CHOLESKY and node.varies and node.shape[-1] > SMALL_ORDER


def _moved_input(node: Node) -> Node | None:
    """The input whose elements the node only moves, or drops by a mask of data."""
    if node.op in VIEWS or node.op is Op.GATHER:
        return node.inputs[0]
    if node.op in CHOICES:
        varying = [x for x in node.inputs if x.varies]
        return varying[0] if len(varying) == 1 and not node.inputs[0].varies else None
    return None


def _source(node: Node) -> Node:
    while inner := _moved_input(node):
        node = inner
    return node


def _numbered(*shape: int) -> torch.Tensor:
    return torch.arange(math.prod(shape)).reshape(shape)


class _Forms:
    def __init__(self, fold: Fold) -> None:
        self._fold = fold

    def of(self, node: Node) -> Node | None:
        if node.op is Op.TRIANGULAR_SOLVE:
            return self._two_solves(node)
        if node.op is not Op.SUM:
            return None
        term = _source(node.inputs[0])
        if term.op is Op.LOG:
            return self._log_determinant(node, term)
        if term.op is Op.MUL and term.inputs[0] is term.inputs[1]:
            return self._quadratic_form(node, term)
        return None

    def _numbers(self, node: Node) -> torch.Tensor:
        """For each element, the row-major number of the element of `_source(node)` that it is."""
        if not (inner := _moved_input(node)):
            return _numbered(*node.shape)
        numbers = self._numbers(inner)
        if node.op in CHOICES:
            kept = (self._fold(node.inputs[0]) != 0) == (inner is node.inputs[1])
            return numbers.where(kept, _ELSEWHERE)
        others = (self._fold(x)[None] for x in node.inputs[1:])
        return OPERATIONS[node.op].torch_form(numbers[None], *others, *node.attributes)[0]

    def _sums_groups(self, total: Node, term: Node, groups: torch.Tensor) -> bool:
        """Whether its elements add up the rows of `groups`, in order and equally many each.

        `groups` has numbers of elements of the source of the term's input.
        """
        axes, places = total.attributes, self._numbers(total.inputs[0])
        if places.numel() != groups.numel() or len(groups) % total.size or (places == _ELSEWHERE).any():
            return False
        summed = self._numbers(term.inputs[0]).flatten()[places].movedim(axes, tuple(range(-len(axes), 0)))
        found, wanted = (x.reshape(total.size, -1).sort().values for x in (summed, groups))
        return torch.equal(found, wanted)

    def _log_determinant(self, total: Node, logarithm: Node) -> Node | None:
        if not _is_large_factor(factor := _source(logarithm.inputs[0])):
            return None
        n = factor.shape[-1]
        diagonals = torch.arange(0, factor.size, n * n)[:, None] + torch.arange(n) * (n + 1)
        if not self._sums_groups(total, logarithm, diagonals):
            return None
        return _summed_as(factor.inputs[0].apply(Op.CHOLESKY_LOG_DET), total)

    def _quadratic_form(self, total: Node, square: Node) -> Node | None:
        solve = _source(square.inputs[0])
        if not (matrix := self._solved_matrix(solve, lower=True)):
            return None
        columns = _numbered(*solve.shape).mT.reshape(-1, solve.shape[-2])
        if not self._sums_groups(total, square, columns):
            return None
        return _summed_as(_applied(Op.MAHALANOBIS, matrix, solve), total)

    def _two_solves(self, second: Node) -> Node | None:
        first = _source(second.inputs[1])
        matrix = self._solved_matrix(second, lower=False)
        if not matrix or matrix is not self._solved_matrix(first, lower=True):
            return None
        in_place = torch.equal(self._numbers(second.inputs[1]), _numbered(*first.shape))
        return _applied(Op.CHOLESKY_SOLVE, matrix, first).reshape(*second.shape) if in_place else None

    def _solved_matrix(self, solve: Node, lower: bool) -> Node | None:
        """The matrix with whose factor this solves, or unless `lower`, with whose factor's transpose."""
        if solve.op is not Op.TRIANGULAR_SOLVE or solve.attributes != (lower,):
            return None
        triangle = solve.inputs[0]
        if not _is_large_factor(factor := _source(triangle)) or factor.size != triangle.size:
            return None
        numbers = self._numbers(triangle) if lower else self._numbers(triangle).mT
        same = torch.equal(numbers.tril(), _numbered(*triangle.shape).tril())
        if not same or factor.shape[-1] != triangle.shape[-1]:
            return None
        return factor.inputs[0]


def _applied(op: Op, matrix: Node, solve: Node) -> Node:
    """To the matrix as it is, so that it is factored only once, and to the solve's right-hand sides."""
    return matrix.apply(op, solve.inputs[1].reshape(*matrix.shape[:-1], solve.shape[-1]))


def _summed_as(values: Node, total: Node) -> Node:
    return values.reshape(total.size, values.size // total.size).sum(1).reshape(*total.shape)
