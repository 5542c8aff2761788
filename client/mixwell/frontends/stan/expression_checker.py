"""Gives each expression its type and each call its function, and rewrites some into simpler ones."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mixwell.errors import ModelError
from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.library import BUILTINS, solvers
from mixwell.frontends.stan.library.containers import MEASURES
from mixwell.frontends.stan.library.signatures import Builtin, common_type, typing_of
from mixwell.frontends.stan.limits import MAX_AXES
from mixwell.frontends.stan.source import Source
from mixwell.frontends.stan.syntax import INT, MATRIX, REAL, ROW_VECTOR, VECTOR, Expression, Type

# The blocks in which a function with each suffix may be called. So may it in one with the same suffix.
_PLACES = {
    "_rng": ("transformed data", "generated quantities"),
    "_lp": ("transformed parameters", "model"),
    "_jacobian": ("transformed parameters",),
}
_SLICES = {
    "head tail": "array|line, int -> same",
    "segment": "array|line, int, int -> same",
    "row": "matrix, int -> row_vector",
    "col": "matrix, int -> vector",
    "sub_row": "matrix, int, int, int -> row_vector",
    "sub_col": "matrix, int, int, int -> vector",
    "block": "matrix, int, int, int, int -> matrix",
}
SLICES = {name: typing_of(signature) for names, signature in _SLICES.items() for name in names.split()}
REDUCTIONS = ("reduce_sum", "reduce_sum_static")
_MOST_FORMS_SHOWN = 3
_CONSTANTS = {"pi": "write pi()", "inf": "write positive_infinity()", "true": "write 1", "false": "write 0"}
_REMOVED = {
    "increment_log_prob": "target += ...",
    "get_lp": "target()",
    "if_else": "the operator ?:",
    "multiply_log": "lmultiply",
    "binomial_coefficient_log": "lchoose",
    "cov_exp_quad": "gp_exp_quad_cov",
}
# Functions of Stan's that are no slip of the pen, so that a similar name would be the wrong advice.
_UNSUPPORTED = re.compile(
    r"(integrate_1d|algebra_solver|solve_newton|solve_powell|dae|ode_adjoint|laplace_marginal|laplace_latent)"
    r"(_\w+)?|von_mises_(cdf|lcdf|lccdf)|wiener_lc?cdf_unnorm|hypergeometric_(1F0|3F2|pFq)|(inv_)?fft2?"
)


@dataclass(frozen=True)
class Variable:
    name: str  # that no other variable has
    type: Type
    owner: str  # the block that may assign to it; empty for an argument or a loop's variable

    def read(self, at: int) -> Expression:
        if not self.type.parts:
            return s.Name(at, self.name, type=self.type)
        return s.TupleOf(at, [part.read(at) for part in self.parts], type=self.type)

    @property
    def parts(self) -> list["Variable"]:
        name, mark, number = self.name.partition("#")
        return [
            Variable(f"{name}.{at}{mark}{number}", part, self.owner)
            for at, part in enumerate(self.type.parts, 1)
        ]


def integer(at: int, value: int) -> Expression:
    return s.Literal(at, value, type=INT)


class ExpressionChecker:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.scopes: list[dict[str, Variable]] = [{}]
        self.functions: dict[str, list[s.Function]] = {}
        self.block = ""
        self.function: s.Function | None = None  # whose body is being checked

    def error(self, node: s.Node, problem: str) -> ModelError:
        return self.source.error(node.at, problem)

    def find(self, name: str) -> Variable | None:
        return next((scope[name] for scope in self.scopes if name in scope), None)

    def allows(self, suffix: str, blocks: Sequence[str]) -> bool:
        return self.function.name.endswith(suffix) if self.function else self.block in blocks

    def expect(self, node: Expression, wanted: Type, role: str) -> Expression:
        checked = self.check(node)
        if checked.type.promotions(wanted) is None:
            raise self.error(node, f"{role} has the type {checked.type}; it must be {wanted}")
        return checked

    def check(self, node: Expression) -> Expression:
        checked = self._check(node)
        if checked.type == s.VOID:
            raise self.error(node, "this function returns nothing; call it as a statement of its own")
        if checked.type.rank > MAX_AXES:
            raise self.source.limit(node.at, f"this has more than the limit of {MAX_AXES} axes; merge some")
        return checked

    def _check(self, node: Expression) -> Expression:
        match node:
            case s.Literal():
                return replace(node, type=INT if isinstance(node.value, int) else REAL)
            case s.Name():
                if variable := self.find(node.name):
                    return variable.read(node.at)
                names = [name for scope in self.scopes for name in scope]
                remedy = suggestion(node.name, names, _CONSTANTS.get(node.name.lower(), "declare it first"))
                raise self.error(node, f"{node.name} is not declared here; {remedy}")
            case s.Call():
                return self.call(node)
            case s.Conditional():
                condition = self.expect(node.condition, INT, "the condition")
                return self.conditional(condition, self.check(node.chosen), self.check(node.otherwise))
            case s.Index():
                return self.index(self.check(node.base), [self._subscript(x) for x in node.subscripts])
            case s.TupleOf():
                parts = [self.check(part) for part in node.parts]
                return s.TupleOf(node.at, parts, type=Type("tuple", 0, tuple(x.type for x in parts)))
            case s.Projection():
                base = self.check(node.base)
                if not 0 <= node.part < len(base.type.parts):
                    raise self.error(node, f"a value of the type {base.type} has no part {node.part + 1}")
                if isinstance(base, s.TupleOf):
                    return base.parts[node.part]
                return replace(node, base=base, type=base.type.parts[node.part])
        raise self.error(node, "a string can stand only in print, reject and fatal_error")

    def conditional(self, condition: Expression, chosen: Expression, otherwise: Expression) -> Expression:
        if not (result := common_type([chosen.type, otherwise.type])):
            raise self.error(
                chosen, f"the choices have the types {chosen.type} and {otherwise.type}; give them one"
            )
        return s.Conditional(condition.at, condition, chosen, otherwise, type=result)

    def _subscript(self, node: Expression | s.Span) -> Expression | s.Span:
        if isinstance(node, s.Span):
            return s.Span(
                node.at, *(x and self.expect(x, INT, "this end of a range") for x in (node.first, node.last))
            )
        if (checked := self.check(node)).type not in (INT, INT.array()):
            raise self.error(node, f"an index has the type {checked.type}; it must be int or array[] int")
        return checked

    def index(self, base: Expression, subscripts: list[Expression | s.Span]) -> Expression:
        if len(subscripts) > base.type.rank:
            raise self.error(base, f"a value of the type {base.type} cannot take {len(subscripts)} indices")
        kept = [not _is_single(x) for x in subscripts] + [True] * (base.type.rank - len(subscripts))
        dims, own = sum(kept[: base.type.dims]), kept[base.type.dims :]
        if base.type.base == "matrix":
            element = [[REAL, ROW_VECTOR], [VECTOR, MATRIX]][own[0]][own[1]]
        else:
            element = Type(base.type.base) if all(own) else REAL
        if isinstance(base, s.Index) and all(map(_is_single, base.subscripts)):
            subscripts = [*base.subscripts, *subscripts]
            base = base.base
        return s.Index(base.at, base, subscripts, type=element.array(dims))

    def call(self, node: s.Call) -> Expression:
        name = re.sub("_lu(p[dm]f)$", r"_l\1", node.name)
        if name not in self.functions and (name in (*REDUCTIONS, "map_rect") or name in solvers.ODE_FORMS):
            return self._call_with_function(node)
        self._require_function(node, name)
        if name not in ("&&", "||"):
            return self.apply(node.at, name, [self.check(x) for x in node.arguments])
        first, second = (self.expect(x, REAL, f"this operand of {name}") for x in node.arguments)
        second = self.apply(node.at, "!=", [second, integer(node.at, 0)])
        choices = (second, integer(node.at, 0)) if name == "&&" else (integer(node.at, 1), second)
        return self.conditional(first, *choices)

    def is_defined(self, name: str) -> bool:
        return name in self.functions or name in BUILTINS or name in SLICES or name in ("&&", "||")

    def _require_function(self, node: s.Call, name: str) -> None:
        if not self.is_defined(name):
            old = re.sub("_(c?cdf)_log$", r"_l\1", name) if "cdf" in name else re.sub("_log$", "_lpdf", name)
            forms = (x for x in (old, old[:-2] + "mf") if x in BUILTINS and old != name)
            if newer := _REMOVED.get(name) or next(forms, None):
                raise self.error(node, f"{name} was removed from Stan; use {newer}")
            if _UNSUPPORTED.fullmatch(name):
                raise self.error(node, f"Mixwell does not have Stan's {name}; write the model without it")
            remedy = suggestion(name, [*BUILTINS, *self.functions], "define it in the functions block")
            raise self.error(
                node, f"{name} is neither defined nor among the Stan functions that Mixwell has; {remedy}"
            )
        if name == "target" and not self.allows("_lp", ["model"]):
            raise self.error(node, "target() can be called only in the model block, or in a _lp function")
        for suffix, blocks in _PLACES.items():
            if name.endswith(suffix) and not self.allows(suffix, blocks):
                raise self.error(
                    node, f"{name} can be called only in {' or '.join(blocks)}, or in a {suffix} function"
                )

    def apply(self, at: int, name: str, arguments: list[Expression]) -> Expression:
        """A call whose arguments are checked."""
        types = [x.type for x in arguments]
        own = self._overload(at, name, types)
        builtin = next((each for each in BUILTINS.get(name, ()) if each.typing(types)), None)
        if own and builtin and _cost(own, types):
            raise self.source.error(
                at, f"this could call Stan's {name} or the program's; rename the program's"
            )
        if own:
            return s.Call(at, name, arguments, own, type=own.type)
        if builtin:
            if name in MEASURES and isinstance(variable := arguments[0], s.Name):
                arguments = [s.Outline(variable.at, variable.name, type=variable.type)]
            return self.builtin_call(at, builtin, arguments)
        if name in SLICES and SLICES[name](types):
            return self.index(arguments[0], _slice_subscripts(at, name, *arguments[1:]))
        what = {"{}": "an array", "[]": "a row or a matrix"}.get(
            name, name if name[0].isalpha() else f"the operator {name}"
        )
        raise self.source.error(
            at, f"{what} cannot take ({', '.join(map(str, types[:12]))}); {self._type_advice(name)}"
        )

    def _type_advice(self, name: str) -> str:
        if name in ("*", "/"):
            return f"to {'multiply' if name == '*' else 'divide'} element by element, use .{name}"
        forms = [", ".join(str(x.type) for x in each.arguments) for each in self.functions.get(name, ())]
        forms += [each.arguments for each in BUILTINS.get(name, ())]
        if not all(forms) or not 0 < len(forms) <= _MOST_FORMS_SHOWN:
            return "correct the types"
        return "it takes " + " or ".join(f"({x})" for x in forms)

    def builtin_call(self, at: int, builtin: Builtin, arguments: list[Expression]) -> Expression:
        if not (result := builtin.typing(types := [x.type for x in arguments])):
            raise self.source.error(
                at, f"{builtin.name} cannot take ({', '.join(map(str, types))}); correct the types"
            )
        return s.Call(at, builtin.name, arguments, builtin, type=result)

    def _overload(self, at: int, name: str, types: Sequence[Type]) -> s.Function | None:
        """The program's function that needs the fewest promotions."""
        costs = [
            (cost, each) for each in self.functions.get(name, ()) if (cost := _cost(each, types)) is not None
        ]
        best = [each for cost, each in costs if cost == min(cost for cost, _ in costs)]
        if len(best) > 1:
            raise self.source.error(at, f"several forms of {name} fit equally well; make the integers reals")
        return best[0] if best else None

    def _given_function(self, node: s.Call, types: Sequence[Type], result: Type) -> s.Function:
        given = node.arguments[0]
        name = re.sub("_lu(p[dm]f)$", r"_l\1", given.name) if isinstance(given, s.Name) else ""
        function = None if name.endswith(tuple(_PLACES)) else self._overload(node.at, name, types)
        if not function or function.type != result:
            raise self.error(
                given,
                f"{node.name} needs the name of a function of ({', '.join(map(str, types))}) that returns "
                f"{result}; define one",
            )
        return function

    def _call_with_function(self, node: s.Call) -> Expression:
        arguments = [self.check(x) for x in node.arguments[1:]]
        at, types = node.at, [x.type for x in arguments]
        if node.name in REDUCTIONS and len(types) > 1 and types[0].dims and types[1] == INT:
            function = self._given_function(node, [types[0], INT, INT, *types[2:]], REAL)
            size = self.apply(at, "size", arguments[:1])
            whole = s.Call(
                at, function.name, [arguments[0], integer(at, 1), size, *arguments[2:]], function, type=REAL
            )
            return self.conditional(size, whole, integer(at, 0))
        if node.name == "map_rect" and arguments:
            function = self._given_function(node, solvers.MAP_RECT_ARGUMENTS, VECTOR)
            return self.builtin_call(at, solvers.map_rect(function), arguments)
        if node.name in solvers.ODE_FORMS and (form := solvers.ode_call(node.name, types)):
            flow = self._given_function(node, *form[:2])
            return self.builtin_call(at, solvers.ode_solver(node.name, flow, form[2]), arguments)
        raise self.error(
            node, f"{node.name} cannot take a function and ({', '.join(map(str, types))}); correct the types"
        )


def _is_single(subscript: Expression | s.Span) -> bool:
    return isinstance(subscript, Expression) and subscript.type == INT


def _cost(function: s.Function, types: Sequence[Type]) -> int | None:
    wanted = tuple(x.type for x in function.arguments)
    return Type("tuple", 0, tuple(types)).promotions(Type("tuple", 0, wanted))


def _slice_subscripts(at: int, name: str, *given: Expression) -> list[Expression | s.Span]:
    match name:
        case "head" | "tail":
            return [s.Span(at, integer(at, 1) if name == "head" else None, count=given[0])]
        case "segment":
            return [s.Span(at, given[0], count=given[1])]
        case "row":
            return [given[0]]
        case "col":
            return [s.Span(at), given[0]]
        case "sub_row":
            return [given[0], s.Span(at, given[1], count=given[2])]
        case "sub_col":
            return [s.Span(at, given[0], count=given[2]), given[1]]
    return [s.Span(at, given[0], count=given[2]), s.Span(at, given[1], count=given[3])]


def suggestion(name: str, names: Sequence[str], otherwise: str) -> str:
    close = difflib.get_close_matches(name[:80], names, 1, 0.8)
    return f"did you mean {close[0]}?" if close else otherwise
