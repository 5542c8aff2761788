"""Which tensors depend on a parameter, and their values in the graph.

Tensors are known by their memory and layout, not by identity, so a write through one view is seen
through all others.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell.modeling.graph import Graph, Value

Layout = tuple[tuple[int, ...], tuple[int, ...], int]
_MAX_RUNS = 1024


def _layout(tensor: torch.Tensor) -> Layout:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def address_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.numel() and tensor.layout == torch.strided else 0


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """With length 1 on each axis that only repeats."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def _cells(cells: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """A writable view of the entries that a layout covers."""
    shape, strides, offset = layout
    return np.lib.stride_tricks.as_strided(cells[offset:], shape, [step * cells.itemsize for step in strides])


@dataclass
class _Storage:
    holder: torch.Tensor  # keeps the address from being reused
    views: dict[Layout, Value]
    origin: tuple[Layout, Value] | None  # a tensor that covers the storage, while it has one
    # Made on demand: for each cell, which of `sources` holds its value, and where. Source -1 is the
    # holder's own number.
    sources: list[Value] = field(default_factory=list)
    source: NDArray[np.int64] | None = None
    place: NDArray[np.int64] | None = None

    def assign(self, layout: Layout, value: Value) -> None:
        source, place = self.cells()
        _cells(source, layout)[...] = len(self.sources)
        _cells(place, layout)[...] = np.arange(value.size).reshape(value.shape)
        self.sources.append(value.reshape([value.size]))

    def cells(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        if self.source is None or self.place is None:
            size = self.holder.untyped_storage().nbytes() // self.holder.element_size()
            self.source, self.place = np.full(size, -1), np.arange(size)
            if self.origin:
                self.assign(*self.origin)
        return self.source, self.place


class Memory:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._storages: dict[int, _Storage] = {}
        self._named: dict[tuple[int, Layout], tuple[str, torch.Tensor]] = {}
        self._inputs: dict[str, Value] = {}
        self._unusable: dict[int, torch.Tensor] = {}

    def varies(self, tensor: Any) -> bool:
        if not isinstance(tensor, torch.Tensor):
            return False
        return (address := address_of(tensor)) in self._storages or address in self._unusable

    def is_known_view(self, tensor: torch.Tensor) -> bool:
        """False after a partial write, when views are better read cell by cell as they are used."""
        storage = self._storages.get(address_of(tensor))
        return storage is not None and storage.origin is not None

    def is_unusable(self, tensor: torch.Tensor) -> bool:
        return address_of(tensor) in self._unusable

    def mark_unusable(self, tensor: torch.Tensor) -> None:
        """It depends on a parameter, and the graph cannot express it. Harmless unless it is used."""
        if address := address_of(tensor):
            self._unusable[address] = tensor

    def name(self, name: str, tensor: torch.Tensor) -> None:
        """Send this constant under the user's name for it, if it is used unchanged."""
        self._named[address_of(tensor), _layout(tensor)] = name, tensor.clone()

    def define(self, tensor: torch.Tensor, value: Value) -> None:
        """`tensor` is a new result, or a view of a known one."""
        if address := address_of(tensor):
            layout, value = _layout(tensor), value.broadcast(tensor.shape)
            self._storages.setdefault(address, _Storage(tensor, {}, (layout, value))).views[layout] = value

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        if not (address := address_of(tensor)):
            return
        if tensor.nbytes == tensor.untyped_storage().nbytes():
            self._storages.pop(address, None)
            self.define(tensor, value)
            return
        layout, value = _layout(tensor), value.broadcast(tensor.shape)
        storage = self._storages.setdefault(address, _Storage(tensor, {}, None))
        storage.assign(layout, value)
        storage.origin, storage.views = None, {layout: value}

    def read(self, tensor: torch.Tensor) -> Value:
        storage, layout = self._storages.get(address_of(tensor)), _layout(tensor)
        if storage is None:
            return self._constant(tensor)
        if layout not in storage.views:
            storage.views[layout] = self._assemble(storage, tensor)
        return storage.views[layout]

    def _constant(self, tensor: torch.Tensor) -> Value:
        compact = unexpanded(tensor.detach())
        array = (compact.float() if compact.dtype == torch.bfloat16 else compact).numpy(force=True)
        name, original = self._named.get((address_of(tensor), _layout(tensor)), ("", tensor))
        if name and np.array_equal(array, original.numpy(), equal_nan=True):
            if name not in self._inputs:
                self._inputs[name] = self._graph.data(name, array)
            return self._inputs[name]
        if array.size > 1 and array.dtype.kind == "f" and (array == array.flat[0]).all():
            array = array.flat[0]  # an expanded scalar that torch has since written out in full
        return self._graph.value(np.asarray(array)).broadcast(tensor.shape)

    def _assemble(self, storage: _Storage, tensor: torch.Tensor) -> Value:
        graph, layout = self._graph, _layout(tensor)
        source, place = (_cells(cells, layout).flatten() for cells in storage.cells())
        sources = dict(enumerate(storage.sources))
        if (untouched := source < 0).any():
            sources[-1] = graph.value(tensor.numpy(force=True).flatten()[untouched])
            place[untouched] = np.arange(untouched.sum())
        starts = np.flatnonzero(np.r_[True, (np.diff(source) != 0) | (np.diff(place) != 1)])
        used = np.unique(source)
        if len(starts) <= min(_MAX_RUNS, 2 * len(used) + 2):
            lengths = np.diff(starts, append=len(source)).tolist()
            runs = [
                sources[source[s]].narrow(0, int(place[s]), n) for s, n in zip(starts, lengths, strict=True)
            ]
            return graph.concat(runs).reshape(tensor.shape)
        offsets = np.cumsum([0] + [sources[each].size for each in used])
        whole = graph.concat([sources[each] for each in used])
        return whole.take(offsets[np.searchsorted(used, source)] + place).reshape(tensor.shape)
