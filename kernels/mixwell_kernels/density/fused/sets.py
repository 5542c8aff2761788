"""A fused density over many data sets of one shape."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from mixwell_kernels.compiler import Interpreter, Node
from mixwell_kernels.density.base import KernelSpec
from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.density.target import Target
from mixwell_kernels.runtime import Backend


class SetDensity(FusedDensity):
    """Points and chains come set by set, equally many for each."""

    has_sets = True

    def __init__(
        self,
        target: Target,
        backend: Backend,
        team: int,
        dtype: torch.dtype,
        data: Mapping[Node, torch.Tensor],
    ) -> None:
        """`data` are float64, with a leading axis of data sets."""
        super().__init__(target, backend, team, dtype)
        self.data, self.sets = data, len(next(iter(data.values())))

    def share_tables(self, other: "SetDensity") -> None:
        """With the same data in another precision, if its code is the same."""
        if self._code is other._code:
            self._on_device = other._on_device

    @functools.cached_property
    def _on_device(self) -> list[torch.Tensor]:
        assert self._code.tables is not None
        self.require_memory(
            2 * self.sets * self._code.table_bytes, "the data sets", "use fewer rows", share=0.5
        )
        tables = self._code.tables.pack_sets(Interpreter(torch.device("cpu"), self.data), self.sets)
        return [table.to(self.backend.device) for table in tables]

    @functools.cached_property
    def _tables(self) -> dict[str, Any]:
        constants, indices = self._on_device
        strides = {"constants_stride": constants.shape[1], "indices_stride": indices.shape[1]}
        return {"constants": constants.to(self.dtype), "indices": indices, **strides}

    def tune(self, values: torch.Tensor | None) -> None:
        """A row for each data set. Any rows after those are ignored."""
        assert values is not None
        self._tables["constants"][:, : values.shape[1]] = values[: self.sets]

    def launch(self, kernel: KernelSpec, items: int, extra_shared: int = 0, /, **arguments: Any) -> None:
        super().launch(kernel, items, extra_shared, set_size=items // self.sets, **arguments)

    def evaluate_into(self, positions: torch.Tensor, values: torch.Tensor, gradients: torch.Tensor) -> None:
        tensors = {"positions": positions, "values": values, "gradients": gradients}
        self.launch(self.evaluate_kernel, len(positions), points=len(positions), **tensors)
