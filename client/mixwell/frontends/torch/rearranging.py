"""ATen's operators that move elements about, as graph nodes, and indexing by a scan's step.

A rule takes a `Call`, then ATen's own arguments, with tensors as they are. An index reaches the graph as
places, so that new data of the same shapes compile nothing.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from mixwell.frontends.torch import arithmetic
from mixwell.frontends.torch.memory import Memory
from mixwell.modeling import indexing
from mixwell.modeling.elementwise import cast
from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, flatten, stack

aten = torch.ops.aten
_INTEGERS = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Call:
    """One call that is being recorded."""

    graph: Graph
    memory: Memory
    value: Callable[[Any], Value]
    result: Any  # what torch returns for it
    indices_vary: bool  # in a scan's step or a flow, or if the data are symbolic
    in_flow: bool  # where the time or the state may choose an entry of a table

    def in_graph(self, index: Any) -> bool:
        """Whether an index is a value of the graph. The server checks that only data decide it."""
        return self.indices_vary and self.memory.varies(index) and index.dtype in _INTEGERS

    def fixed(self, index: Any) -> Any:
        """An index or a mask, which must not depend on a parameter."""
        if self.memory.varies(index):
            raise Unsupported("its index or mask depends on a parameter; choose with torch.where instead")
        return index

    def index(self, index: torch.Tensor | None) -> Tensor:
        """As an entry of a NumPy key."""
        if index is None:
            return slice(None)
        return self.value(index) if self.in_graph(index) else self.fixed(index).numpy()

    def places(self, x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Value:
        """Of `x[indices]`."""
        key = [self.index(index) for index in indices]
        key = [entry != 0 if getattr(entry, "dtype", None) == np.uint8 else entry for entry in key]  # a mask
        return indexing.numpy_places(self.graph, x.shape, key)

    def gathered_places(self, x: torch.Tensor, dim: int, index: torch.Tensor) -> Value:
        """Of `x.gather(dim, index)`."""
        key = list(np.indices(index.shape or (1,), sparse=True))
        key[dim] = self.index(index)
        return indexing.numpy_places(self.graph, x.shape or (1,), key)


def _copies(operator: Any, sources: Sequence[int], call: Call, *args: Any, **kwargs: Any) -> Value:
    """For an operator that only copies elements of the arguments numbered `sources`, or fills in zeros."""
    values, given = [call.value(args[number]) for number in sources], list(args)
    for number, places in zip(sources, indexing.pool_places([x.shape for x in values]), strict=True):
        given[number] = torch.from_numpy(places)
    places = operator(*tree_map(call.fixed, given), **kwargs).numpy()
    if operator in (aten.take, aten.flip, aten.roll, aten.repeat):  # these never fill
        return indexing.read_at(values[0], places - 1)
    return indexing.read_at(indexing.pool(values), places)


def _kind(dtype: torch.dtype) -> str:
    return "f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i"


def _copy(call: Call, x: torch.Tensor, *_: Any, **__: Any) -> Value:
    """Also a cast, to the result's dtype."""
    return cast(call.value(x), _kind(x.dtype), _kind(call.result.dtype))


def _reshape(call: Call, x: torch.Tensor, *_: Any) -> Value:
    if call.result.dtype != x.dtype:
        raise Unsupported("convert with .to(dtype)")
    return call.value(x).reshape(call.result.shape)


