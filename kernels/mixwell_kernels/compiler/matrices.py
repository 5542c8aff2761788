"""Factors, solves and determinants: the parts of their entries in the table of operations."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from mixwell_kernels.compiler.graph import Node

Shape = tuple[int, ...]
DETERMINANTS = ("log_abs_det", "det_sign")
MATRIX_OPERATIONS = ("cholesky", "triangular_solve", "inverse", *DETERMINANTS)


def square_shape(shapes: list[Shape], attributes: tuple[int, ...]) -> Shape:
    shape = shapes[0]
    if len(shape) < 2 or shape[-1] != shape[-2] or not shape[-1] or attributes:
        raise ValueError("it needs a shape (..., n, n) with n above 0, and no attributes")
    return shape


def determinant_shape(shapes: list[Shape], attributes: tuple[int, ...]) -> Shape:
    return square_shape(shapes, attributes)[:-2]


def solve_shape(shapes: list[Shape], attributes: tuple[int, ...]) -> Shape:
    if square_shape(shapes, ())[:-1] != shapes[1][:-1] or attributes not in ((0,), (1,)):
        raise ValueError("it needs shapes (..., n, n) and (..., n, k), and one attribute, lower, of 0 or 1")
    return shapes[1]


def torch_cholesky(a: torch.Tensor) -> torch.Tensor:
    """A failed factor is NaN."""
    factor, failed = torch.linalg.cholesky_ex(a)
    return factor.masked_fill((failed != 0)[..., None, None], math.nan)


def torch_solve(a: torch.Tensor, b: torch.Tensor, lower: int) -> torch.Tensor:
    return torch.linalg.solve_triangular(a, b, upper=not lower)


def has_factor(factor: Node) -> Node:
    """Whether each Cholesky factor exists: a failure reaches its last element."""
    axes, n = len(factor.shape), factor.shape[-1]
    return (-factor.slice(axes - 2, n - 1, n).slice(axes - 1, n - 1, n)).apply("less", 0.0)


def _unrepeated(a: Node) -> Node:
    """The matrices before a broadcast that only repeats them."""
    return a.core if a.core.shape[-2:] == a.shape[-2:] else a


def _triangle(a: Node, lower: int) -> Node:
    mask = torch.ones(a.shape[-2:], dtype=torch.bool)
    return a.graph.pattern(mask.tril() if lower else mask.triu()).apply("select", a, 0.0)


def _halved_diagonal(a: Node) -> Node:
    """The lower triangle, with half of the diagonal."""
    return _triangle(a, 1) * a.graph.pattern(1 - torch.eye(a.shape[-1]) / 2)


def once_for_each(op: str, a: Node) -> Node | None:
    if (core := _unrepeated(a)) is a:
        return None
    return core.apply(op).broadcast(*(a.shape[:-2] if op in DETERMINANTS else a.shape))


def simpler_solve(a: Node, b: Node, lower: int) -> Node | None:
    """A matrix that serves many columns is inverted once. The product then fuses with a pass over data."""
    (n, columns), core = b.shape[-2:], _unrepeated(a)
    if n == 1:
        return b / a
    if not (b.varies if not a.varies else columns > n or core.size < a.size):
        return None
    identity = a.graph.pattern(torch.eye(n)).broadcast(*core.shape)
    return core.apply("triangular_solve", identity, attributes=[lower]).broadcast(*a.shape) @ b


def cholesky_gradient(g: Node, factor: Node, a: Node) -> list[Node]:
    """Murray, "Differentiation of the Cholesky decomposition" (2016)."""
    upper = factor.transposed()
    half = upper.apply("triangular_solve", _halved_diagonal(upper @ g), attributes=[0])
    whole = upper.apply("triangular_solve", half.transposed(), attributes=[0])
    return [_halved_diagonal(whole + whole.transposed())]


def solve_gradient(g: Node, x: Node, a: Node, b: Node) -> list[Node]:
    (lower,) = x.attributes
    back = a.transposed().apply("triangular_solve", g, attributes=[1 - lower])
    return [_triangle(-(back @ x.transposed()), lower), back]


def inverse_gradient(g: Node, inverse: Node, a: Node) -> list[Node]:
    return [-(inverse.transposed() @ g @ inverse.transposed())]


def log_determinant_gradient(g: Node, out: Node, a: Node) -> list[Node]:
    return [g.reshape(*g.shape, 1, 1) * a.apply("inverse").transposed()]
