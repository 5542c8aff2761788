"""Runs checked statements and expressions on a `Machine`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mixwell.errors import LimitError
from mixwell.frontends.stan import subscripts
from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.builtin_calls import BuiltinCall, dense
from mixwell.frontends.stan.choices import Choice, joined
from mixwell.frontends.stan.expression_checker import Variable as Declared
from mixwell.frontends.stan.lanes import Ints, Irregular, NotVectorizable, Ragged
from mixwell.frontends.stan.library import special
from mixwell.frontends.stan.library.signatures import Builtin
from mixwell.frontends.stan.limits import MAX_CALL_DEPTH
from mixwell.frontends.stan.loops import Loop
from mixwell.frontends.stan.machine import Action, Machine
from mixwell.frontends.stan.memory import Variable
from mixwell.frontends.stan.source import ProgramLimitError
from mixwell.frontends.stan.subscripts import Multiple, Range, Single, Subscript
from mixwell.frontends.stan.usage import Usage, usage_of
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, known
from mixwell.v1 import graph_pb2

_MOST_SIZES_IN_A_SCAN = 16
_SQUARE_KINDS = ("cholesky_factor_corr", "cholesky_factor_cov", "corr_matrix", "cov_matrix")


class Interpreter:
    """A statement's method returns whether all the lanes that ran it have left by a jump."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._returns: list[list[Choice]] = []  # of each function that is running
        self._usages: dict[int, Usage] = {}  # by the loop's position
        self._serial: set[int] = set()  # loops on known values that were found to recur
        self._in_flow = False  # of a differential equation, which can hold no scan
        self._expressions: dict[type, Callable[[Any], Any]] = {
            s.Literal: lambda node: machine.frame.constant(node.value),
            s.Name: lambda node: subscripts.read(machine, machine.variables[node.name], "", ()),
            s.Outline: self._outline,
            s.Call: self._call,
            s.Conditional: self._conditional,
            s.Index: self._index,
            s.TupleOf: lambda node: tuple(dense(self.evaluate(x)) for x in node.parts),
            s.Projection: lambda node: self.evaluate(node.base)[node.part],
        }
        self._statements: dict[type, Callable[[Any], bool]] = {
            s.Block: lambda node: self._sequence(node.statements, 0),
            s.Declaration: self._declaration,
            s.Assignment: self._assignment,
            s.Term: self._term,
            s.Evaluation: lambda node: self.evaluate(node.call) is True,
            s.Reject: self._reject,
            s.Jump: self._jump,
            s.Branch: self._branch,
            s.While: self._while,
            s.For: self._for,
        }

    def evaluate(self, node: s.Expression) -> Any:
        """A tensor, a `Ragged`, or a tuple of these."""
        return self._expressions[type(node)](node)

    def known_integer(self, node: s.Node, role: str) -> Ints:
        assert isinstance(node, s.Expression)
        if not known(value := self.evaluate(node)):
            raise self.machine.source.error(
                node.at, f"{role} must not depend on a parameter; compute it from data"
            )
        return np.asarray(value)

    def _outline(self, node: s.Outline) -> Any:
        frame, variable = self.machine.frame, self.machine.variables[node.name]
        shape = variable.shape
        if variable.lengths is not None:
            lengths = subscripts.axis_size(self.machine, variable, 0)
            if (length := frame.uniform(lengths)) is None:
                inner, turns = frame.repeat(lengths)
                return Ragged(lengths, inner, turns, inner.constant(np.zeros(shape[1:])))
            shape = (length, *shape[1:])
        return np.broadcast_to(variable.dtype(0), (1,) * frame.rank + shape)

    def _subscripts(self, variable: Variable, nodes: Sequence[s.Expression | s.Span]) -> list[Subscript]:
        return [
            self._range(x, subscripts.axis_size(self.machine, variable, axis))
            if isinstance(x, s.Span)
            else (Multiple if x.type.dims else Single)(self.evaluate(x))
            for axis, x in enumerate(nodes)
        ]

    def _range(self, node: s.Span, size: Ints) -> Range:
        first, last, count = (
            self.known_integer(x, "a range") if x else None for x in (node.first, node.last, node.count)
        )
        if count is not None:
            self.machine.require(count >= 0, "the number of elements must not be negative", count)
            return Range(size - count + 1 if first is None else first, np.maximum(count, 0))
        first = self.machine.frame.constant(1) if first is None else first
        return Range(first, np.maximum((size if last is None else last) - first + 1, 0))

    def _index(self, node: s.Index) -> Any:
        machine, base = self.machine, node.base
        if isinstance(base, s.Name):
            variable, name = machine.variables[base.name], s.shown(base.name)
        else:
            variable, name = machine.store_of(self.evaluate(base), base.type.base == "int"), "this value"
        indices = self._subscripts(variable, node.subscripts)
        machine.at = node.at
        return subscripts.read(machine, variable, name, indices)

    def _conditional(self, node: s.Conditional) -> Any:
        machine, choices = self.machine, []

        def choose(choice: s.Expression) -> bool:
            choices.append(Choice(machine.frame, machine.guard, self.evaluate(choice)))
            return False

        machine.branch(
            self.evaluate(node.condition), lambda: choose(node.chosen), lambda: choose(node.otherwise)
        )
        return joined(machine, choices, node.type)

    def _call(self, node: s.Call, summed: bool = True) -> Any:
        arguments = [self.evaluate(x) for x in node.arguments]
        self.machine.at = node.at
        if isinstance(node.function, s.Function):
            return self._invoke(node.function, arguments)
        return BuiltinCall(self.machine, node, self._invoke_from_builtin).value(arguments, summed)

    def _invoke_from_builtin(self, function: s.Function, arguments: Sequence[Any]) -> Any:
        before, self._in_flow = self._in_flow, self._in_flow or function.arguments[0].type.is_scalar
        try:
            return self._invoke(function, arguments)
        finally:
            self._in_flow = before

    def _invoke(self, function: s.Function, arguments: Sequence[Any]) -> Any:
        machine, at = self.machine, self.machine.at
        if len(self._returns) >= MAX_CALL_DEPTH:
            raise machine.source.limit(
                at,
                f"calls are nested past the limit of {MAX_CALL_DEPTH}; end the recursion by a condition on "
                "data, or write it as a loop",
            )
        assert function.body
        outer, machine.variables = machine.variables, {}
        choices: list[Choice] = []
        self._returns.append(choices)
        try:
            for declaration, value in zip(function.arguments, arguments, strict=True):
                self._bind(Declared(declaration.name, declaration.type, ""), value)
            self._new_flag(s.RETURNED)
            self.execute(function.body)
        finally:
            machine.variables = outer
            self._returns.pop()
        machine.at = at
        if function.type == s.VOID:
            return None
        if not choices and function.type.is_scalar and (machine.guard or machine.failures):  # it has rejected
            return machine.frame.constant(0 if function.type == s.INT else 0.0)
        if not choices:
            raise Unsupported(f"{function.name} has ended without a value; end every path with a return")
        return joined(machine, choices, function.type)

    def _bind(self, variable: Declared, value: Any) -> None:
        for part, own in zip(variable.parts, value if variable.type.parts else (), strict=True):
            self._bind(part, own)
        if not variable.type.parts:
            self.machine.variables[variable.name] = self.machine.store_of(value, variable.type.base == "int")

    def execute(self, node: s.Statement) -> bool:
        machine, run = self.machine, self._statements[type(node)]
        self.locate(node)
        machine.count_statement()
        try:
            if not machine.frame.rank or isinstance(node, s.Block | s.Declaration):
                return run(node)
            return self._by_size(
                lambda: run(node), can_repeat=not isinstance(node, s.Branch | s.While | s.For)
            )
        except Unsupported as error:
            raise machine.error(str(error)) from None
        except LimitError as error:  # of the graph
            if isinstance(error, ProgramLimitError):
                raise
            raise machine.source.limit(node.at, str(error).partition(": ")[2].partition(";")[0]) from None

    def locate(self, node: s.Node) -> None:
        self.machine.at = node.at
        if self.machine.graph:
            self.machine.graph.source = self.machine.source.line(node.at)

    def _by_size(self, action: Action, can_repeat: bool = True) -> bool:
        """Runs it again for each group of lanes, if it needs sizes that differ between them.

        It must raise Irregular before it has changed a variable.
        """
        machine, outer = self.machine, self.machine.frame
        pending, all_left, runs = [outer], True, 0
        while pending:
            frame, mark, runs = pending.pop(), machine.mark(), runs + 1
            try:
                with machine.entering(frame):
                    all_left &= action()
            except Irregular as error:
                sizes = np.full(frame.size, -1)
                sizes[error.frame.flat(error.frame.ids(frame))] = error.frame.flat(error.sizes)
                groups = np.unique(frame.flat(sizes.reshape(frame.shape)))
                if (
                    not can_repeat
                    or len(groups) < 2
                    or (outer.scan and runs + len(groups) > _MOST_SIZES_IN_A_SCAN)
                ):
                    raise NotVectorizable("the sizes of its values change") from None
                machine.roll_back(mark)
                pending += filter(None, (frame.where(sizes.reshape(frame.shape) == x) for x in groups[::-1]))
        return all_left

    def _evaluated(self, node: s.Expression, kind: s.Type) -> Tensor:
        """A scalar, from an expression in which sizes may differ between lanes."""
        machine, choices = self.machine, []
        if not machine.frame.rank:
            return self.evaluate(node)

        def evaluate() -> bool:
            choices.append(Choice(machine.frame, machine.guard, self.evaluate(node)))
            return False

        self._by_size(evaluate)
        return joined(machine, choices, kind)

    def _sequence(self, statements: list[s.Statement], start: int) -> bool:
        for number in range(start, len(statements)):
            node = statements[number]
            if isinstance(node, s.Declaration) and self.machine.frame.rank:
                mark = self.machine.mark()
                try:
                    self.execute(node)
                except Irregular:  # the variable's whole scope runs once for each size
                    self.machine.roll_back(mark)
                    return self._by_size(functools.partial(self._from_declaration, statements, number))
            elif self.execute(node):
                return True
            elif node.exits and number + 1 < len(statements):
                staying = self._staying(node.exits)
                if not known(staying) or not staying.all():
                    rest = functools.partial(self._sequence, statements, number + 1)
                    return self.machine.branch(staying, rest, lambda: True)
        return False

    def _from_declaration(self, statements: list[s.Statement], number: int) -> bool:
        self.execute(statements[number])
        return self._sequence(statements, number + 1)

    def sizes(self, declared: s.Declared) -> list[Ints]:
        sizes = [self.known_integer(x, "a size") for x in (*declared.dims, *declared.sizes)]
        for size in sizes:
            self.machine.require(size >= 0, "a size must not be negative", size)
        is_square = declared.kind in _SQUARE_KINDS and len(declared.sizes) == 1
        return [np.maximum(x, 0) for x in sizes + sizes[-1:] * is_square]

    def _declaration(self, node: s.Declaration) -> bool:
        machine, frame, is_int = self.machine, self.machine.frame, node.type.base == "int"
        if node.declared.kind == s.INFERRED and node.value:
            machine.variables[node.name] = machine.store_of(self.evaluate(node.value), is_int)
            return False
        sizes = self.sizes(node.declared)
        is_ragged = bool(sizes) and frame.uniform(sizes[0]) is None
        shape = [
            int(frame.flat(x).max()) if is_ragged and not at else frame.size_from(x)
            for at, x in enumerate(sizes)
        ]
        machine.variables[node.name] = machine.new_store(
            tuple(shape), is_int, lengths=sizes[0] if is_ragged else None
        )
        return False

    def _assignment(self, node: s.Assignment) -> bool:
        self._assign(node, node.target, self.evaluate(node.value))
        return False

    def _assign(self, node: s.Assignment, target: s.Expression, value: Any) -> None:
        if isinstance(target, s.TupleOf):
            for part, own in zip(target.parts, value, strict=True):
                self._assign(node, part, own)
            return
        (name,) = s.assigned_names(target)
        variable = self.machine.variables[name]
        indices = self._subscripts(variable, target.subscripts) if isinstance(target, s.Index) else []
        self.machine.at = node.at
        subscripts.assign(self.machine, variable, s.shown(name), indices, value, add=node.operator == "+=")

    def _term(self, node: s.Term) -> bool:
        value, name = node.value, ""
        if isinstance(value, s.Call) and isinstance(value.function, Builtin) and value.function.pointwise:
            terms = self._call(value, summed=False)
        else:
            terms = self.evaluate(value)
        if isinstance(value, s.Call) and value.name.endswith(("_lpdf", "_lpmf")):
            name = _outcome_name(value.arguments[0])
        role = graph_pb2.TERM_ROLE_JACOBIAN if node.is_jacobian else graph_pb2.TERM_ROLE_UNSPECIFIED
        with self.machine.entering(terms.frame if isinstance(terms, Ragged) else self.machine.frame):
            self.machine.add_term(name, terms.elements if isinstance(terms, Ragged) else terms, role)
        return False

    def _reject(self, node: s.Reject) -> bool:
        machine, words = self.machine, []
        for part in node.message:
            value = part.value if isinstance(part, s.Text) else self.evaluate(part)
            is_shown = (
                not machine.guard and isinstance(value, np.ndarray | np.generic) and part.type.is_scalar
            )
            words.append(
                value
                if isinstance(value, str)
                else f"{machine.frame.flat(value)[0]:g}"
                if is_shown
                else "..."
            )
        machine.at = node.at
        text = "".join(x if x.isprintable() else "?" for x in "".join(words))
        rule = (
            f"the program does not reject ({text})" if machine.guard else f"the program rejects this: {text}"
        )
        machine.require(machine.frame.constant(False), rule)
        return False

    def _new_flag(self, name: str) -> None:
        self.machine.variables[name] = self.machine.store_of(self.machine.frame.constant(0), is_int=True)

    def _staying(self, flags: Iterable[str]) -> Tensor:
        """Whether each lane has taken none of these jumps."""
        machine = self.machine
        taken = [subscripts.read(machine, machine.variables[name], "", ()) for name in sorted(flags)]
        return special.negation(functools.reduce(special.either, machine.frame.mixed(*taken)))

    def _jump(self, node: s.Jump) -> bool:
        machine, (flag,) = self.machine, node.exits
        if node.value:
            value = self.evaluate(node.value)
            self._returns[-1].append(Choice(machine.frame, machine.guard, value))
        subscripts.assign(machine, machine.variables[flag], "", (), machine.frame.constant(1), add=False)
        return True

    def _branch(self, node: s.Branch) -> bool:
        otherwise = functools.partial(self.execute, node.otherwise) if node.otherwise else None
        condition = self._evaluated(node.condition, node.condition.type)
        return self.machine.branch(condition, lambda: self.execute(node.chosen), otherwise)

    def _body(self, loop: s.While | s.For) -> bool:
        if (flag := s.jump_flag("continue", loop)) in loop.body.exits:
            self._new_flag(flag)
        self.execute(loop.body)
        return False

    def _leaving_flags(self, loop: s.While | s.For) -> frozenset[str]:
        if (flag := s.jump_flag("break", loop)) in loop.body.exits:
            self._new_flag(flag)
        return loop.body.exits & {flag, s.RETURNED}

    def _while(self, node: s.While) -> bool:
        machine, outer, flags = self.machine, self.machine.frame, self._leaving_flags(node)
        running = outer.constant(True)
        while True:
            machine.count_statement()
            staying = self._staying(flags) if flags else special.TRUE
            if not (frame := known(staying) and outer.where(running & staying)):
                break
            with machine.entering(frame):
                staying = self._evaluated(node.condition, node.condition.type)
            if not (frame := known(staying) and frame.where(staying != 0)):
                break
            running = running if frame is outer else frame.reached(outer)
            with machine.entering(frame):
                self._body(node)
        if not known(staying):
            raise machine.source.error(
                node.at,
                "the end of this while loop depends on a parameter; "
                "give it a counter with a fixed end, as in while (k <= 100 && ...) { ...; k += 1; }",
            )
        return False

    def _for(self, node: s.For) -> bool:
        machine, frame = self.machine, self.machine.frame
        first, last = (self._evaluated(x, s.INT) for x in (node.first, node.last) if x)
        if not known(first, last):
            raise Unsupported(
                "the range of this loop depends on a parameter; give it a fixed end, and use break"
            )
        counts, flags = np.maximum(last - first + 1, 0), self._leaving_flags(node)
        if node.at not in self._usages:
            self._usages[node.at] = usage_of(node)

        def iterate(own: s.For, counter: Ints) -> None:
            machine.variables[node.name] = machine.store_of(counter, is_int=True)
            machine.counters.append((node.name, machine.frame, counter))
            try:
                machine.branch(self._staying(flags) if flags else special.TRUE, lambda: self._body(own))
            finally:
                machine.counters.pop()

        loop = Loop(machine, node, self._usages[node.at], first, counts, iterate)
        is_serial = loop.is_known and (node.was_while or node.at in self._serial)
        if not is_serial and loop.run_together(may_scan=not self._in_flow):
            return False
        if loop.is_known and loop.obstacle and not machine.reads:
            self._serial.add(node.at)
        if loop.length > machine.most_statements and not flags:
            machine.at = node.at
            raise loop.doubtful_error or machine.too_many_statements()
        try:
            for turn in range(loop.length):
                staying = self._staying(flags) if flags else special.TRUE
                if not (inner := frame.where((counts > turn) & (staying if known(staying) else True))):
                    break
                with machine.entering(inner):
                    iterate(node, inner.inherit(first, frame) + turn)
        except ProgramLimitError as error:
            if loop.is_known or not (loop.obstacle or loop.doubtful_error):
                raise
            raise loop.doubtful_error or machine.source.limit(
                node.at,
                f"this loop had to be unrolled, since {loop.obstacle}, and is then too long; "
                f"rewrite it. {error}",
            ) from None
        return False


def _outcome_name(node: s.Expression) -> str:
    """The variable whose elements the expression is."""
    while not isinstance(node, s.Name):
        if isinstance(node, s.Index):
            node = node.base
        elif isinstance(node, s.Call) and node.name in ("'", "to_vector", "to_row_vector", "to_array_1d"):
            node = node.arguments[0]
        else:
            return ""
    return node.name
