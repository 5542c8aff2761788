"""Indexing by a scan's step, as in `table[:, label]`. torch would read such an index as a Python number."""

from typing import Any

import torch


def is_scalar_index(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and not index.ndim and index.dtype in (torch.int32, torch.int64)


def _axes(index: Any) -> int:
    if isinstance(index, torch.Tensor) and index.dtype == torch.bool:
        return index.ndim
    return int(index is not None and index is not Ellipsis)


def get_item(x: torch.Tensor, key: tuple[Any, ...]) -> torch.Tensor:
    axis = 0
    for index in key:
        if is_scalar_index(index):
            x = x.index_select(axis, torch.where(index < 0, index + x.shape[axis], index)[None])
        axis += x.ndim - sum(map(_axes, key)) if index is Ellipsis else _axes(index)
    return x[tuple(0 if is_scalar_index(index) else index for index in key)]


def set_item(x: torch.Tensor, key: tuple[Any, ...], values: Any) -> None:
    places = get_item(torch.arange(x.numel()).reshape(x.shape), key)
    spread = torch.as_tensor(values, dtype=x.dtype).expand(places.shape)
    x.copy_(x.flatten().index_put((places.flatten(),), spread.flatten()).reshape(x.shape))
