"""Which expressions are computed in double, whatever `real` is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering.scalars import Expr, Kind

_MAX_LAST = 500  # operations that are repeated in double
_LONG_SUM = 1024  # rows, which multiply the rounding error of a scalar that they share


@dataclass(frozen=True)
class Doubles:
    precise: frozenset[Expr]  # what leads to an Op.PRECISE; each is computed in double where it stands
    last: list[Expr]  # the last sums and products of the log density, which are repeated at the end
    totals: frozenset[Expr]  # the sums over rows in those

    @classmethod
    def of(cls, value: Expr) -> "Doubles":
        everything = _behind([value], lambda _: True)
        rows = [x for x in everything if x.op is Kind.TOTAL and x.loop and x.loop.extent >= _LONG_SUM]
        # A scalar that rows read in `real` keeps that value everywhere, so that its error cancels.
        rounded = _behind((x.args[0] for x in rows if x.args[0].op is not Op.PRECISE), lambda _: True)
        marked = (x for x in everything if x.op is Op.PRECISE)

        def widens(expr: Expr) -> bool:
            return isinstance(expr.op, Op) and expr not in rounded

        precise = frozenset(filter(widens, _behind(marked, widens)))
        for ops in (Op.ADD, Op.MUL), (Op.ADD,):
            found = _behind([value], lambda x: x.op in ops and x not in precise)  # noqa: B023
            if len(last := sorted(x for x in found if x.op in ops and x not in precise)) <= _MAX_LAST:
                break
        return cls(precise, last, frozenset(x for x in found if (x.op, x.detail) == (Kind.TOTAL, Op.ADD)))

    def in_place(self, expr: Expr) -> bool:
        """Whether its statement gives it a value in double too."""
        return expr in self.precise or expr in self.totals


def _behind(roots: Iterable[Expr], passes: Callable[[Expr], bool]) -> set[Expr]:
    found = set(roots)
    pending = list(found)
    while pending:
        fresh = set(expr.args) - found if passes(expr := pending.pop()) else set()
        found |= fresh
        pending += fresh
    return found
