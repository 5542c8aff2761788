"""Settings of all latents, among which each of many scopes meets every combination of its own values.

Elements of latents that never share a scope can take their values together. So they are coloured, as the columns
of a sparse Jacobian are, and only the colours' combinations are enumerated: the labels of a mixture need one
colour, and the transitions of a chain two, for its even and its odd steps.
"""

import math
from collections import defaultdict

import numpy as np

from mixwell.modeling.discrete.latents import Latents
from mixwell.modeling.discrete.lookups import Ints, distinct
from mixwell.modeling.discrete.tables import Tables
from mixwell.modeling.graph import Graph
from mixwell.modeling.tensors import shrunk


def digits(sizes: tuple[int, ...]) -> Ints:
    """(len(sizes), combinations): each place's value in each combination, of which the last changes fastest."""
    return np.array(np.unravel_index(np.arange(math.prod(sizes)), sizes or 1))[: len(sizes)]


def strides(sizes: tuple[int, ...]) -> Ints:
    return np.array([math.prod(sizes[place + 1 :]) for place in range(len(sizes))], np.int64)


class Enumeration:
    def __init__(self, graph: Graph, latents: Latents, scopes: Ints, rows: int, cause: str) -> None:
        """`scopes` is (width, ...). `rows` and `cause` are for the limit on the tables' size."""
        scopes = scopes.reshape(len(scopes), -1)
        widest = scopes[:, (scopes >= 0).sum(0).argmax()]
        widest = widest[widest >= 0]
        latents.require_small(widest, latents.sizes[widest], rows, cause)
        self._colours, self._sizes = _by_place(latents, scopes) or _greedy(latents, scopes)
        latents.require_small(widest, np.array(self._sizes, np.int64), rows, cause)
        values = np.vstack([digits(self._sizes), np.zeros((1, math.prod(self._sizes)), np.int64)])
        given = {}
        for latent in latents.all:
            chosen = np.moveaxis(
                values[shrunk(self._colours[latent.ids])], -1, 0
            )  # with no colour, the first
            given[latent.value.node] = shrunk(np.minimum(latent.low + chosen, latent.high)).astype(np.float64)
        self.tables = Tables(graph, values.shape[1], given)

    def settings(self, elements: Ints, sizes: tuple[int, ...]) -> Ints:
        """(combinations, rows): the setting at which each row of `elements` has each combination of values."""
        steps = shrunk(strides(self._sizes)[self._colours[elements]])
        return digits(sizes).T @ np.broadcast_to(steps, (len(steps), len(sizes))).T


def _by_place(latents: Latents, scopes: Ints) -> tuple[Ints, tuple[int, ...]] | None:
    """If each element has one place in all the scopes that hold it, then that is its colour."""
    colours, sizes = np.full(len(latents.sizes), -1), list[int]()
    for ids in (row[row >= 0] for row in scopes):
        if (colours[ids] >= 0).any() or len(own := np.unique(latents.sizes[ids])) > 1:
            return None
        colours[ids] = len(sizes)
        sizes += own.tolist()
    return colours, tuple(sizes)


def _greedy(latents: Latents, scopes: Ints) -> tuple[Ints, tuple[int, ...]]:
    holding: dict[int, list[list[int]]] = defaultdict(list)
    for scope in scopes[:, distinct(list(scopes))[0]].T.tolist():
        for element in scope:
            holding[element].append(scope)
    colours, sizes = [-1] * (len(latents.sizes) + 1), list[int]()  # the last is for the id -1
    for element in sorted(holding.keys() - {-1}):
        taken, size = {colours[x] for scope in holding[element] for x in scope}, int(latents.sizes[element])
        free = (colour for colour, own in enumerate(sizes) if own == size and colour not in taken)
        colours[element] = next(free, len(sizes))
        sizes += [size] * (colours[element] == len(sizes))
    return np.array(colours[:-1]), tuple(sizes)