def _transpose(call: Call, x: torch.Tensor, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return call.value(x).transpose(order)


def _select(call: Call, x: torch.Tensor, dim: int, index: int) -> Value:
    return call.value(x).narrow(dim, index % x.shape[dim], 1).reshape(call.result.shape)


def _slice(call: Call, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return call.value(x).sliced(dim, slice(start, end, step))


def _split(call: Call, x: torch.Tensor, _: Any, dim: int = 0) -> list[Value]:
    ends = np.cumsum([0, *(piece.shape[dim] for piece in call.result)]).tolist()
    return [call.value(x).sliced(dim, slice(*pair)) for pair in itertools.pairwise(ends)]


def _unbind(call: Call, x: torch.Tensor, dim: int = 0) -> list[Value]:
    return [call.value(x).narrow(dim, at, 1) for at in range(x.shape[dim])]


def _cat(call: Call, pieces: Sequence[torch.Tensor], dim: int = 0) -> Value:
    return call.graph.concat([call.value(piece) for piece in pieces if piece.numel()], dim)


def _take(call: Call, x: torch.Tensor, dim: int, index: torch.Tensor) -> Value:
    value = call.value(x)
    if not x.ndim:
        return value
    places = indexing.nonnegative(call.index(index), x.shape[dim])
    if call.in_flow and call.in_graph(index):
        return indexing.read_along(value, flatten(places), dim % x.ndim)
    return value.take(places, dim)


def _index(call: Call, x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in _INTEGERS:
        return _take(call, x, *given[0])
    return indexing.read_at(call.value(x), call.places(x, indices))


def _gather(call: Call, x: torch.Tensor, dim: int, index: torch.Tensor, sparse_grad: bool = False) -> Value:
    return indexing.read_at(call.value(x), call.gathered_places(x, dim, index))


def _index_put(
    call: Call, x: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False
) -> Value:
    mask = indices[0] if len(indices) == 1 and indices[0].dtype == torch.bool else None
    if mask is not None and values.numel() == 1 and not accumulate:
        condition = call.value(mask).reshape((*mask.shape, *[1] * (x.ndim - mask.ndim)))
        return condition.where(call.value(values).reshape(()), call.value(x))
    if accumulate:
        return call.value(x) + indexing.sums_at(x.shape, call.places(x, indices), call.value(values))
    if any(map(call.in_graph, indices)):
        if call.graph.symbolic and any(call.in_graph(index) and index.numel() > 1 for index in indices):
            raise Unsupported("which of two updates at one place stays depends on the data")
        return indexing.set_at(call.value(x), call.places(x, indices), call.value(values))
    return _copies(aten.index_put, [0, 2], call, x, indices, values)


def _index_add(
    call: Call, x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, alpha: float = 1
) -> Value:
    groups = flatten(call.graph.value(indexing.nonnegative(call.index(index), x.shape[dim])))
    return call.value(x) + call.value(source).group_sums(groups, x.shape[dim], dim) * alpha


def _scatter_add(call: Call, x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> Value:
    addends = call.value(source)
    for axis, length in enumerate(index.shape):
        addends = addends.narrow(axis, 0, length)
    return call.value(x) + indexing.sums_at(x.shape, call.gathered_places(x, dim, index), addends)


def _scatter(
    call: Call, x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, reduce: Any = None
) -> Value:
    if reduce:
        raise Unsupported("use scatter_add")
    source = source if isinstance(source, torch.Tensor) else x.new_full(index.shape, source)
    return _copies(aten.scatter, [0, 3], call, x, dim, index, source)


def _pad(call: Call, x: torch.Tensor, pad: Sequence[int], value: float = 0) -> Value:
    padded = call.value(x)
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - back
        kept = padded.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        padded = indexing.pad(kept, axis, before, after, call.value(value))
    return padded


def _block_diagonal(call: Call, blocks: Sequence[torch.Tensor]) -> Value:
    rows, before = [], 0
    for block in map(torch.atleast_2d, blocks):
        rows.append(_pad(call, block, (before, call.result.shape[1] - before - block.shape[1])))
        before += block.shape[1]
    return call.graph.concat(rows)


def _triangle(operator: Any, call: Call, x: torch.Tensor, diagonal: int = 0) -> Value:
    inside = operator(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal)
    return call.value(inside).where(call.value(x), 0)


def _class_loss(call: Call, x: torch.Tensor, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    if weight is not None or (not call.in_graph(target) and (call.fixed(target) == ignored).any()):
        raise Unsupported("leave out weight and ignore_index, and weigh the terms yourself")
    if call.graph.symbolic and call.in_graph(target):  # a label that torch would ignore must not wrap around
        call.graph.require("the check that a class label is at least 0", call.value(target) >= 0)
    losses = -_gather(call, x, -1, target[..., None])
    return losses if reduction == 0 else arithmetic.RULES["mean" if reduction == 1 else "sum"](losses), None


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["clone", "_to_copy", "alias", "detach", "lift_fresh", "lift_fresh_copy"], _copy),
    **dict.fromkeys(["view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"], _reshape),
    **{
        name: functools.partial(_copies, getattr(aten, name), [0])
        for name in ["take", "flip", "roll", "repeat", "diag_embed", "masked_select"]
    },
    "copy": lambda call, x, source, *_: _copy(call, source).broadcast(x.shape),
    "fill": lambda call, x, value: call.value(value).broadcast(x.shape),
    "zero": lambda call, x: call.value(0).broadcast(x.shape),
    "expand": lambda call, x, *_, **__: call.value(x).broadcast(call.result.shape),
    "permute": lambda call, x, order: call.value(x).transpose(order),
    "transpose": _transpose,
    "t": _transpose,
    "select": _select,
    "slice": _slice,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": _unbind,
    "cat": _cat,
    "stack": lambda call, pieces, dim=0: stack([call.value(x) for x in pieces], dim % call.result.ndim),
    "index": _index,
    "gather": _gather,
    "index_select": _take,
    "embedding": lambda call, x, index, *_: _take(call, x, 0, index),
    "masked_scatter": functools.partial(_copies, aten.masked_scatter, [0, 2]),
    "index_copy": functools.partial(_copies, aten.index_copy, [0, 3]),
    "index_put": _index_put,
    "index_add": _index_add,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "constant_pad_nd": _pad,
    "block_diag": _block_diagonal,
    "tril": functools.partial(_triangle, torch.tril),
    "triu": functools.partial(_triangle, torch.triu),
    "diagonal_copy": lambda call, x, *args, **kwargs: call.value(x.diagonal(*args, **kwargs)),
    "trace": lambda call, x: call.value(x.diagonal()).sum(),
    "nll_loss_forward": _class_loss,
}


def is_scalar_index(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and not index.ndim and index.dtype in _INTEGERS


def _axes_indexed(index: Any) -> int:
    if isinstance(index, torch.Tensor) and index.dtype == torch.bool:
        return index.ndim
    return int(index is not None and index is not Ellipsis)


def get_item(x: torch.Tensor, key: tuple[Any, ...]) -> torch.Tensor:
    """Indexes by a scan's step, as in `table[:, label]`. torch would read that index as a Python number."""
    axis = 0
    for index in key:
        if is_scalar_index(index):
            x = x.index_select(axis, torch.where(index < 0, index + x.shape[axis], index)[None])
        axis += x.ndim - sum(map(_axes_indexed, key)) if index is Ellipsis else _axes_indexed(index)
    return x[tuple(0 if is_scalar_index(index) else index for index in key)]


def set_item(x: torch.Tensor, key: tuple[Any, ...], values: Any) -> None:
    places = get_item(torch.arange(x.numel()).reshape(x.shape), key)
    spread = torch.as_tensor(values, dtype=x.dtype).expand(places.shape)
    x.copy_(x.flatten().index_put((places.flatten(),), spread.flatten()).reshape(x.shape))
