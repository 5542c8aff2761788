"""An array that is filled in place, piece by piece, as by `y[t] = ...` in a loop.

`indexing.write` makes a new array for each write. Here a write makes no copy, and a read joins only
the pieces that it covers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.modeling.graph import Graph, Value

_MAX_RUNS = 1024  # of slices to join; beyond that, a read is one gather


class Buffer:
    def __init__(self, graph: Graph, size: int) -> None:
        self._graph = graph
        self._pieces: list[Value] = []
        self._piece = np.full(size, -1)  # for each place, the piece last written there, if any
        self._offset = np.zeros(size, int)  # and where in that piece

    def write(self, places: NDArray[np.int64], value: Value) -> None:
        self._piece[places] = len(self._pieces)
        self._offset[places] = np.arange(value.size).reshape(value.shape)
        self._pieces.append(value.reshape([value.size]))

    def read(self, places: NDArray[np.int64], initial: Callable[[], NDArray[Any]]) -> Value:
        """`initial` gives what these places held before any write."""
        piece, offset = self._piece[places.ravel()], self._offset[places.ravel()]
        pieces = dict(enumerate(self._pieces))
        if (unwritten := piece < 0).any():
            pieces[-1] = self._graph.value(initial().ravel()[unwritten])
            offset[unwritten] = np.arange(unwritten.sum())
        starts = np.flatnonzero(np.r_[True, (np.diff(piece) != 0) | (np.diff(offset) != 1)])
        used = np.unique(piece)
        if len(starts) <= min(_MAX_RUNS, 2 * len(used) + 2):
            runs = zip(starts, np.diff(starts, append=len(piece)).tolist(), strict=True)
            slices = [pieces[piece[start]].narrow(0, int(offset[start]), length) for start, length in runs]
            return self._graph.concat(slices).reshape(places.shape)
        firsts = np.cumsum([0] + [pieces[each].size for each in used])
        whole = self._graph.concat([pieces[each] for each in used])
        return whole.take(firsts[np.searchsorted(used, piece)] + offset).reshape(places.shape)
