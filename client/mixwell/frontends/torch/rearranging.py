"""ATen's operators that move elements about, as graph nodes.

A rule takes a `Step`, then ATen's own arguments, with tensors as they are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from mixwell.frontends.torch.arithmetic import RULES as ARITHMETIC
from mixwell.frontends.torch.arithmetic import Unsupported, truncate
from mixwell.frontends.torch.memory import Memory
from mixwell.modeling.graph import Graph, Value

aten = torch.ops.aten


@dataclass(frozen=True)
class Step:
    """One call that is being recorded."""

    graph: Graph
    memory: Memory
    value: Callable[[Any], Value]
    result: Any  # what torch returns for it
    in_scan: bool

    def moves(self, index: Any) -> bool:
        """Whether an index changes with a scan's step. The server checks that only data decide it."""
        return self.in_scan and self.memory.varies(index) and index.dtype in (torch.int32, torch.int64)

    def positions(self, index: torch.Tensor, size: int) -> Any:
        """An index along an axis, counted from 0."""
        if not self.moves(index):
            return self.fixed(index).numpy() % size
        value = self.value(index)
        return (value < 0).where(value + size, value)

    def fixed(self, index: Any) -> Any:
        """An index or a mask, which must not depend on a parameter."""
        if self.memory.varies(index):
            raise Unsupported("its index or mask depends on a parameter; choose with torch.where instead")
        return index


def _numbered(tensor: torch.Tensor, first: int = 0) -> torch.Tensor:
    return torch.arange(first, first + tensor.numel()).reshape(tensor.shape)


def _flat(value: Value) -> Value:
    return value.reshape([value.size])


def by_numbering(operator: Any, *moved: int) -> Callable[..., Value]:
    """For any operator that only copies elements, or fills in zeros: run it on their numbers.

    `moved` gives the places of the arguments whose elements are copied.
    """

    def rule(step: Step, *args: Any, **kwargs: Any) -> Value:
        sources, numbered = [step.graph.value(0).reshape([1])], list(args)
        for place in moved:
            numbered[place] = _numbered(args[place], sum(source.size for source in sources))
            sources.append(_flat(step.value(args[place])))
        tree_map(step.fixed, numbered)
        numbers = operator(*numbered, **kwargs).numpy()
        if len(sources) == 2 and operator in (
            aten.take,
            aten.flip,
            aten.roll,
            aten.repeat,
        ):  # these never fill
            return sources[1].take(numbers - 1)
        return step.graph.concat(sources).take(numbers)

    return rule


def _copy(step: Step, x: torch.Tensor, *_: Any, **__: Any) -> Value:
    """Also a cast, to the result's dtype."""
    value, dtype = step.value(x), step.result.dtype
    if dtype == torch.bool and x.dtype != dtype:
        return value.apply("logical_and", 1)
    return truncate(value) if x.is_floating_point() and not dtype.is_floating_point else value


def _reshape(step: Step, x: torch.Tensor, *_: Any) -> Value:
    if step.result.dtype != x.dtype:
        raise Unsupported("convert with .to(dtype)")
    return step.value(x).reshape(step.result.shape)


