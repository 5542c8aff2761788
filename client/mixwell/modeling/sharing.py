"""Finds the template that each data set of one model can use, with as few traces as it can.

Which template a data set gets depends on that set alone. Every padded template comes from traces at the
same three row counts, and serves a data set if a trace at the set's own count agrees with it.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mixwell.errors import MixwellError
from mixwell.modeling.padding import PaddedGraph
from mixwell.modeling.positions import Shape
from mixwell.modeling.row_laws import NotPaddable
from mixwell.modeling.symbolic import Inputs, SymbolicTarget, SymbolicTrace
from mixwell.modeling.templates import Template, fit_template

MAX_PADDED_ROWS = 20_000
_LEAST_CAPACITY = 48  # the compiler unrolls axes up to 32 long, so each such length would compile anew
_BASE_COUNTS = (53, 58, 67)  # odd and even, unevenly spaced, and unlikely as the length of another axis
_MAX_GUESSES = 3  # of which length is the number of rows
_ROWS = -1  # in a form, stands for the number of rows


class _ArrayForm(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape


class _RowCount:
    """In a form, a setting that holds the number of rows."""


class _Setting:
    """Numbers and strings are compared by value, and other objects by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = _setting_key(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Setting) and self._key == other._key


def _setting_key(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value), tuple(map(_setting_key, value))
    return (type(value), value) if isinstance(value, int | float | str | np.generic) else id(value)


Form = tuple[tuple[str, Any], ...]  # all that a symbolic trace may know of each input


class Match(NamedTuple):
    form: Form  # equal for data sets that have the same template
    template: Template
    rows: int  # 0 if the template is for one shape, and needs no padding


def form_of(inputs: Inputs) -> Form:
    return tuple(
        (name, _ArrayForm(x.dtype, x.shape) if isinstance(x, np.ndarray) else _Setting(x))
        for name, x in inputs.items()
    )


def capacity_for(rows: int) -> int:
    """The first of 48, 64, 96, 128, 192, ... that holds them."""
    capacity = _LEAST_CAPACITY
    while capacity < rows:
        capacity = capacity * 4 // 3 if capacity % 3 == 0 else capacity * 3 // 2
    return capacity


class TemplateFinder:
    def __init__(self, target: SymbolicTarget) -> None:
        """`target` is any of those that share an origin. Its own data are not read."""
        self._target = target
        self._trace = functools.cache(self._make_trace)
        self._padded_template = functools.cache(self._make_padded_template)

    def match(self, forms: Iterable[Form]) -> dict[Form, Match]:
        """Leaves out the forms that need a trace for each data set."""
        guesses = {form: _row_guesses(form) for form in forms}
        matches: dict[Form, Match] = {}
        for attempt in range(max(map(len, guesses.values()), default=0)):
            by_general: dict[Form, dict[int, Form]] = defaultdict(dict)
            for form, each in guesses.items():
                if form not in matches and attempt < len(each):
                    general, rows = each[attempt]
                    by_general[general][rows] = form
            for general, by_rows in by_general.items():
                if template := self._padded_template(general):
                    for rows in self._agreeing(general, sorted(by_rows)):
                        matches[by_rows[rows]] = Match(general, template, rows)
        for form in guesses:
            if form not in matches and (trace := self._trace(form)):
                matches[form] = Match(form, fit_template([0], [trace], dict(form)), 0)
        return matches

    def _make_trace(self, form: Form) -> SymbolicTrace | None:
        """The arrays are zeros, so that no data set can spoil a trace that others use."""
        inputs = {
            name: np.zeros(x.shape, x.dtype) if isinstance(x, _ArrayForm) else x.value for name, x in form
        }
        try:
            return self._target._symbolic_trace(inputs)
        except MixwellError:
            return None

    def _fit(self, general: Form, counts: Sequence[int]) -> Template:
        traces = []
        for rows in counts:
            if (trace := self._trace(_with_rows(general, rows))) is None:
                raise NotPaddable(f"the model cannot be traced with {rows} rows of unknown data")
            traces.append(trace)
        return fit_template(counts, traces, dict(general))

    def _make_padded_template(self, general: Form) -> Template | None:
        try:
            template = self._fit(general, _BASE_COUNTS)
            PaddedGraph(template, capacity_for(max(_BASE_COUNTS)))
        except (NotPaddable, MixwellError):
            return None
        return template

    def _agreeing(self, general: Form, counts: list[int]) -> list[int]:
        """Where both ends of a range of counts agree with the template, those between are taken to."""

        @functools.cache
        def agrees(rows: int) -> bool:
            try:
                self._fit(general, [*_BASE_COUNTS, rows])
            except NotPaddable:
                return False
            return True

        def search(part: list[int]) -> list[int]:
            if len(part) > 2 and not (agrees(part[0]) and agrees(part[-1])):
                return search(part[: len(part) // 2]) + search(part[len(part) // 2 :])
            return part if len(part) > 2 else list(filter(agrees, part))

        if self._target._may_branch_on_lengths(any(x is _RowCount for _, x in general)):
            return list(filter(agrees, counts))
        return search(counts)


def _row_guesses(form: Form) -> list[tuple[Form, int]]:
    """Each way to read `form` as having some number of rows: first the length that most arrays have."""
    shapes = [x.shape for _, x in form if isinstance(x, _ArrayForm) and x.shape]
    leading = {shape[0] for shape in shapes}
    if max(leading, default=0) > MAX_PADDED_ROWS:
        return []
    arrays = Counter(length for shape in shapes for length in set(shape) if length and length in leading)
    guesses = []
    for rows in sorted(arrays, key=lambda length: (arrays[length], length), reverse=True)[:_MAX_GUESSES]:
        general = tuple((name, _without_rows(x, rows)) for name, x in form)
        counted = tuple((name, _RowCount if _is_count(x, rows) else x) for name, x in general)
        guesses += [(each, rows) for each in dict.fromkeys([counted, general])]
    return guesses


def _is_count(x: Any, rows: int) -> bool:
    return isinstance(x, _Setting) and type(x.value) in (int, np.int64, np.int32) and x.value == rows


def _without_rows(x: Any, rows: int) -> Any:
    if not isinstance(x, _ArrayForm) or rows not in x.shape:
        return x
    axis = x.shape.index(rows)
    return _ArrayForm(x.dtype, (*x.shape[:axis], _ROWS, *x.shape[axis + 1 :]))


def _with_rows(general: Form, rows: int) -> Form:
    def filled(x: Any) -> Any:
        if isinstance(x, _ArrayForm):
            return _ArrayForm(x.dtype, tuple(rows if length == _ROWS else length for length in x.shape))
        return _Setting(rows) if x is _RowCount else x

    return tuple((name, filled(x)) for name, x in general)
