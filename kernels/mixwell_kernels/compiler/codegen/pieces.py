"""Cuts long code, such as an unrolled Python loop, into functions.

Compilers take more than linear time over one huge function, mostly to allocate its registers.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from mixwell_kernels.compiler.codegen.schedule import LOOP_STATEMENTS, Loop, Statement
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering.scalars import EFFECTS, Expr, Kind
from mixwell_kernels.compiler.ops.elementwise import COSTS

_LONG = 4000  # statements
_PIECE = 250
_MAX_INLINED = 6000  # instructions of functions such as sin, in one run of statements
_UNDECLARED = EFFECTS | {Kind.LITERAL, Kind.CARRY, Kind.VARIABLE}


@dataclass(eq=False)
class Piece:
    statements: list[Statement] = field(default_factory=list)
    imports: list[Expr] = field(default_factory=list)  # from earlier pieces
    exports: list[Expr] = field(default_factory=list)


def _length(statements: Iterable[Statement]) -> int:
    return sum(LOOP_STATEMENTS + _length(x.body) if isinstance(x, Loop) else 1 for x in statements)


def is_long(statements: list[Statement]) -> bool:
    return _length(statements) > _LONG


def has_many_functions(statements: list[Statement]) -> bool:
    """So many that a copy of each would cost the CUDA compiler far more than all the rest."""
    costs = (COSTS.get(x.op, 0) for x in statements if isinstance(x, Expr))
    return sum(cost for cost in costs if cost > 1) > _MAX_INLINED


def function_counts(statements: Iterable[Statement]) -> Counter[Op]:
    """How often each operation that takes many instructions stands in the code."""
    counts = Counter[Op]()
    for x in statements:
        if isinstance(x, Loop):
            counts += function_counts(x.body)
        elif isinstance(x.op, Op) and COSTS[x.op] > 1:
            counts[x.op] += 1
    return counts


def is_declared(expr: Expr) -> bool:
    """Whether its own statement gives it a name. Loops declare their own counters and carries."""
    return expr.shared or expr.op not in _UNDECLARED


def _declared(statement: Statement) -> Iterator[Expr]:
    return filter(is_declared, statement.results if isinstance(statement, Loop) else [statement])


def _read(statements: Iterable[Statement]) -> Iterator[Expr]:
    for statement in statements:
        if isinstance(statement, Loop):
            yield from _read([*statement.results, *statement.body])
        else:
            yield from statement.args


def cut(statements: list[Statement], read_afterwards: Iterable[Expr]) -> tuple[list[Piece], list[Expr]]:
    """The pieces, and what the code after them must fetch."""
    pieces, room = [Piece()], _PIECE
    for statement in statements:
        if (length := _length([statement])) > room and pieces[-1].statements:
            pieces.append(Piece())
            room = _PIECE
        pieces[-1].statements.append(statement)
        room -= length
    home = {x: piece for piece in pieces for statement in piece.statements for x in _declared(statement)}
    for piece in pieces:
        piece.imports = [x for x in dict.fromkeys(_read(piece.statements)) if home.get(x, piece) is not piece]
    afterwards = [expr for expr in dict.fromkeys(read_afterwards) if expr in home]
    for expr in dict.fromkeys([*(x for piece in pieces for x in piece.imports), *afterwards]):
        home[expr].exports.append(expr)
    return pieces, afterwards
