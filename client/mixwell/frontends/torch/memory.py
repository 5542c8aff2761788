"""Which tensors depend on a parameter, and their values in the graph.

Tensors are known by their memory and strides, not by identity, so a write through one view is seen
through all others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell.modeling.graph import Graph, Value

_MAX_RUNS = 1024  # of slices to join; beyond that, a read is one gather


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def places(self) -> NDArray[np.int64]:
        """Of its elements in the storage."""
        grids = zip(np.indices(self.shape, sparse=True), self.strides, strict=True)
        return np.asarray(sum((grid * stride for grid, stride in grids), self.offset))


def _view(tensor: torch.Tensor) -> _View:
    return _View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def address_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.numel() and tensor.layout == torch.strided else 0


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """With length 1 on each axis that only repeats."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


class _Buffer:
    """An array that is filled in place, piece by piece, as by `y[t] = ...` in a loop.

    Unlike `indexing.write`, a write makes no copy, and a read joins only the pieces that it covers.
    """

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


@dataclass
class _Storage:
    holder: torch.Tensor  # keeps the address from being reused
    views: dict[_View, Value]
    whole: tuple[_View, Value] | None  # the tensor that covers the storage, until a part is written
    buffer: _Buffer | None = None  # made when a part is written, or an unknown view is read


class Memory:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._storages: dict[int, _Storage] = {}
        self._named: dict[tuple[int, _View], tuple[str, torch.Tensor]] = {}
        self._inputs: dict[str, Value] = {}
        self._unusable: dict[int, torch.Tensor] = {}

    def varies(self, tensor: Any) -> bool:
        if not isinstance(tensor, torch.Tensor):
            return False
        return (address := address_of(tensor)) in self._storages or address in self._unusable

    def is_known_view(self, tensor: torch.Tensor) -> bool:
        """False after a partial write, when views are better read from the buffer as they are used."""
        storage = self._storages.get(address_of(tensor))
        return storage is not None and storage.whole is not None

    def is_unusable(self, tensor: torch.Tensor) -> bool:
        return address_of(tensor) in self._unusable

    def mark_unusable(self, tensor: torch.Tensor) -> None:
        """It depends on a parameter, and the graph cannot express it. Harmless unless it is used."""
        if address := address_of(tensor):
            self._unusable[address] = tensor

    def name(self, name: str, tensor: torch.Tensor) -> None:
        """Send this constant under the user's name for it, if it is used unchanged."""
        self._named[address_of(tensor), _view(tensor)] = name, tensor.clone()

    def define(self, tensor: torch.Tensor, value: Value) -> None:
        """`tensor` is a new result, or a view of a known one."""
        if address := address_of(tensor):
            view, value = _view(tensor), value.broadcast(tensor.shape)
            self._storages.setdefault(address, _Storage(tensor, {}, (view, value))).views[view] = value

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        if not (address := address_of(tensor)):
            return
        if tensor.nbytes == tensor.untyped_storage().nbytes():
            self._storages.pop(address, None)
            self.define(tensor, value)
            return
        view, value = _view(tensor), value.broadcast(tensor.shape)
        storage = self._storages.setdefault(address, _Storage(tensor, {}, None))
        self._buffer(storage).write(view.places(), value)
        storage.whole, storage.views = None, {view: value}

    def read(self, tensor: torch.Tensor) -> Value:
        storage, view = self._storages.get(address_of(tensor)), _view(tensor)
        if storage is None:
            return self._constant(tensor)
        if view not in storage.views:
            storage.views[view] = self._buffer(storage).read(view.places(), lambda: tensor.numpy(force=True))
        return storage.views[view]

    def _constant(self, tensor: torch.Tensor) -> Value:
        compact = unexpanded(tensor.detach())
        array = (compact.float() if compact.dtype == torch.bfloat16 else compact).numpy(force=True)
        name, original = self._named.get((address_of(tensor), _view(tensor)), ("", tensor))
        if name and np.array_equal(array, original.numpy(), equal_nan=True):
            if name not in self._inputs:
                self._inputs[name] = self._graph.data(name, array)
            return self._inputs[name]
        if array.size > 1 and array.dtype.kind == "f" and (array == array.flat[0]).all():
            array = array.flat[0]  # an expanded scalar that torch has since written out in full
        return self._graph.value(np.asarray(array)).broadcast(tensor.shape)

    def _buffer(self, storage: _Storage) -> _Buffer:
        if storage.buffer is None:
            size = storage.holder.untyped_storage().nbytes() // storage.holder.element_size()
            storage.buffer = _Buffer(self._graph, size)
            if storage.whole:
                view, value = storage.whole
                storage.buffer.write(view.places(), value)
        return storage.buffer
