"""Symmetric eigenvalues and eigenvectors, QR, the exponential and the discrete Lyapunov equation.

Each is a routine that splits the team among the matrices of a batch; see groups.cuh.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from mixwell_kernels.compiler.graph.nodes import Attributes, Node, Parts, Shape
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering import elements
from mixwell_kernels.compiler.lowering.elements import TINY, Element, Lowering, Requests
from mixwell_kernels.compiler.lowering.scalars import Expr, Kind, Region, Routine, Spare
from mixwell_kernels.compiler.ops.matrices import Factoring, in_triangle
from mixwell_kernels.compiler.ops.positive_definite import in_lower_triangle

_TIED = 4 * 2.0**-52  # a gap between eigenvalues that rounding could make, as a share of the largest
_MANY_MATRICES = 128  # with more, each member is likely to be a group of its own
_STEP_INSTRUCTIONS = 40  # to start a step that the members share, and to sync after it
_DOUBLINGS = 40  # enough for a spectral radius up to 1 - 1e-10
_KRONECKER_ELEMENTS = 1 << 24  # in the linear systems that torch solves at once


class _MatrixFunction(Factoring):
    cubes: int  # its multiplications for one matrix, over the cube of the order

    def work(self, inputs: list[Node], out: Node, varies: bool) -> int:
        if not varies:
            return super().work(inputs, out, varies)
        return inputs[0].size * inputs[0].shape[-1] * self.cubes // elements.BLOCKED_SPEED + out.size

    def routine(
        self,
        name: str,
        header: str,
        a: Node,
        template: list[int],
        regions: list[Region],
        spare: int,
        steps: int,
    ) -> Routine:
        """`spare` is the reals that one group needs, and `steps` those that a matrix takes in turn."""
        count, updates = math.prod(a.shape[:-2]), a.size * a.shape[-1] * self.cubes
        memory = Spare(per_member=spare) if count > _MANY_MATRICES else Spare(count * spare)

        def cost(team: int) -> float:
            return -(-count // team) * steps * _STEP_INSTRUCTIONS + 3 * updates / team

        return Routine(name, (count, *template), (*regions, memory), cost, f"compiler/ops/{header}.cuh")


class _OfTwoMatrices(_MatrixFunction):
    arity = 2

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        elements.require(shapes[0] == shapes[1], "it needs two inputs of one shape")
        return super().shape(shapes, attributes)

    def simplified(self, inputs: list[Node], attributes: Attributes, shape: Shape) -> Node | None:
        return None


def _where_finite(function: Callable[[Tensor], Tensor], a: Tensor) -> Tensor:
    """NaN for a matrix that is not finite, at which torch would raise an error or never finish."""
    spoiled = ~a.isfinite().flatten(-2).all(-1)[..., None, None]
    return function(a.masked_fill(spoiled, 0)).masked_fill(spoiled, math.nan)


class _Eigen(_MatrixFunction):
    """Reads the lower triangle. One routine gives both the values and the vectors."""

    cubes = 40

    def decomposed(self, lowering: Lowering, a: Node) -> Requests[Expr]:
        """Its first region has the eigenvectors as rows, and its second the eigenvalues."""
        key, n = a.graph.node(Op.EIGENVECTORS, (a,), (), a.shape), a.shape[-1]
        if key not in lowering.results:
            whole = a.graph.pattern(torch.ones(n, n).tril()).apply(Op.SELECT, a, a.transposed())
            regions = [Region(a.size), Region(a.size // n)]
            routine = self.routine("symmetric_eigen", "eigen", a, [n], regions, n * n + 2 * n + 2, 24 * n)
            lowering.results[key] = lowering.call(routine, (yield from lowering.filled(whole, regions[0])))
        return lowering.results[key]


class Eigenvalues(_Eigen, op=Op.EIGENVALUES):
    """In increasing order."""

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        return super().shape(shapes, attributes)[:-1]

    def torch_form(self, a: Tensor) -> Tensor:
        return _where_finite(lambda x: torch.linalg.eigvalsh(x)[..., None], a.tril())[..., 0]

    def gradient(self, g: Node, values: Node, a: Node) -> Parts:
        vectors = a.apply(Op.EIGENVECTORS)
        return [in_lower_triangle(vectors * _as_row(g) @ vectors.transposed())]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        done = yield from self.decomposed(lowering, node.inputs[0])
        _, values, _ = done.detail.arguments
        return lowering.scalars.load(values, lowering.scalars.flatten(at, node.shape), done)


class Eigenvectors(_Eigen, op=Op.EIGENVECTORS):
    """As columns. Each has the sign that makes the sum of its entries v[i] / (i + pi) positive.

    The sign of the first or the largest entry would be left to rounding in matrices with a symmetry.
    """

    def torch_form(self, a: Tensor) -> Tensor:
        vectors = _where_finite(lambda x: torch.linalg.eigh(x).eigenvectors, a.tril())
        weights = 1 / (torch.arange(a.shape[-1], dtype=a.dtype, device=a.device) + math.pi)
        return torch.where((weights @ vectors)[..., None, :] < 0, -vectors, vectors)

    def gradient(self, g: Node, vectors: Node, a: Node) -> Parts:
        """The usual formula divides by the gaps between eigenvalues, many of which are rounding errors in a
        kernel matrix. A density that is well defined there does not depend on the basis within a cluster.

        So the antisymmetric part, which vanishes with the gap, is taken before dividing, and tied pairs are
        left out. They matter only where a change of the parameters would split the tie at once.
        """
        values = _as_row(a.apply(Op.EIGENVALUES))
        gaps, turns = values - values.transposed(), vectors.transposed() @ g
        largest = values.apply(Op.ABS).apply(Op.REDUCE_MAX, attributes=[len(a.shape) - 1])
        tied = gaps.apply(Op.ABS).apply(Op.WITHIN_ROUNDING, _as_row(largest) * _TIED)
        inner = tied.apply(Op.SELECT, 0.0, (turns - turns.transposed()) / (gaps * 2.0))
        return [in_lower_triangle(vectors @ inner @ vectors.transposed())]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        done = yield from self.decomposed(lowering, node.inputs[0])
        return lowering.load(done, lowering.scalars.flatten((*at[:-2], at[-1], at[-2]), node.shape))


def _as_row(vectors: Node) -> Node:
    return vectors.reshape(*vectors.shape[:-1], 1, vectors.shape[-1])


class OrthogonalFactor(_MatrixFunction, op=Op.ORTHOGONAL_FACTOR):
    """The Q of a thin QR decomposition, with LAPACK's signs. R is the upper triangle of Q' A."""

    cubes = 2

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        shape = shapes[0]
        fits = len(shape) >= 2 and shape[-2] >= shape[-1] > 0 and not attributes
        elements.require(fits, "it needs a shape (..., m, n) with m at least n, n above 0, and no attributes")
        return shape

    def torch_form(self, a: Tensor) -> Tensor:
        return _where_finite(lambda x: torch.linalg.qr(x).Q, a)

    def gradient(self, g: Node, q: Node, a: Node) -> Parts:
        """Seeger and others, "Auto-differentiating linear algebra" (2017)."""
        n, overlap = a.shape[-1], g.transposed() @ q
        mirrored = a.graph.pattern(torch.ones(n, n).tril()).apply(Op.SELECT, overlap, overlap.transposed())
        r = in_triangle(q.transposed() @ a, lower=0)
        return [r.apply(Op.TRIANGULAR_SOLVE, (g - q @ mirrored).transposed(), attributes=[0]).transposed()]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        columns, (m, n) = node.inputs[0].transposed(), node.shape[-2:]
        if node not in lowering.results:
            out, reflections = regions = [Region(node.size), Region(node.size)]
            routine = self.routine("orthogonal_factor", "orthogonal", node, [m, n], regions, 2 * n, 4 * n)
            filled = yield from lowering.filled(columns, reflections)
            lowering.refill(filled, frozenset())
            lowering.results[node] = lowering.scalars.make(Kind.ROUTINE, [filled], routine, region=out)
        address = lowering.scalars.flatten((*at[:-2], at[-1], at[-2]), columns.shape)
        return lowering.load(lowering.results[node], address)


class MatrixExp(_MatrixFunction, op=Op.MATRIX_EXP):
    cubes = 14

    def torch_form(self, a: Tensor) -> Tensor:
        return _where_finite(lambda x: torch.linalg.matrix_exp(x.contiguous()), a)

    def gradient(self, g: Node, out: Node, a: Node) -> Parts:
        return [a.apply(Op.MATRIX_EXP_SLOPE, g.transposed()).transposed()]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        if node not in lowering.results:
            matrices, out = (yield from lowering.buffer(node.inputs[0])), Region(node.size)
            routine = _exponential(self, node, [out, matrices.region], derivative=False)
            lowering.results[node] = lowering.scalars.make(Kind.ROUTINE, [matrices], routine, region=out)
        return lowering.load(lowering.results[node], lowering.scalars.flatten(at, node.shape))


class MatrixExpSlope(_OfTwoMatrices, op=Op.MATRIX_EXP_SLOPE):
    """The derivative of the first input's exponential along the second. Only gradients make it."""

    internal = True
    cubes = 3 * MatrixExp.cubes

    def torch_form(self, a: Tensor, direction: Tensor) -> Tensor:
        """A corner of the exponential of a block matrix. A long direction would add squarings."""
        (a, direction), n = torch.broadcast_tensors(a, direction), a.shape[-1]
        length = direction.abs().sum((-2, -1), keepdim=True).clamp_min(torch.finfo(a.dtype).tiny)
        rows = torch.cat([a, direction / length], -1), torch.cat([torch.zeros_like(a), a], -1)
        return _where_finite(torch.linalg.matrix_exp, torch.cat(rows, -2))[..., :n, n:] * length

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        if node not in lowering.results:
            matrices, out = (yield from lowering.buffer(node.inputs[0])), Region(node.size)
            routine = _exponential(self, node, [out, matrices.region], derivative=True)
            directions = yield from lowering.filled(node.inputs[1], out)
            lowering.results[node] = lowering.call(routine, directions, matrices)
        return lowering.load(lowering.results[node], lowering.scalars.flatten(at, node.shape))


