"""Turns the terms of a joint density into factors: tables over the few elements that each row depends on."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from mixwell.modeling.conditions import log_indicator
from mixwell.modeling.discrete.enumeration import Enumeration
from mixwell.modeling.discrete.latents import Latents
from mixwell.modeling.discrete.lookups import Ints, equal_rows, selected
from mixwell.modeling.discrete.scopes import Scopes, Wide
from mixwell.modeling.graph import Value
from mixwell.modeling.reductions import merge_axes
from mixwell.modeling.tensors import flatten, inputs_of, literal


@dataclass(frozen=True, eq=False)
class Factor:
    """Rows of one form. Its table, kept apart, is (combinations, rows), or has one column for all rows."""

    elements: Ints  # (rows, len(sizes))
    sizes: tuple[int, ...]


class Addends:
    """A density may add up many rows itself, as a chain's does its steps. This takes such sums apart."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._found: dict[int, list[Value] | None] = {}

    def of(self, x: Value) -> list[Value] | None:
        """Values of shape (*x.shape, n) whose last axes add up to `x`. None if their scopes are no narrower."""
        if x.node not in self._found:
            width = self._scopes.width(x)
            parts = self._split(x) if width > 1 else None
            self._found[x.node] = parts if parts and max(map(self._scopes.width, parts)) < width else None
        return self._found[x.node]

    def _parts(self, x: Value, shape: tuple[int, ...]) -> list[Value]:
        return [part.broadcast((*shape, part.shape[-1])) for part in self.of(x) or [_column(x)]]

    def _split(self, x: Value) -> list[Value] | None:
        node, inputs = x.graph.definition(x), inputs_of(x)
        fixed = [self._scopes.of(each) is None for each in inputs]

        def parts(place: int) -> list[Value]:
            return self._parts(inputs[place], x.shape)

        def unmoved() -> list[Value]:
            return self._parts(inputs[0], inputs[0].shape)

        match node.op:
            case "sum":
                return [merge_axes(part, [*node.attributes, part.ndim - 1]) for part in unmoved()]
            case "reshape":
                return [part.reshape((*x.shape, part.shape[-1])) for part in unmoved()]
            case "transpose":
                return [part.transpose([*node.attributes, x.ndim]) for part in unmoved()]
            case "broadcast":
                return parts(0)
            case "add":
                return parts(0) + parts(1)
            case "sub":
                return parts(0) + [-part for part in parts(1)]
            case "neg":
                return [-part for part in parts(0)]
            case "mul" | "div" if fixed[1]:
                return [part.apply(node.op, _column(inputs[1])) for part in parts(0)]
            case "mul" if fixed[0]:
                return [part * _column(inputs[0]) for part in parts(1)]
            case "where" if fixed[0]:
                mask = _column(inputs[0])
                return [mask.where(part, 0.0) for part in parts(1)] + [mask.where(0.0, x) for x in parts(2)]
            case "where" if literal(inputs[2]) == -math.inf and literal(inputs[1]) != 0:
                return parts(1) + self._parts(log_indicator(inputs[0]), x.shape)
        return None


def _column(x: Value) -> Value:
    return x.reshape((*x.shape, 1))


class Part:
    """A value whose elements the density adds up. Those of one scope that lie along an axis make one row."""

    def __init__(self, name: str, x: Value, scopes: Scopes, latents: Latents) -> None:
        found, cause = scopes.of(x), f"the density of {name!r} ties"
        if isinstance(found, Wide):
            raise latents.too_large(found.ids, latents.sizes[found.ids], 1, cause)
        self.value, self._shape = x, found.shape[1:]
        self.enumeration = Enumeration(x.graph, latents, found, x.size, cause)
        elements = found.reshape(len(found), -1).T
        self._rows = equal_rows(sizes := latents.sizes_of(elements))  # of each factor
        self.factors = []
        for rows in self._rows:
            own = tuple(filter(None, sizes[rows[0]].tolist()))
            self.factors.append(Factor(elements[rows, : len(own)], own))

    def tables(self, x: Value) -> list[Value]:
        """One for each factor. `x` is this part's value, or an elementwise function of it."""
        summed = [axis for axis, (n, full) in enumerate(zip(self._shape, x.shape, strict=True)) if n < full]
        table = self.enumeration.tables.of(flatten(x.sum(summed) if summed else x))
        return [self._selected(table, *pair) for pair in zip(self.factors, self._rows, strict=True)]

    def by_element(self, x: Value) -> list[tuple[Ints, Ints, Value]]:
        """For each factor: the flat places of its elements in `x`, the row of each, and their own table."""
        table, found = self.enumeration.tables.of(flatten(x)), []
        for factor, rows in zip(self.factors, self._rows, strict=True):
            numbers = np.full(self._shape, -1)
            numbers.flat[rows] = np.arange(len(rows))
            numbers = np.broadcast_to(numbers, x.shape).ravel()
            places = np.flatnonzero(numbers >= 0)
            own = Factor(factor.elements[numbers[places]], factor.sizes)
            found.append((places, numbers[places], self._selected(table, own, places)))
        return found

    def _selected(self, table: object, factor: Factor, rows: Ints) -> Value:
        settings = self.enumeration.settings(factor.elements, factor.sizes)
        chosen = selected(self.value.graph, table, settings, rows[None])
        return chosen.broadcast((len(settings), chosen.shape[1]))


def added(values: list[Value]) -> Value:
    """The small ones first, so that fewer elements are added."""
    return functools.reduce(lambda x, y: x + y, sorted(values, key=lambda x: x.size))
