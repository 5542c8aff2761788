"""From a program's text to its untyped nodes."""

import functools
import re
from dataclasses import replace
from typing import Any

import lark
from lark import Token

from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.limits import MAX_NESTING
from mixwell.frontends.stan.source import Source

LARGEST_INT = 2**31 - 1
_NO_COMPLEX = "complex numbers are not supported; write the model with real ones"
_EXPECTED = {
    "SEMICOLON": "';'",
    "RPAR": "')'",
    "RSQB": "']'",
    "RBRACE": "'}'",
    "LPAR": "'('",
    "LBRACE": "'{'",
    "COMMA": "','",
}
# Slips that the parser's own state does not explain: the text before a token, the text from it on, the cause.
_SLIPS = [
    (r"\w\s*", r"<-", "assignment with <- was removed from Stan; use ="),
    (
        r"\]\s*",
        r"<\s*(lower|upper|offset|multiplier)\b",
        "a constraint follows the type's name, as in array[N] vector<lower=0>[K]",
    ),
    (r"\*", r"\*", "Stan has no **; write a power with ^"),
    (r"\w(\+\+|--)", r";", "Stan has no ++ or --; write += 1 or -= 1"),
]


class _Mistake(Exception):
    def __init__(self, at: int, problem: str) -> None:
        self.at, self.problem = at, problem


def parse(source: Source) -> s.Program:
    try:
        program: s.Program = _parser().parse(source.text)  # type: ignore[assignment]
    except _Mistake as mistake:
        raise source.error(mistake.at, mistake.problem) from None
    except lark.UnexpectedCharacters as error:
        raise source.error(error.pos_in_stream or 0, _stray_character(error.char)) from None
    except lark.UnexpectedToken as error:
        raise source.error(*_stray_token(error, source.text)) from None
    pending: list[tuple[s.Node, int]] = [(block, 0) for block in program.values()]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_NESTING:
            raise source.limit(
                node.at, f"this is nested past the limit of {MAX_NESTING} levels; split it into statements"
            )
        pending += [(child, depth + 1) for child in s.children(node)]
    return program


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark.open("grammar.lark", rel_to=__file__, parser="lalr", transformer=_Builder())


def _stray_character(character: str) -> str:
    if character == "#":
        return "comments that start with # were removed from Stan; start this one with //"
    if character in "\0\ufffd":
        return "this is not text in UTF-8; save the program with that encoding"
    return f"the character {character!r} (U+{ord(character):04X}) cannot stand here; remove or retype it"


def _stray_token(error: lark.UnexpectedToken, text: str) -> tuple[int, str]:
    if error.token.type == "$END":
        return len(text.rstrip()), "the program ends too soon; look for a missing '}'"
    accepted, at = error.accepts or error.expected, error.token.start_pos or 0
    for before, after, problem in _SLIPS:
        if re.search(before + "$", text[max(at - 80, 0) : at]) and re.match(after, text[at:]):
            return at, problem
    wanted = [word for name, word in _EXPECTED.items() if name in accepted]
    starts = (
        "an expression" if "NUMBER" in accepted else "a name" if "NAME" in accepted and not wanted else None
    )
    hint = f"expected {starts or wanted[0]} before it" if starts or wanted else "correct the statement"
    return at, f"{error.token[:40]!r} cannot stand here; {hint}"


def _at(token: Token) -> int:
    return token.start_pos or 0


def _flat(items: Any) -> list[s.Statement]:
    """A declaration of several variables is a list."""
    return [x for item in items for x in (item if isinstance(item, list) else [item])]


def _one(item: Any) -> s.Statement:
    return s.Block(item[0].at, item) if isinstance(item, list) else item


def _old_array(at: int, example: str) -> _Mistake:
    return _Mistake(
        at,
        f"this array syntax was removed in Stan 2.33; write the sizes first, as in `{example}`. "
        "`stanc --print-canonical` of Stan 2.32 updates a whole program",
    )


