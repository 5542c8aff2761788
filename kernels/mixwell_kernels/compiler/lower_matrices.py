"""The elements of factors and solves. Tiny matrices are unrolled; the team works on others in memory."""

import itertools
import math

from mixwell_kernels.compiler import routines
from mixwell_kernels.compiler.elements import TINY, Element, Elements, Steps, in_a_row, is_fixed
from mixwell_kernels.compiler.graph import Node
from mixwell_kernels.compiler.scalars import Expr, Region


class MatrixElements(Elements):
    def _is_unrolled(self, node: Node) -> bool:
        if node.op not in ("cholesky", "triangular_solve") or not node.varies:
            return False
        return max(node.shape[-2:]) <= TINY or self._is_private(node)

    def _is_stored(self, node: Node) -> bool:
        if node.op in ("cholesky", "triangular_solve"):
            return not self._is_unrolled(node)
        return node.op in ("inverse", "log_abs_det", "det_sign") or super()._is_stored(node)

    def _iteration(self, node: Node) -> tuple[Expr | None, list[Element]]:
        """One member takes a whole tiny matrix."""
        if not self._is_unrolled(node) or self._is_private(node):
            return super()._iteration(node)
        count = math.prod(node.shape[:-2])
        variable = self._scalars.variable(count, 0) if count > 1 else None
        batch = self._scalars.unflatten(variable or 0, node.shape[:-2])
        return variable, [(*batch, *at) for at in itertools.product(*map(range, node.shape[-2:]))]

    def _place_in_tiny(self, at: Element) -> tuple[int, int] | None:
        """The row and column, if the element can be computed where it is wanted."""
        *batch, row, column = at
        here = is_fixed(tuple(batch)) or in_a_row(at)
        return (row, column) if here and isinstance(row, int) and isinstance(column, int) else None

    def _less_product(self, value: Expr, x: Expr, y: Expr) -> Expr:
        scalars = self._scalars
        return scalars.add(value, scalars.mul(scalars.literal(-1.0), scalars.mul(x, y)))

    def _cholesky(self, node: Node, at: Element) -> Steps[Expr]:
        scalars, batch = self._scalars, at[:-2]
        if not self._is_unrolled(node):
            factor = yield from self._factor(node)
            return self._load(factor, scalars.flatten((*batch, at[-1], at[-2]), node.shape))
        if not (place := self._place_in_tiny(at)):
            return (yield from self._from_memory(node, at))
        row, column = place
        if column > row:
            return scalars.zero
        rest = yield node.inputs[0], at
        for k in range(column):
            rest = self._less_product(rest, (yield node, (*batch, row, k)), (yield node, (*batch, column, k)))
        if row > column:
            return scalars.mul(rest, scalars.apply("reciprocal", (yield node, (*batch, column, column))))
        positive = scalars.apply("less", scalars.zero, rest)
        return scalars.apply("sqrt", scalars.apply("select", positive, rest, scalars.literal(math.nan)))

    def _factor(self, node: Node) -> Steps[Expr]:
        """In column-major order."""
        if node not in self._results:
            region = Region(node.size)
            filled = yield from self._filled(node.inputs[0].transposed(), region)
            self._results[node] = self._call(routines.cholesky(region, node.shape[-1]), filled)
        return self._results[node]

    def _triangular_solve(self, node: Node, at: Element) -> Steps[Expr]:
        scalars, (a, b), (lower,), batch = self._scalars, node.inputs, node.attributes, at[:-2]
        order = a.shape[-1]
        if not self._is_unrolled(node):
            if node not in self._results:
                (matrices, by_columns), region = (yield from self._matrices(a)), Region(node.size)
                solve = routines.triangular_solve(region, self._region(matrices), order, lower, by_columns)
                self._results[node] = self._call(solve, (yield from self._filled(b, region)), matrices)
            return self._load(self._results[node], scalars.flatten(at, node.shape))
        if not (place := self._place_in_tiny(at)):
            return (yield from self._from_memory(node, at))
        row, column = place
        rest = yield b, at
        for k in range(row) if lower else range(row + 1, order):
            rest = self._less_product(rest, (yield a, (*batch, row, k)), (yield node, (*batch, k, column)))
        return scalars.mul(rest, scalars.apply("reciprocal", (yield a, (*batch, row, row))))

    def _matrices(self, node: Node) -> Steps[tuple[Expr, bool]]:
        """Them in memory, and whether by columns. A factor is used where it lies."""
        flipped = node.op == "transpose" and node.inputs[0].transposed() is node
        source = node.inputs[0] if flipped else node
        if source.op == "cholesky" and source.varies and self._is_stored(source):
            return (yield from self._factor(source)), not flipped
        return (yield from self._buffer(source)), flipped

    def _elimination(self, a: Node) -> Steps[Expr]:
        """Serves the inverse and the determinant alike."""
        inverse = a.apply("inverse")
        if inverse not in self._results:
            region = Region(a.size)
            filled = yield from self._filled(a, region)
            self._results[inverse] = self._call(routines.invert(region, a.shape[-1]), filled)
        return self._results[inverse]

    def _inverse(self, node: Node, at: Element) -> Steps[Expr]:
        done = yield from self._elimination(node.inputs[0])
        return self._load(done, self._scalars.flatten(at, node.shape))

    def _log_abs_det(self, node: Node, at: Element) -> Steps[Expr]:
        scalars, (a,) = self._scalars, node.inputs
        done = yield from self._elimination(a)
        note = scalars.affine(
            [(scalars.flatten(at, node.shape), a.shape[-1] + 3)], int(node.op == "det_sign")
        )
        return scalars.addressed("load", [done], done.detail.regions[1], note)

    _det_sign = _log_abs_det