def _exponential(function: _MatrixFunction, node: Node, regions: list[Region], derivative: bool) -> Routine:
    n = node.shape[-1]
    spare = 0 if n <= TINY else (9 if derivative else 4) * n * n
    return function.routine(
        "matrix_exponential", "exponential", node, [n, derivative], regions, spare, 2 * function.cubes
    )


class DiscreteLyapunov(_OfTwoMatrices, op=Op.DISCRETE_LYAPUNOV):
    """The X with X = A X A' + Q, from A and Q."""

    cubes = 80

    def torch_form(self, a: Tensor, q: Tensor) -> Tensor:
        """Torch has no Schur form. So this sums the series by doubling, or if it diverges, solves."""
        (a, q), n = torch.broadcast_tensors(a, q), a.shape[-1]
        power, x = a, q
        for _ in range(_DOUBLINGS):
            x, power = x + power @ x @ power.mT, power @ power
            if (converged := power.abs().amax((-2, -1)) < 1e-10).all():
                return x
        solutions, identity = [], torch.eye(n * n, dtype=a.dtype, device=a.device)
        count = max(1, _KRONECKER_ELEMENTS // n**4)
        for matrices, sides in zip(a[~converged].split(count), q[~converged].split(count), strict=True):
            system = identity - torch.einsum("bik,bjl->bijkl", matrices, matrices).reshape(-1, n * n, n * n)
            solutions.append(torch.linalg.solve_ex(system, sides.reshape(-1, n * n, 1)).result)
        x[~converged] = torch.cat(solutions).reshape(-1, n, n)
        return x

    def gradient(self, g: Node, x: Node, a: Node, q: Node) -> Parts:
        back = a.transposed().apply(Op.DISCRETE_LYAPUNOV, g)
        return [back @ a @ x.transposed() + back.transposed() @ a @ x, back]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        (a, q), n = node.inputs, node.shape[-1]
        if node not in lowering.results:
            matrices, out = (yield from lowering.buffer(a)), Region(node.size)
            regions = [out, matrices.region]
            routine = self.routine("discrete_lyapunov", "lyapunov", a, [n], regions, 8 * n * n, 6 * n * n)
            lowering.results[node] = lowering.call(routine, (yield from lowering.filled(q, out)), matrices)
        return lowering.load(lowering.results[node], lowering.scalars.flatten(at, node.shape))