@lark.v_args(inline=True)
class _Builder(lark.Transformer[Token, Any]):
    """One method for each rule of the grammar."""

    def start(self, *blocks: tuple[str, s.Block]) -> s.Program:
        program, latest = {name: s.Block(0, []) for name in s.BLOCKS}, -1
        for name, block in blocks:
            if name not in s.BLOCKS or s.BLOCKS.index(name) <= latest:
                raise _Mistake(
                    block.at,
                    f"a block {name!r} cannot stand here; the blocks, in order, are {', '.join(s.BLOCKS)}",
                )
            program[name], latest = block, s.BLOCKS.index(name)
        return program

    def program_block(self, *items: Any) -> tuple[str, s.Block]:
        words = [x for x in items if isinstance(x, Token)]
        return " ".join(words), s.Block(_at(words[0]), _flat(items[len(words) :]))

    def function(self, returns: s.Declared, name: Token, *rest: Any) -> s.Function:
        return s.Function(
            _at(name), str(name), returns, list(rest[:-1]), _one(rest[-1]) if rest[-1] else None
        )

    def argument(self, declared: s.Declared, name: Token) -> s.Declaration:
        return s.Declaration(_at(name), str(name), declared)

    def type(self, kind: Token, bounds: Any, sizes: Any) -> s.Declared:
        if kind.startswith("complex"):
            raise _Mistake(_at(kind), _NO_COMPLEX)
        if sizes and all(isinstance(x, s.Span) for x in sizes):
            raise _old_array(_at(kind), f"array[{',' * (len(sizes) - 1)}] {kind}")
        return s.Declared(_at(kind), str(kind), sizes or [], bounds or {})

    def array_type(self, dims: Any, element: s.Declared) -> s.Declared:
        if element.dims:
            raise _Mistake(element.at, "an array of arrays has all its sizes in one list, as in array[N, K]")
        return replace(element, dims=dims)

    def tuple_type(self, word: Token, *parts: s.Declared) -> s.Declared:
        return s.Declared(_at(word), "tuple", [], {}, parts=list(parts))

    def bounds(self, *pairs: tuple[Token, s.Expression]) -> dict[str, s.Expression]:
        bounds = {str(name): value for name, value in pairs}
        if len(bounds) < len(pairs) or not any(
            set(bounds) <= kind for kind in ({"lower", "upper"}, {"offset", "multiplier"})
        ):
            raise _Mistake(_at(pairs[0][0]), "give lower and upper, or offset and multiplier, once each")
        return bounds

    def bound(self, name: Token, value: s.Expression) -> tuple[Token, s.Expression]:
        return name, value

    def declaration(self, declared: s.Declared, *declarators: Any) -> list[s.Declaration]:
        for name, sizes, _ in declarators:
            if sizes:
                written = ", ".join(_written(size) for size in sizes)
                own = f"[{', '.join(map(_written, declared.sizes))}]" * bool(declared.sizes)
                bounds = ", ".join(f"{key}={_written(x)}" for key, x in declared.bounds.items())
                kind = f"{declared.kind}<{bounds}>" if bounds else declared.kind
                raise _old_array(_at(name), f"array[{written}] {kind}{own} {name};")
        return [s.Declaration(_at(name), str(name), declared, value) for name, _, value in declarators]

    def declarator(self, *parts: Any) -> tuple[Any, ...]:
        return parts

    def assignment(self, target: Any, operator: Token, value: Any, _: Token) -> s.Assignment:
        return s.Assignment(_at(operator), target, value, str(operator))

    def distribution(self, outcome: Any, name: Token, arguments: Any, truncation: Any) -> s.Distribution:
        call = s.Call(_at(name), str(name), [outcome, *(arguments or [])])
        return s.Distribution(_at(name), call, *(truncation or ()))

    def truncation(self, lower: Any, upper: Any) -> tuple[Any, Any]:
        return lower, upper

    def call_statement(self, call: s.Expression) -> s.Evaluation:
        return s.Evaluation(call.at, call)

    def jump(self, word: Token, *rest: Any) -> s.Jump:
        return s.Jump(_at(word), str(word), *rest[:-1])

    def empty(self, semicolon: Token) -> list[s.Statement]:
        return []

    def block(self, brace: Token, *rest: Any) -> s.Block:
        return s.Block(_at(brace), _flat(rest[:-1]))

    def profile(self, _: Token, block: s.Block) -> s.Block:
        return block

    def branch(self, condition: Any, *bodies: Any) -> s.Branch:
        return s.Branch(condition.at, condition, *(_one(x or s.Block(condition.at, [])) for x in bodies))

    def while_loop(self, condition: Any, body: Any) -> s.While:
        return s.While(condition.at, condition, _one(body or s.Block(condition.at, [])))

    def for_loop(self, name: Token, first: Any, last: Any, body: Any) -> s.For:
        return s.For(_at(name), str(name), first, last, _one(body or s.Block(_at(name), [])))

    def conditional(self, condition: Any, chosen: Any, otherwise: Any) -> s.Conditional:
        return s.Conditional(condition.at, condition, chosen, otherwise)

    def binary(self, left: Any, operator: Token, right: Any) -> s.Call:
        return s.Call(_at(operator), str(operator), [left, right])

    def prefix(self, operator: Token, operand: Any) -> s.Call:
        return s.Call(_at(operator), str(operator), [operand])

    def transpose(self, operand: Any) -> s.Call:
        return s.Call(operand.at, "'", [operand])

    def index(self, base: Any, subscripts: Any) -> s.Index:
        return s.Index(base.at, base, [replace(x, at=base.at) if x.at < 0 else x for x in subscripts])

    def projection(self, base: Any, part: Token) -> s.Projection:
        return s.Projection(_at(part), base, int(part[1:10]) - 1)

    def name(self, name: Token) -> s.Name:
        return s.Name(_at(name), str(name))

    def number(self, text: Token) -> s.Literal:
        if text.endswith("i"):
            raise _Mistake(_at(text), _NO_COMPLEX)
        if re.search("[.eE]", text):
            return s.Literal(_at(text), float(text))
        if float(text) > LARGEST_INT:
            raise _Mistake(_at(text), f"an integer can be at most {LARGEST_INT:,}; write it as a real")
        return s.Literal(_at(text), int(float(text)))

    def text(self, text: Token) -> s.Text:
        return s.Text(_at(text), text[1:-1])

    def call(self, name: Token, arguments: Any) -> s.Call:
        return s.Call(_at(name), str(name), arguments or [])

    def conditional_call(self, name: Token, outcome: Any, arguments: Any) -> s.Call:
        if not re.search("_(lu?p[dm]f|cdf|lc?cdf)$", name):
            raise _Mistake(
                _at(name),
                f"only a density or a CDF takes '|'; write {name}_lpdf, or use commas",
            )
        return s.Call(_at(name), str(name), [outcome, *(arguments or [])])

    def parentheses(self, parts: Any) -> Any:
        return parts[0] if len(parts) == 1 else s.TupleOf(parts[0].at, parts)

    def array(self, elements: Any) -> s.Call:
        return s.Call(elements[0].at, "{}", elements)

    def row(self, bracket: Token, elements: Any, _: Token) -> s.Call:
        return s.Call(_at(bracket), "[]", elements or [])

    def expressions(self, *items: Any) -> list[Any]:
        return list(items)

    subscripts = expressions

    def subscript(self, index: Any) -> Any:
        return index or s.Span(-1)

    def span(self, first: Any, last: Any) -> s.Span:
        return s.Span((first or last or s.Span(-1)).at, first, last)


def _written(size: s.Node) -> str:
    """A size or a bound as the program has it, if it is a single word."""
    return (
        size.name if isinstance(size, s.Name) else str(size.value) if isinstance(size, s.Literal) else "..."
    )