def _transpose(step: Step, x: torch.Tensor, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return step.value(x).transpose(order)


def _select(step: Step, x: torch.Tensor, dim: int, index: int) -> Value:
    return step.value(x).narrow(dim, index % x.shape[dim], 1).reshape(step.result.shape)


def _slice(
    step: Step, x: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, stride: int = 1
) -> Value:
    chosen = range(x.shape[dim])[start:end:stride]
    value = step.value(x)
    return (
        value.narrow(dim, chosen.start, len(chosen))
        if stride == 1
        else value.take(np.array(chosen, int), dim)
    )


def _split(step: Step, x: torch.Tensor, _: Any, dim: int = 0) -> list[Value]:
    ends = np.cumsum([piece.shape[dim] for piece in step.result]).tolist()
    return [
        step.value(x).narrow(dim, end - p.shape[dim], p.shape[dim])
        for p, end in zip(step.result, ends, strict=True)
    ]


def _unbind(step: Step, x: torch.Tensor, dim: int = 0) -> list[Value]:
    return [step.value(x).narrow(dim, at, 1) for at in range(x.shape[dim])]


def _cat(step: Step, pieces: Sequence[torch.Tensor], dim: int = 0) -> Value:
    return step.graph.concat([step.value(piece) for piece in pieces if piece.numel()], dim)


def _stack(step: Step, pieces: Sequence[torch.Tensor], dim: int = 0) -> Value:
    return step.graph.concat([step.value(piece).reshape(piece.unsqueeze(dim).shape) for piece in pieces], dim)


def _take(step: Step, x: torch.Tensor, dim: int, index: torch.Tensor) -> Value:
    return step.value(x).take(step.positions(index, x.shape[dim]), dim) if x.ndim else step.value(x)


def _index(step: Step, x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in (torch.int32, torch.int64):
        return _take(step, x, *given[0])
    return _flat(step.value(x)).take(_places(step, x, aten.index, indices))


def _gather(step: Step, x: torch.Tensor, dim: int, index: torch.Tensor, sparse_grad: bool = False) -> Value:
    return _flat(step.value(x)).take(_gathered_places(step, x, dim, index))


def _gathered_places(step: Step, x: torch.Tensor, dim: int, index: torch.Tensor) -> Value:
    indices = [None] * (dim % max(x.ndim, 1)) + [index]
    return _places(step, x, lambda source, given: source.gather(dim, given[-1]), indices)


def _places(step: Step, x: torch.Tensor, read: Any, indices: Sequence[Any]) -> Value:
    """The row-major places in `x` of what `read(x, indices)` gives."""
    still = [torch.zeros_like(index) if step.moves(index) else step.fixed(index) for index in indices]
    places, axis = step.graph.value(read(_numbered(x), still).numpy()), 0
    for at, index in enumerate(indices):
        if step.moves(index):
            # Reading a tensor that counts along this axis shows where each entry of the index lands.
            counting = torch.arange(index.numel()).reshape(-1, *[1] * (x.ndim - axis - 1))
            counting = counting.expand(*x.shape[:axis], -1, *x.shape[axis + 1 :])
            landed = read(counting, [*still[:at], _numbered(index), *still[at + 1 :]]).numpy()
            moved = _flat(step.positions(index, x.shape[axis])).take(landed)
            places = places + moved * math.prod(x.shape[axis + 1 :])
        axis += index.ndim if index is not None and index.dtype == torch.bool else 1
    return places


def _sums_at(x: torch.Tensor, places: Value, addends: Value) -> Value:
    return _flat(addends.broadcast(places.shape)).group_sums(_flat(places), x.numel()).reshape(x.shape)


def _index_put(
    step: Step, x: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False
) -> Value:
    mask = indices[0] if len(indices) == 1 and indices[0].dtype == torch.bool else None
    if mask is not None and values.numel() == 1 and not accumulate:
        condition = step.value(mask).reshape((*mask.shape, *[1] * (x.ndim - mask.ndim)))
        return condition.where(step.value(values).reshape(()), step.value(x))
    if accumulate:
        return step.value(x) + _sums_at(x, _places(step, x, aten.index, indices), step.value(values))
    if any(map(step.moves, indices)):
        places = _places(step, x, aten.index, indices)
        writes = _sums_at(x, places, step.value(1))
        return writes.where(
            _sums_at(x, places, step.value(values)) / writes.apply("maximum", 1), step.value(x)
        )
    return by_numbering(aten.index_put, 0, 2)(step, x, indices, values)


def _index_add(
    step: Step, x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, alpha: float = 1
) -> Value:
    groups = _flat(step.graph.value(step.positions(index, x.shape[dim])))
    return step.value(x) + step.value(source).group_sums(groups, x.shape[dim], dim) * alpha


def _scatter_add(step: Step, x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> Value:
    addends = step.value(source)
    for axis, length in enumerate(index.shape):
        addends = addends.narrow(axis, 0, length)
    return step.value(x) + _sums_at(x, _gathered_places(step, x, dim, index), addends)


def _scatter(
    step: Step, x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, reduce: Any = None
) -> Value:
    if reduce:
        raise Unsupported("use scatter_add")
    source = source if isinstance(source, torch.Tensor) else x.new_full(index.shape, source)
    return by_numbering(aten.scatter, 0, 3)(step, x, dim, index, source)


def _pad(step: Step, x: torch.Tensor, pad: Sequence[int], value: float = 0) -> Value:
    padded = step.value(x)
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis, shape = x.ndim - 1 - back, padded.shape
        kept = padded.narrow(axis, max(-before, 0), shape[axis] + min(before, 0) + min(after, 0))
        ends = [
            step.graph.value(value).broadcast((*shape[:axis], max(n, 0), *shape[axis + 1 :]))
            for n in (before, after)
        ]
        padded = step.graph.concat([ends[0], kept, ends[1]], axis)
    return padded


def _block_diagonal(step: Step, blocks: Sequence[torch.Tensor]) -> Value:
    rows, before = [], 0
    for block in map(torch.atleast_2d, blocks):
        rows.append(_pad(step, block, (before, step.result.shape[1] - before - block.shape[1])))
        before += block.shape[1]
    return step.graph.concat(rows)


def _triangle(operator: Any) -> Callable[..., Value]:
    def rule(step: Step, x: torch.Tensor, diagonal: int = 0) -> Value:
        return step.value(operator(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal)).where(
            step.value(x), 0
        )

    return rule


def _class_loss(step: Step, x: torch.Tensor, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    if weight is not None or (not step.moves(target) and (step.fixed(target) == ignored).any()):
        raise Unsupported("leave out weight and ignore_index, and weigh the terms yourself")
    losses = -_gather(step, x, -1, target[..., None])
    return losses if reduction == 0 else ARITHMETIC["mean" if reduction == 1 else "sum"](losses), None


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["clone", "_to_copy", "alias", "detach", "lift_fresh", "lift_fresh_copy"], _copy),
    **dict.fromkeys(["view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"], _reshape),
    **{
        name: by_numbering(getattr(aten, name), 0)
        for name in ["take", "flip", "roll", "repeat", "diag_embed"]
    },
    "copy": lambda step, x, source, *_: _copy(step, source).broadcast(x.shape),
    "fill": lambda step, x, value: step.value(value).broadcast(x.shape),
    "zero": lambda step, x: step.value(0).broadcast(x.shape),
    "expand": lambda step, x, *_, **__: step.value(x).broadcast(step.result.shape),
    "permute": lambda step, x, order: step.value(x).transpose(order),
    "transpose": _transpose,
    "t": _transpose,
    "select": _select,
    "slice": _slice,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": _unbind,
    "cat": _cat,
    "stack": _stack,
    "index": _index,
    "gather": _gather,
    "index_select": _take,
    "embedding": lambda step, x, index, *_: _take(step, x, 0, index),
    "masked_select": by_numbering(aten.masked_select, 0),
    "masked_scatter": by_numbering(aten.masked_scatter, 0, 2),
    "index_copy": by_numbering(aten.index_copy, 0, 3),
    "index_put": _index_put,
    "index_add": _index_add,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "constant_pad_nd": _pad,
    "block_diag": _block_diagonal,
    "tril": _triangle(torch.tril),
    "triu": _triangle(torch.triu),
    "diagonal_copy": lambda step, x, *args, **kwargs: step.value(x.diagonal(*args, **kwargs)),
    "trace": lambda step, x: step.value(x.diagonal()).sum(),
    "nll_loss_forward": _class_loss,
}
