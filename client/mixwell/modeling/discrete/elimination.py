"""Plans the sum by variable elimination, in few steps that each take many elements.

Two elements are *neighbours* if a row of some factor holds both. An element whose neighbours all lie in one
such row is a *leaf*, and summing it out ties nothing new together. Labels of rows are leaves, then those of
their groups, and at last a change point. A long chain has only two leaves, so it is summed in a loop instead.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from mixwell.modeling.discrete.cliques import Cliques
from mixwell.modeling.discrete.factors import Factor
from mixwell.modeling.discrete.latents import Latents
from mixwell.modeling.discrete.lookups import Ints, equal_rows
from mixwell.modeling.discrete.steps import Chains, Leaves

_LEAST_LEAVES = 0.3  # as a share of the elements that hang together, so that steps are few
_FEW_ELEMENTS = 16  # that hang together in cycles; so few are taken one by one, the cheapest first
_HUB_DEGREE = 2  # times the median number of neighbours
_PADDING = 4  # chains run side by side with those up to this many times as long
_CAUSE = "the model's terms tie"


class Elimination:
    """`factors` are those given, and then the one that each of `steps` leaves."""

    def __init__(self, latents: Latents, factors: Sequence[Factor]) -> None:
        self._latents, self._count = latents, len(latents.sizes)
        self.factors: list[Factor] = []
        self.steps: list[Leaves | Chains] = []
        self._unused: dict[int, Ints] = {}  # the rows of each factor that no step has taken yet
        self._left = np.ones(self._count, bool)
        for factor in factors:
            self._add_factor(factor)
        while self._left.any():
            neighbours, widest = self._neighbours()
            degrees, parts = np.diff(neighbours.indptr), csgraph.connected_components(neighbours)[1]
            leaves = self._left & (degrees == widest)
            leaves &= (np.bincount(parts, leaves) >= _LEAST_LEAVES * np.bincount(parts))[parts]
            if not leaves.any():
                leaves = self._cheapest_of_few(neighbours, parts)
            if leaves.any():
                self._sum_leaves(neighbours, leaves)
            else:
                self._sum_chains(neighbours, self._left & (degrees >= _HUB_DEGREE * _medians(degrees, parts)))

    def _add_factor(self, factor: Factor) -> None:
        if factor.sizes:
            self._unused[len(self.factors)] = np.arange(len(factor.elements))
        self.factors.append(factor)

    def _neighbours(self) -> tuple[sparse.csr_array, Ints]:
        """Also, for each element, the most neighbours that it has in one row."""
        pairs, widest = [np.zeros((2, 0), np.int64)], np.zeros(self._count, np.int64)
        for number, rows in self._unused.items():
            elements = self.factors[number].elements[rows]
            widest[elements] = np.maximum(widest[elements], elements.shape[1] - 1)
            one, other = np.nonzero(~np.eye(elements.shape[1], dtype=bool))
            pairs.append(np.stack([elements[:, one].ravel(), elements[:, other].ravel()]))
        one, other = np.concatenate(pairs, 1)
        return _matrix(one, other, (self._count, self._count)), widest

    def _cheapest_of_few(self, neighbours: sparse.csr_array, parts: Ints) -> Ints:
        """These tie their neighbours together, but less than the levels of a chain would."""
        counts, links = np.bincount(parts), np.bincount(parts, np.diff(neighbours.indptr)) / 2
        costs, least = neighbours @ np.log(self._latents.sizes), np.full(len(counts), np.inf)
        np.minimum.at(least, parts, costs)
        return ((counts <= _FEW_ELEMENTS) & (links >= counts))[parts] & (costs <= least[parts])

    def _sum_leaves(self, neighbours: sparse.csr_array, leaves: Ints) -> None:
        one, other = neighbours.nonzero()
        leaves[one[leaves[other] & (other > one)]] = False  # of two that are neighbours, the later goes first
        chosen = np.flatnonzero(leaves)
        around = _listed(neighbours[chosen])
        for rows in equal_rows(self._latents.sizes_of(np.column_stack([around, chosen]))):
            result = self._factor_over(around[rows])
            elements = np.column_stack([result.elements, chosen[rows]])
            self._latents.require_small(elements[0], self._latents.sizes[elements[0]], len(rows), _CAUSE)
            cliques = Cliques(elements, [result.sizes, (int(self._latents.sizes[chosen[rows[0]]]),)])
            for number, own, places in self._take(chosen[rows], np.arange(len(rows))):
                cliques.place(number, self.factors[number], own, places)
            self._add_step(Leaves(cliques, result))

    def _sum_chains(self, neighbours: sparse.csr_array, hubs: Ints) -> None:
        """Without the hubs, each connected part is a chain, whose levels are the distances from an end."""
        members = np.flatnonzero(self._left & ~hubs)
        inner = neighbours[members][:, members]
        count, chain_of = csgraph.connected_components(inner)
        levels = np.arange(len(members))
        for _ in range(2):  # what is furthest from any element is an end
            ends = np.lexsort((levels, chain_of))[np.cumsum(np.bincount(chain_of)) - 1]
            levels = csgraph.dijkstra(inner, indices=ends, unweighted=True, min_only=True).astype(np.int64)
        member, other = neighbours[members].nonzero()
        around = _listed(_matrix(chain_of[member[hubs[other]]], other[hubs[other]], (count, self._count)))
        sizes, kinds = np.unique(self._latents.sizes[members], return_inverse=True)
        ranks = _ranks((chain_of * len(members) + levels) * len(sizes) + kinds)
        places, lengths = np.zeros((count, len(sizes)), np.int64), np.zeros(count, np.int64)
        np.maximum.at(places, (chain_of, kinds), ranks + 1)
        np.maximum.at(lengths, chain_of, levels + 1)
        shortness = (np.log(lengths.max() / lengths) // math.log(_PADDING)).astype(np.int64)
        for chains in equal_rows(np.column_stack([places, self._latents.sizes_of(around), shortness])):
            own, result = np.isin(chain_of, chains), self._factor_over(around[chains])
            level, length = np.repeat(sizes, places[chains[0]]), int(lengths[chains].max())
            clique = np.concatenate([result.sizes, level, level if length > 1 else []]).astype(np.int64)
            named = np.append(members[own], result.elements[0])
            self._latents.require_small(named, clique, length * len(chains), _CAUSE)
            table = np.full((length, len(chains), len(level)), -1)
            slots = np.searchsorted(level, sizes)[kinds[own]] + ranks[own]
            table[levels[own], np.searchsorted(chains, chain_of[own]), slots] = members[own]
            self._add_chains(table, tuple(level.tolist()), result)

    def _add_chains(self, levels: Ints, sizes: tuple[int, ...], result: Factor) -> None:
        length, count, width = levels.shape
        pairs = np.concatenate([levels[:-1], levels[1:]], 2).reshape(-1, 2 * width)
        first = Cliques(np.column_stack([result.elements, levels[0]]), [result.sizes, sizes])
        hubs = np.tile(result.elements, (length - 1, 1))
        later = Cliques(np.column_stack([hubs, pairs]), [result.sizes, sizes, sizes])
        filled = levels.ravel() >= 0
        for number, rows, places in self._take(levels.ravel()[filled], np.flatnonzero(filled) // width):
            is_first = places < count
            first.place(number, self.factors[number], rows[is_first], places[is_first])
            later.place(number, self.factors[number], rows[~is_first], places[~is_first] - count)
        self._add_step(Chains(first, later, levels, sizes, result))

    def _factor_over(self, elements: Ints) -> Factor:
        """Rows of the same sizes, with -1 after their last element."""
        elements = elements[:, elements[0] >= 0]
        return Factor(elements, tuple(self._latents.sizes[elements[0]].tolist()))

    def _take(self, elements: Ints, cliques: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Each factor's unused rows that hold any of these elements, with the last of their cliques."""
        clique_of = np.full(self._count, -1)
        clique_of[elements], self._left[elements] = cliques, False
        for number, rows in list(self._unused.items()):
            found = clique_of[self.factors[number].elements[rows]].max(1)
            if (taken := found >= 0).any():
                yield number, rows[taken], found[taken]
                self._unused[number] = rows[~taken]
            if taken.all():
                del self._unused[number]

    def _add_step(self, step: Leaves | Chains) -> None:
        self.steps.append(step)
        self._add_factor(step.result)


def _matrix(rows: Ints, columns: Ints, shape: tuple[int, int]) -> sparse.csr_array:
    """True at these places. Some releases of SciPy search only graphs with 32-bit indices."""
    places = rows.astype(np.int32), columns.astype(np.int32)
    return sparse.csr_array((np.ones(len(rows), bool), places), shape)


def _listed(matrix: sparse.csr_array) -> Ints:
    """Each row's columns, decreasing, and padded with -1."""
    matrix.sort_indices()
    counts = np.diff(matrix.indptr)
    rows, listed = np.repeat(np.arange(len(counts)), counts), np.full((len(counts), counts.max()), -1)
    listed[rows, matrix.indptr[rows + 1] - 1 - np.arange(len(rows))] = matrix.indices
    return listed


def _ranks(keys: Ints) -> Ints:
    """How many earlier entries have the same key."""
    order, ranks = np.argsort(keys, kind="stable"), np.empty_like(keys)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks


def _medians(values: Ints, groups: Ints) -> Ints:
    """Of each entry's group."""
    counts = np.bincount(groups)
    return values[np.lexsort((values, groups))][np.cumsum(counts) - 1 - (counts - 1) // 2][groups]
