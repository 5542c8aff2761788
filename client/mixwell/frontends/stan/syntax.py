"""Stan's types, and the nodes of a program. The parser makes them, and the checker makes typed ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

_OWN_AXES = {"vector": 1, "row_vector": 1, "matrix": 2}


@dataclass(frozen=True)
class Type:
    base: str  # int, real, vector, row_vector, matrix, tuple or void
    dims: int = 0  # of arrays around it
    parts: tuple["Type", ...] = ()  # of a tuple

    @property
    def rank(self) -> int:
        """How many axes a value has."""
        return self.dims + _OWN_AXES.get(self.base, 0)

    @property
    def is_scalar(self) -> bool:
        return not self.dims and self.base in ("int", "real")

    @property
    def is_numeric(self) -> bool:
        return self.base not in ("tuple", "void")

    @property
    def as_real(self) -> "Type":
        return Type("real", self.dims) if self.base == "int" else self

    def array(self, dims: int = 1) -> "Type":
        return replace(self, dims=self.dims + dims)

    def promotions(self, wanted: "Type") -> int | None:
        """How many integers must become reals for this type to be `wanted`. None if it cannot."""
        if self.base == wanted.base == "tuple" and len(self.parts) == len(wanted.parts):
            counts = [x.promotions(y) for x, y in zip(self.parts, wanted.parts, strict=True)]
            return None if None in counts else sum(filter(None, counts))
        return 0 if self == wanted else 1 if self.as_real == wanted else None

    def __str__(self) -> str:
        base = f"tuple({', '.join(map(str, self.parts))})" if self.parts else self.base
        return f"array[{',' * (self.dims - 1)}] {base}" if self.dims else base


INT, REAL, VOID = Type("int"), Type("real"), Type("void")
VECTOR, ROW_VECTOR, MATRIX = Type("vector"), Type("row_vector"), Type("matrix")


@dataclass
class Node:
    at: int = field(compare=False)  # its position in the source


@dataclass
class Expression(Node):
    type: Type = field(default=VOID, compare=False, kw_only=True)


@dataclass
class Literal(Expression):
    value: int | float


@dataclass
class Text(Expression):
    value: str


@dataclass
class Name(Expression):
    name: str  # once checked, a local variable's ends in "#" and a number, so that no two are equal


@dataclass
class Outline(Expression):
    """A variable of which only the sizes are read."""

    name: str


@dataclass
class Call(Expression):
    """Operators are calls too."""

    name: str
    arguments: list[Expression]
    function: Any = field(default=None, compare=False, repr=False)  # once checked: a Builtin or a Function


@dataclass
class Conditional(Expression):
    condition: Expression
    chosen: Expression
    otherwise: Expression


@dataclass
class Span(Node):
    """A range of indices. With `count` it has that many, from `first` on or else at the end."""

    first: Expression | None = None
    last: Expression | None = None
    count: Expression | None = None


@dataclass
class Index(Expression):
    base: Expression
    subscripts: list[Expression | Span]


@dataclass
class TupleOf(Expression):
    """Once checked, a tuple variable is one of these, of variables named "x.1", "x.2" and so on."""

    parts: list[Expression]


@dataclass
class Projection(Expression):
    base: Expression
    part: int  # from 0


@dataclass
class Declared(Node):
    """A type as it is written."""

    kind: str  # such as "real" or "simplex"
    sizes: list[Expression | Span]  # of the vector or matrix
    bounds: dict[str, Expression]  # lower, upper, offset and multiplier
    dims: list[Expression | Span] = field(default_factory=list)  # of arrays; a Span where none is written
    parts: list["Declared"] = field(default_factory=list)


@dataclass
class Statement(Node):
    exits: frozenset[str] = field(default=frozenset(), kw_only=True)  # the flags of the jumps that leave it


@dataclass
class Declaration(Statement):
    name: str
    declared: Declared
    value: Expression | None = None
    type: Type = VOID


@dataclass
class Assignment(Statement):
    target: Expression
    value: Expression
    operator: str = "="  # once checked: "=", or "+=" for a sum whose order does not matter


@dataclass
class Distribution(Statement):
    """`~`, which the checker turns into a `Term`."""

    call: Call
    lower: Expression | None = None
    upper: Expression | None = None


@dataclass
class Term(Statement):
    """Adds to the log density."""

    value: Expression
    is_jacobian: bool = False


@dataclass
class Evaluation(Statement):
    call: Expression


@dataclass
class Reject(Statement):
    message: list[Expression]


@dataclass
class Jump(Statement):
    kind: str  # break, continue or return
    value: Expression | None = None


@dataclass
class Block(Statement):
    statements: list[Statement]


@dataclass
class Branch(Statement):
    condition: Expression
    chosen: Statement
    otherwise: Statement | None = None


@dataclass
class While(Statement):
    condition: Expression
    body: Statement


@dataclass
class For(Statement):
    """Over the elements of `first` if there is no `last`, until the checker rewrites that."""

    name: str
    first: Expression
    last: Expression | None
    body: Statement
    was_while: bool = False  # and so may well end long before `last`


@dataclass
class Function(Statement):
    name: str
    returns: Declared
    arguments: list[Declaration]
    body: Statement | None  # None in a forward declaration
    type: Type = VOID


Program = dict[str, Block]  # by the names in BLOCKS
BLOCKS = (
    "functions",
    "data",
    "transformed data",
    "parameters",
    "transformed parameters",
    "model",
    "generated quantities",
)
INFERRED = "inferred"  # the kind of a variable that takes its sizes from its value
RETURNED = "#returned"  # the flag of `return`


def jump_flag(kind: str, loop: Statement) -> str:
    """The name of the variable that says which lanes have taken a loop's `break` or `continue`."""
    return f"#{kind}{loop.at}"


def shown(name: str) -> str:
    """A variable's name as the program has it."""
    return name.partition("#")[0]


def children(node: Node) -> Iterator[Node]:
    for key, value in vars(node).items():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        yield from (item for item in items if isinstance(item, Node) and key != "function")


def descendants(node: Node) -> Iterator[Node]:
    """With the node itself."""
    pending = [node]
    while pending:
        yield (latest := pending.pop())
        pending += children(latest)


def assigned_names(target: Expression) -> list[str]:
    if isinstance(target, TupleOf):
        return [name for part in target.parts for name in assigned_names(part)]
    if isinstance(target, Index):
        return assigned_names(target.base)
    return [target.name] if isinstance(target, Name) else []


def is_random(node: Node) -> bool:
    return isinstance(node, Call) and node.name.endswith("_rng")
