"""The table of built-in functions, and the notation for their types.

A function gets tensors whose last axes are those of their Stan types. The axes before them are *lanes*: the
iterations or draws that run at once. All arguments have equally many, of lengths that broadcast.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np

from mixwell.frontends.stan.syntax import Function, Type
from mixwell.modeling.positions import Shape
from mixwell.modeling.tensors import Tensor

Typing = Callable[[Sequence[Type]], Type | None]

_GROUPS = {
    "reals": "real|real[]|vector|row_vector",
    "ints": "int|int[]",
    "size": "int",
    "flat": "real[]|vector|row_vector",
    "line": "vector|row_vector",
    "dense": "vector|row_vector|matrix",
    "vectors": "vector|row_vector|vector[]|row_vector[]",
}


class Call(Protocol):
    """What a function learns of its call, if its first parameter is named `call`."""

    types: Sequence[Type]
    lanes: Shape
    random: np.random.Generator

    def require(self, condition: Tensor, rule: str, value: Tensor = None) -> None:
        """Where Stan would throw: the density is zero, or the data are refused with `value` named."""

    def require_form(self, x: Tensor, holds: Callable[[Any], Any], rule: str) -> None:
        """As `require`, for a rule such as symmetry, which a program meets everywhere or almost nowhere.

        The sampler does not check it. For a graph value, `forms.py` does, at a few points.
        """

    def where_active(self, x: Tensor, harmless: Tensor) -> Tensor:
        """`x` in the lanes that run the call, and `harmless` in those of a branch that is not taken."""

    def active(self, as_known: bool) -> Tensor:
        """Which lanes run the call. With `as_known`, which may, as far as the data decide."""

    def density_so_far(self) -> Tensor:
        """The sum of all terms up to here."""

    def flow_arguments(self, function: Function, arguments: Sequence[Any]) -> list[Any]:
        """Those after the time and the state, such that the flow has the same equations in every lane.

        Data that differ between lanes become graph values, or else lanes with equal data run together.
        """

    def invoke(self, function: Function, arguments: Sequence[Tensor]) -> Tensor:
        """Call the flow of a differential equation. Its result is NaN if one of its checks fails."""

    def invoke_each(self, function: Function, count: int, arguments: Sequence[Tensor]) -> Tensor:
        """`count` calls, with their vectors joined. Each argument has an axis of calls after its lanes."""


class Raggedness(Enum):
    """What a function does with containers whose length differs between lanes."""

    MAPS = auto()  # each element of the result comes from the same element of every container
    MAPS_FIRST = auto()  # from the same element or row of the first argument
    SUMS = auto()  # the sum over the elements of its result for each one
    AVERAGES = auto()  # the mean of those results
    IGNORES_LOWEST = auto()  # elements of minus infinity at the end change nothing before them
    REVERSES = auto()
    COUNTS = auto()  # the length
    REPEATS = auto()  # it makes such a container, of copies of its first argument


@dataclass(frozen=True)
class Builtin:
    name: str
    typing: Typing
    run: Callable[..., Any]
    sizes: tuple[int, ...] = ()  # the arguments that it takes as Python integers, since they decide a shape
    ragged: Raggedness | None = None
    pointwise: bool = False  # `run` gives a last axis of terms, of which the function's value is the sum
    family: str = ""  # for the manual's table
    arguments: str = ""  # their types in the words of Stan's manual, for messages; empty if a rule gives them

    @functools.cached_property
    def takes_call(self) -> bool:
        code = getattr(self.run, "__code__", None)
        return bool(code and code.co_varnames[:1] == ("call",))


BUILTINS: dict[str, list[Builtin]] = defaultdict(list)  # the first whose types fit is taken


class Family:
    """Defines the functions of one part of the table."""

    def __init__(self, title: str) -> None:
        self._title = title

    def define(
        self,
        names: str,
        signatures: str | Typing,
        run: Callable[..., Any],
        ragged: Raggedness | None = None,
        pointwise: bool = False,
        sizes: tuple[int, ...] = (),
    ) -> None:
        """A signature is like "vector|real[], size -> same". Several are joined by semicolons.

        `any` is any type but a tuple, and `array` any array. The result `same` is the first argument's
        type, and `same real` that type with reals for integers.
        """
        for name in names.split():
            for each in signatures.split(";") if isinstance(signatures, str) else [signatures]:
                words = each.partition("->")[0].split(",") if isinstance(each, str) else []
                own = sizes or tuple(at for at, word in enumerate(words) if word.strip() == "size")
                typing = typing_of(each) if isinstance(each, str) else each
                shown = ", ".join(map(_in_stans_words, words))
                BUILTINS[name].append(Builtin(name, typing, run, own, ragged, pointwise, self._title, shown))

    def __call__(self, names: str, signatures: str | Typing, **options: Any) -> Callable[[Any], Any]:
        def decorate(run: Any) -> Any:
            self.define(names, signatures, run, **options)
            return run

        return decorate


def _in_stans_words(parameter: str) -> str:
    """Its manual has `reals`, `ints` and `vectors` too."""
    own = (x if x.endswith("s") else _GROUPS.get(x, x) for x in parameter.strip().split("|"))
    return " or ".join(str(_type(x)) for x in "|".join(own).split("|"))


def typing_of(signature: str) -> Typing:
    def typing(types: Sequence[Type]) -> Type | None:
        parameters, result = _parsed(signature)
        if len(types) != len(parameters) or not all(map(_fits, types, parameters)):
            return None
        if result.startswith("same"):
            return types[0] if result == "same" else types[0].as_real
        parts = tuple(map(_type, result.split("&")))
        return parts[0] if len(parts) == 1 else Type("tuple", 0, parts)

    return typing


@functools.cache
def _parsed(signature: str) -> tuple[list[str], str]:
    parameters, _, result = signature.partition("->")
    return parameters.replace(",", " ").split(), result.strip()


def _type(word: str) -> Type:
    return Type(word.strip().replace("[]", ""), word.count("[]"))


@functools.cache
def _fits(given: Type, parameter: str) -> bool:
    if parameter == "any" or (given.dims and "array" in parameter):
        return given.is_numeric
    words = "|".join(_GROUPS.get(word, word) for word in parameter.split("|")).split("|")
    return any(given.promotions(_type(word)) is not None for word in words)


def common_type(types: Sequence[Type]) -> Type | None:
    """The one to which all can be promoted."""
    if types[0].parts and all(len(x.parts) == len(types[0].parts) for x in types):
        parts = [common_type(each) for each in zip(*(x.parts for x in types), strict=True)]
        return None if None in parts else Type("tuple", 0, tuple(filter(None, parts)))
    for wanted in types[0], types[0].as_real:
        if wanted.is_numeric and all(x.promotions(wanted) is not None for x in types):
            return wanted
    return None
