"""Checks declarations and statements, and rewrites them into the few kinds that the interpreter runs."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.expression_checker import ExpressionChecker, Variable, integer, suggestion
from mixwell.frontends.stan.library import BUILTINS
from mixwell.frontends.stan.library.signatures import Builtin
from mixwell.frontends.stan.library.univariate import UNIVARIATES, truncated
from mixwell.frontends.stan.limits import MAX_AXES
from mixwell.frontends.stan.source import Source
from mixwell.frontends.stan.syntax import INT, REAL, VOID, Expression, Statement, Type
from mixwell.frontends.stan.usage import changes_in
from mixwell.frontends.stan.while_loops import as_for_loop

_PLAIN = {"int": (0,), "real": (0,), "vector": (1,), "row_vector": (1,), "matrix": (2,)}  # by their sizes
_CONSTRAINED = {
    **dict.fromkeys(("ordered", "positive_ordered", "simplex", "unit_vector", "sum_to_zero_vector"), (1,)),
    **dict.fromkeys(("cholesky_factor_corr", "corr_matrix", "cov_matrix"), (1,)),
    **dict.fromkeys(("sum_to_zero_matrix", "row_stochastic_matrix", "column_stochastic_matrix"), (2,)),
    "cholesky_factor_cov": (1, 2),
}
_KEYWORDS = "for in while if else break continue return void array tuple target profile print reject complex"
_RESERVED = {*_KEYWORDS.split(), *_PLAIN, *_CONSTRAINED}
_DENSITIES = ("_lpdf", "_lpmf")


def check(program: s.Program, source: Source) -> s.Program:
    return _Checker(source).program(program)


class _Checker(ExpressionChecker):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._loops: list[Statement] = []
        self._locals = 0  # how many there are so far

    def program(self, program: s.Program) -> s.Program:
        self._define_functions(program["functions"].statements)
        checked = {}
        for self.block in s.BLOCKS[1:]:
            block = program[self.block]
            if self.block in ("data", "parameters"):
                for statement in block.statements:
                    if not isinstance(statement, s.Declaration) or statement.value:
                        raise self.error(
                            statement,
                            f"the {self.block} block only declares; move this to transformed {self.block}",
                        )
            with self._scope() if self.block == "model" else contextlib.nullcontext():
                checked[self.block] = self._sequence(block)
        return checked

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        self.scopes.append({})
        yield
        self.scopes.pop()

    def _declare(self, node: s.Node, name: str, kind: Type, owner: str) -> Variable:
        if name in _RESERVED or name.endswith("__") or self.find(name):
            cause = "is already declared" if self.find(name) else "is reserved by Stan"
            raise self.error(node, f"the name {name} {cause}; choose another")
        self._locals += 1
        variable = Variable(name if len(self.scopes) == 1 else f"{name}#{self._locals}", kind, owner)
        self.scopes[-1][name] = variable
        return variable

    def _type(self, declared: s.Declared, sized: bool) -> Type:
        kind, written = declared.kind, [*declared.dims, *declared.sizes]
        if kind == "tuple" and declared.dims:
            raise self.error(declared, "arrays of tuples are not supported; use a tuple of arrays")
        if kind == "tuple":
            return Type(kind, 0, tuple(self._type(part, sized) for part in declared.parts))
        counts = (_PLAIN | _CONSTRAINED).get(kind, ()) if sized else (0,) * (kind in _PLAIN)
        if len(declared.sizes) not in counts or any(isinstance(x, s.Span) == sized for x in written):
            example = "array[] vector, with no sizes or constraints"
            if sized:
                own = kind + ("", "[N]", "[N, K]")[counts[0]] if counts else "real"
                example = f"{own} or array[J] {own}"
            raise self.error(
                declared, f"this {kind} is not a type that can stand here; write one like {example}"
            )
        is_local = not sized or len(self.scopes) > 1
        if (declared.bounds and (is_local or kind in _CONSTRAINED)) or (is_local and kind in _CONSTRAINED):
            raise self.error(declared, "this variable cannot have that constraint; remove it")
        base = kind if kind in _PLAIN else "matrix" if "matrix" in kind or "cholesky" in kind else "vector"
        if (result := Type(base, len(declared.dims))).rank > MAX_AXES:
            raise self.source.limit(
                declared.at, f"this has more than the limit of {MAX_AXES} axes; merge some"
            )
        return result

    def _define_functions(self, definitions: list[Statement]) -> None:
        self.block = "functions"
        bodies: list[tuple[s.Function, s.Function]] = []
        for node in definitions:
            if not isinstance(node, s.Function):
                raise self.error(node, "the functions block only defines functions; move this to another")
            arguments = [replace(x, type=self._type(x.declared, sized=False)) for x in node.arguments]
            result = VOID if node.returns.kind == "void" else self._type(node.returns, sized=False)
            function = replace(node, arguments=arguments, body=None, type=result)
            self._check_signature(function)
            overloads, types = self.functions.setdefault(node.name, []), [x.type for x in arguments]
            if earlier := next((x for x in overloads if [y.type for y in x.arguments] == types), None):
                if earlier.type != result or (node.body and any(x is earlier for x, _ in bodies)):
                    raise self.error(node, f"{node.name} is already defined for these types; rename it")
            else:
                overloads.append(function)
            if node.body:
                bodies.append((earlier or function, node))
        for function, node in bodies:
            self.function = function
            with self._scope():
                function.arguments = [
                    replace(x, name=self._declare(x, x.name, typed.type, "").name, type=typed.type)
                    for x, typed in zip(node.arguments, function.arguments, strict=True)
                ]
                function.body = self._statement(node.body)
            if function.type != VOID and not _always_leaves(function.body):
                raise self.error(node, f"{node.name} may end without a value; end every path with a return")
        self.function = None
        for function in (x for overloads in self.functions.values() for x in overloads if not x.body):
            raise self.error(
                function, f"{function.name} is declared and not defined; C++ functions cannot be used"
            )

    def _check_signature(self, function: s.Function) -> None:
        name = function.name
        if name in _RESERVED or name.endswith(("__", "_lupdf", "_lupmf")):
            raise self.error(function, f"the name {name} is reserved by Stan; choose another")
        if name.endswith(_DENSITIES):
            is_int = [x.type.base == "int" for x in function.arguments[:1]]
            if function.type != REAL or is_int != [name.endswith("_lpmf")]:
                raise self.error(
                    function,
                    "a density returns a real; its outcome is an integer for _lpmf and a real for _lpdf",
                )

    def _sequence(self, block: s.Block) -> s.Block:
        statements: list[Statement] = []
        for node in block.statements:
            statements += (
                self._declaration(node) if isinstance(node, s.Declaration) else [self._statement(node)]
            )
        return _block(block.at, statements)

    def _declaration(self, node: s.Declaration) -> list[Statement]:
        kind = self._type(node.declared, sized=True)
        declared = self._declared(node.declared, kind)
        value = node.value and self.expect(node.value, kind, f"the value of {node.name}")
        if self.block == "generated quantities" and len(self.scopes) == 1:
            self._require_fixed_sizes(declared)
        variable = self._declare(node, node.name, kind, self.block)
        statements: list[Statement] = list(self._declarations(node.at, variable, declared))
        return [*statements, s.Assignment(node.at, variable.read(node.at), value)] if value else statements

    def _require_fixed_sizes(self, declared: s.Declared) -> None:
        for part in declared.parts:
            self._require_fixed_sizes(part)
        for node in (x for size in (*declared.dims, *declared.sizes) for x in s.descendants(size)):
            variable = self.find(node.name.partition(".")[0]) if isinstance(node, s.Name) else None
            if s.is_random(node) or (variable and not variable.owner.endswith("data")):
                raise self.error(node, "this size must be the same in every draw; compute it from data")

    def _declarations(self, at: int, variable: Variable, declared: s.Declared) -> Iterator[s.Declaration]:
        """One for each part of a tuple."""
        for part, own in zip(variable.parts, declared.parts, strict=True):
            yield from self._declarations(at, part, own)
        if variable.type.base == "int" and "parameters" in self.block and len(self.scopes) == 1:
            remedy = (
                "sum over its values with log_sum_exp"
                if self.block == "parameters"
                else "declare it in transformed data, or inside braces"
            )
            raise self.source.error(at, f"a {self.block[:-1]} cannot be an integer; {remedy}")
        if not declared.parts:
            yield s.Declaration(at, variable.name, declared, type=variable.type)

    def _declared(self, declared: s.Declared, kind: Type) -> s.Declared:
        def sizes(nodes: list[Expression | s.Span]) -> list[Expression | s.Span]:
            return [self.expect(x, INT, "a size") for x in nodes if isinstance(x, Expression)]

        bounds = {name: self.check(x) for name, x in declared.bounds.items()}
        for name, bound in bounds.items():
            fits = (
                bound.type.promotions(x) is not None
                for x in (Type("int" if kind.base == "int" else "real"), Type(kind.base), kind)
            )
            if not any(fits) or (kind.base == "int" and name in ("offset", "multiplier")):
                raise self.error(bound, f"{name} has the type {bound.type}, which does not fit {kind}")
        parts = [self._declared(*pair) for pair in zip(declared.parts, kind.parts, strict=True)]
        return s.Declared(
            declared.at, declared.kind, sizes(declared.sizes), bounds, sizes(declared.dims), parts
        )

    def _statement(self, node: Statement | None) -> Statement:
        match node:
            case s.Block():
                with self._scope():
                    return self._sequence(node)
            case s.Assignment():
                return self._assignment(node)
            case s.Distribution():
                return self._distribution(node)
            case s.Evaluation():
                return self._evaluation(node)
            case s.Jump():
                return self._jump(node)
            case s.Branch():
                condition = self.expect(node.condition, REAL, "the condition")
                chosen, otherwise = (
                    self._statement(node.chosen),
                    node.otherwise and self._statement(node.otherwise),
                )
                exits = chosen.exits | (otherwise.exits if otherwise else frozenset())
                return s.Branch(node.at, condition, chosen, otherwise, exits=exits)
            case s.While():
                condition, body = (
                    self.expect(node.condition, REAL, "the condition"),
                    self._body(node, node.body),
                )
                loop = s.While(node.at, condition, body, exits=body.exits & {s.RETURNED})
                return as_for_loop(loop) or loop
            case s.For():
                return self._range_loop(node, node.last) if node.last else self._element_loop(node)
        assert node
        raise self.error(node, "a function can be defined only in the functions block; move it there")

    def _body(self, loop: Statement, body: Statement) -> Statement:
        self._loops.append(loop)
        checked = self._statement(body)
        self._loops.pop()
        return checked

    def _range_loop(self, node: s.For, end: Expression) -> Statement:
        first, last = (self.expect(x, INT, "this end of the loop") for x in (node.first, end))
        with self._scope():
            name, body = self._declare(node, node.name, INT, "").name, self._body(node, node.body)
        if changes_in(body, last):
            raise self.error(
                last, "the loop's end changes while it runs; keep it in a variable, or use while"
            )
        return s.For(node.at, name, first, last, body, exits=body.exits & {s.RETURNED})

    def _element_loop(self, node: s.For) -> Statement:
        at, container, statements = node.at, self.check(node.first), []
        if not container.type.rank:
            raise self.error(container, f"a loop cannot run over a value of the type {container.type}")
        if container.type == s.MATRIX:  # Stan's compiler goes by rows, though its manual says by columns
            container = self.apply(at, "to_vector", [self.apply(at, "transpose", [container])])
        inferred = s.Declared(at, s.INFERRED, [], {})
        if not isinstance(container, s.Name):
            statements.append(s.Declaration(at, f"#container{at}", inferred, container, container.type))
            container = s.Name(at, f"#container{at}", type=container.type)
        element = self.index(container, [s.Name(at, f"#index{at}", type=INT)])
        with self._scope():
            name, body = self._declare(node, node.name, element.type, "").name, self._body(node, node.body)
        body = _block(at, [s.Declaration(at, name, inferred, element, element.type), body])
        size = self.apply(at, "size", [container])
        loop = s.For(at, f"#index{at}", integer(at, 1), size, body, exits=body.exits & {s.RETURNED})
        return _block(at, [*statements, loop])

    def _jump(self, node: s.Jump) -> Statement:
        if node.kind != "return":
            if not self._loops:
                raise self.error(node, f"{node.kind} can stand only in a loop")
            return replace(node, exits=frozenset([s.jump_flag(node.kind, self._loops[-1])]))
        if not self.function or (self.function.type == VOID) != (node.value is None):
            raise self.error(node, "return stands in a function, with a value unless the function is void")
        value = node.value and self.expect(node.value, self.function.type, "the value returned")
        return s.Jump(node.at, node.kind, value, exits=frozenset([s.RETURNED]))

    def _evaluation(self, node: s.Evaluation) -> Statement:
        call = node.call
        if isinstance(call, s.Call) and call.name in ("print", "reject", "fatal_error"):
            message = [x if isinstance(x, s.Text) else self.check(x) for x in call.arguments]
            return s.Block(node.at, []) if call.name == "print" else s.Reject(node.at, message)
        if isinstance(call, s.Call) and self.source.text.startswith("<-", call.at):
            raise self.error(call, "assignment with <- was removed from Stan; use =")
        if not isinstance(call, s.Call) or (checked := self.call(call)).type != VOID:
            raise self.error(node, "the value of this expression is not used; assign it, or add it to target")
        return s.Evaluation(node.at, checked)

    def _require_density(self, node: s.Node, what: str) -> None:
        if not self.allows("_lp", ["model"]):
            raise self.error(node, f"{what} can stand only in the model block, or in a _lp function")

    def _assignment(self, node: s.Assignment) -> Statement:
        word = node.target.name if isinstance(node.target, s.Name) and node.operator == "+=" else ""
        if node.target == s.Name(node.at, "target") and not word:
            raise self.error(node, "target can only be added to; write target +=")
        if word in ("target", "jacobian") and not self.find(word):
            if word == "target":
                self._require_density(node, "target +=")
            elif not self.allows("_jacobian", ["transformed parameters"]):
                raise self.error(
                    node, "jacobian += can stand only in transformed parameters, or in a _jacobian function"
                )
            if not (value := self.check(node.value)).type.is_numeric:
                raise self.error(value, "a tuple cannot be added to the density; add its parts")
            return s.Term(node.at, value, is_jacobian=word == "jacobian")
        target, value = self.check(node.target), self.check(node.value)
        self._require_assignable(target)
        if node.operator != "=":
            value = self.apply(node.at, node.operator[:-1], [target, value])
        if value.type.promotions(target.type) is None:
            raise self.error(node, f"a value of the type {value.type} cannot be assigned to {target.type}")
        if amount := self._increment(target, value):
            return s.Assignment(node.at, target, amount, "+=")
        return s.Assignment(node.at, target, value)

    def _increment(self, target: Expression, value: Expression) -> Expression | None:
        """What `value` adds to `target`, if it is a sum with `target` among its terms."""
        if isinstance(target, s.Index) and any(
            isinstance(x, Expression) and x.type.dims for x in target.subscripts
        ):
            return None  # of two updates at one place, Stan keeps the last
        terms: list[tuple[str, Expression]] = []
        while isinstance(value, s.Call) and value.name in ("+", "-") and len(value.arguments) == 2:
            terms.insert(0, (value.name, value.arguments[1]))
            value = value.arguments[0]
        if not terms or ("+", target) not in (terms := [("+", value), *terms]):
            return None
        terms.remove(("+", target))
        first = terms[0][1] if terms[0][0] == "+" else self.apply(target.at, "-", [terms[0][1]])
        return functools.reduce(
            lambda x, term: self.apply(term[1].at, term[0], [x, term[1]]), terms[1:], first
        )

    def _require_assignable(self, target: Expression) -> None:
        if isinstance(target, s.TupleOf):
            for part in target.parts:
                self._require_assignable(part)
            return
        base = target.base if isinstance(target, s.Index) else target
        if not isinstance(base, s.Name):
            raise self.error(target, "this cannot be assigned to; name a variable, with one list of indices")
        variable = self.find(name := s.shown(base.name).partition(".")[0])
        if not variable or variable.owner != self.block:
            owner = (
                f"belongs to the {variable.owner} block"
                if variable and variable.owner
                else "is an argument or a loop's variable"
            )
            raise self.error(target, f"{name} {owner}, and cannot be assigned here; assign to a copy")

    def _distribution(self, node: s.Distribution) -> Statement:
        self._require_density(node, "~")
        at, law, arguments = node.at, node.call.name, [self.check(x) for x in node.call.arguments]
        suffixes = reversed(_DENSITIES) if arguments[0].type.base == "int" else _DENSITIES
        names = [law + suffix for suffix in suffixes if self.is_defined(law + suffix)]
        if not names:
            laws = [x[: -len("_lpdf")] for x in (*BUILTINS, *self.functions) if x.endswith(_DENSITIES)]
            remedy = suggestion(re.sub("_lu?p[dm]f$", "", law), laws, f"define {law}_lpdf")
            raise self.error(
                node, f"the distribution {law} is neither defined nor among those that Mixwell has; {remedy}"
            )
        density = self.apply(at, names[0], arguments)
        if not node.lower and not node.upper:
            return s.Term(at, density)
        is_discrete = names[0].endswith("mf")
        lower, upper = (
            x and self.expect(x, INT if is_discrete else REAL, "a bound") for x in (node.lower, node.upper)
        )
        assert isinstance(density, s.Call)
        if isinstance(density.function, Builtin) and law in UNIVARIATES and f"{law}_lcdf" in BUILTINS:
            builtin = truncated(UNIVARIATES[law], bool(lower), bool(upper))
            return s.Term(at, self.builtin_call(at, builtin, [*arguments, *filter(None, (lower, upper))]))
        return s.Term(at, self._truncated(law, density, lower, upper))

    def _truncated(
        self, law: str, density: s.Call, lower: Expression | None, upper: Expression | None
    ) -> Expression:
        """Of a distribution whose CDFs the program defines."""
        at, (outcome, *parameters) = density.at, density.arguments

        def tail(suffix: str, bound: Expression) -> Expression:
            if not self.is_defined(law + suffix):
                raise self.error(
                    density, f"this truncation needs {law}{suffix}; define it in the functions block"
                )
            if not outcome.type.is_scalar:
                raise self.error(density, f"a truncated {law} takes a single outcome; use a loop")
            return self.apply(at, law + suffix, [bound, *parameters])

        below = (
            self.apply(at, "-", [lower, integer(at, 1)]) if lower and density.name.endswith("mf") else lower
        )
        if below and upper:
            mass = self.apply(at, "log_diff_exp", [tail("_lcdf", upper), tail("_lcdf", below)])
        else:
            mass = tail("_lccdf", below) if below else tail("_lcdf", upper or outcome)
        value = self.apply(at, "-", [density, mass])
        for operator, bound in ("<", lower), (">", upper):
            if bound:
                outside = self.apply(at, operator, [outcome, bound])
                value = self.conditional(outside, s.Literal(at, -math.inf, type=REAL), value)
        return value


def _block(at: int, statements: list[Statement]) -> s.Block:
    return s.Block(at, statements, exits=frozenset().union(*(x.exits for x in statements)))


def _always_leaves(node: Statement | None) -> bool:
    match node:
        case s.Block():
            return any(map(_always_leaves, node.statements))
        case s.Branch():
            return _always_leaves(node.chosen) and _always_leaves(node.otherwise)
        case s.While(condition=s.Literal(value=value)) if value:
            return s.jump_flag("break", node) not in node.body.exits
        case s.While() | s.For():
            return _always_leaves(node.body)  # as stanc has it; the interpreter refuses a path with no value
    return isinstance(node, s.Reject) or (isinstance(node, s.Jump) and node.kind == "return")
