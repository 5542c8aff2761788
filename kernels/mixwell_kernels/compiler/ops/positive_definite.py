"""Functions of a positive definite matrix, whose gradients have closed forms.

rewrites/closed_forms.py puts them in place of what a model computes from a Cholesky factor, which saves the
reverse sweep through the factorisation. Like the factor, each reads the lower triangle of its first input.
"""

import math

import torch
from torch import Tensor

from mixwell_kernels.compiler.graph.nodes import Attributes, Node, Parts, Shape, replaced
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering.elements import RULES, Element, Lowering, Requests
from mixwell_kernels.compiler.lowering.scalars import Expr, Kind, Region, Routine
from mixwell_kernels.compiler.ops import matrices
from mixwell_kernels.compiler.ops.products import tiled_cost


def _factor(a: Tensor) -> Tensor:
    return RULES[Op.CHOLESKY].torch_form(a)


def in_lower_triangle(symmetric: Node) -> Node:
    """The gradient in the entries that are read, from that in a symmetric matrix."""
    ones = torch.ones(symmetric.shape[-2:])
    return symmetric * symmetric.graph.pattern(ones.tril() + ones.tril(-1))


def _symmetrised(x: Node) -> Node:
    return (x + x.transposed()) * 0.5


def _whitened(a: Node, b: Node) -> Node:
    return matrices.plain_solve(a.apply(Op.CHOLESKY), b, lower=True)


class _PositiveDefinite(matrices.Factoring):
    """The others are spelled with the factor only when they are lowered."""

    internal = True

    def simplified(self, inputs: list[Node], attributes: Attributes, shape: Shape) -> Node | None:
        return None

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        return False


class CholeskyInverse(_PositiveDefinite, op=Op.CHOLESKY_INVERSE):
    def torch_form(self, a: Tensor) -> Tensor:
        identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
        return torch.cholesky_solve(identity.expand_as(a), _factor(a))

    def gradient(self, g: Node, inverse: Node, a: Node) -> Parts:
        return [in_lower_triangle(-(inverse @ _symmetrised(g) @ inverse))]

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        return True

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        if node not in lowering.results:
            w = yield from matrices.inverted_triangle(lowering, node.inputs[0].apply(Op.CHOLESKY))
            out, count, n = Region(node.size), math.prod(node.shape[:-2]), node.shape[-1]

            def cost(team: int) -> float:
                return tiled_cost(team, count, n / 2, n / 3, n)

            routine = Routine("square_triangles", (), (out, w.region, count, n), cost, matrices.BLOCKED)
            lowering.results[node] = lowering.scalars.make(Kind.ROUTINE, [w], routine, region=out)
        *batch, row, column = at
        if (
            isinstance(row, Expr) and row.op is Kind.REMAINDER
        ):  # it is symmetric, so neighbours read neighbours
            row, column = column, row
        address = lowering.scalars.flatten((*batch, row, column), node.shape)
        return lowering.load(lowering.results[node], address)


class CholeskyLogDet(_PositiveDefinite, op=Op.CHOLESKY_LOG_DET):
    """Of the factor, and so half that of the matrix."""

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        return shapes[0][:-2]

    def torch_form(self, a: Tensor) -> Tensor:
        return _factor(a).diagonal(0, -2, -1).log().sum(-1)

    def gradient(self, g: Node, out: Node, a: Node) -> Parts:
        return [in_lower_triangle((g * 0.5).reshape(*g.shape, 1, 1) * a.apply(Op.CHOLESKY_INVERSE))]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        factor, axis = node.inputs[0].apply(Op.CHOLESKY), len(node.shape)
        n = factor.shape[-1]
        places = node.graph.arange(n) * float(n + 1)
        diagonal = factor.transposed().reshape(*node.shape, n * n).apply(Op.GATHER, places, attributes=[axis])
        return (yield diagonal.apply(Op.LOG).sum(axis), at)


class CholeskySolve(_PositiveDefinite, op=Op.CHOLESKY_SOLVE):
    """The inverse of the first input, times the second."""

    arity = 2

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        return shapes[1]

    def torch_form(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.cholesky_solve(b, _factor(a))

    def gradient(self, g: Node, x: Node, a: Node, b: Node) -> Parts:
        back = a.apply(Op.CHOLESKY_SOLVE, g)
        return [in_lower_triangle(-_symmetrised(back @ x.transposed())), back]

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        return RULES[Op.TRIANGULAR_SOLVE].is_stored(lowering, _whitened(*node.inputs))

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        a, b = node.inputs
        return (
            yield matrices.plain_solve(a.apply(Op.CHOLESKY).transposed(), _whitened(a, b), lower=False), at
        )


class Mahalanobis(_PositiveDefinite, op=Op.MAHALANOBIS):
    """b' inverse(a) b for each column b of the second input, as one row."""

    arity = 2

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        return replaced(shapes[1], len(shapes[1]) - 2, 1)

    def torch_form(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(_factor(a), b, upper=False).square().sum(-2, keepdim=True)

    def gradient(self, g: Node, out: Node, a: Node, b: Node) -> Parts:
        x = a.apply(Op.CHOLESKY_SOLVE, b)
        return [in_lower_triangle(-(x * g @ x.transposed())), x * (g * 2.0)]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        white = _whitened(*node.inputs)
        return (yield (white * white).sum(len(node.shape) - 2).reshape(*node.shape), at)
