"""The inputs of a batch."""

import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.density.probe import Probe
from mixwell_kernels.density.spec import TargetSpec


def _digest(text: str, arrays: Iterable[NDArray[Any]]) -> bytes:
    digest = hashlib.blake2b(text.encode(), digest_size=16)
    for array in arrays:
        digest.update(np.ascontiguousarray(array, np.float64).ravel().data)
    return digest.digest()


def _seed(batch_seed: int, data: Iterable[NDArray[Any]]) -> int:
    return int.from_bytes(_digest(str(batch_seed), data)[:8], "little") >> 1


def seeds_of(stacked: Sequence[torch.Tensor], batch_seed: int) -> list[int]:
    """`DataSet.seed` of many sets, from their data along a leading axis. It gives up the GIL far less."""
    rows = torch.cat([x.reshape(len(x), x[0].numel()) for x in stacked], 1).numpy()
    return [_seed(batch_seed, [row]) for row in rows]


@dataclass(frozen=True, eq=False)
class Group:
    """Data sets that share a graph. It holds the first one's data.

    Sets with fewer rows than `capacity` come padded, and the graph masks the padding.
    """

    spec: TargetSpec
    per_set: tuple[str, ...] = ()  # the names of the data that differ
    capacity: int = 0
    row_axes: dict[str, int] = field(default_factory=dict)  # the padded axis of variables and likelihoods
    probe: Probe | None = None
    warnings: list[str] = field(default_factory=list)  # the front end's

    @functools.cached_property
    def digest(self) -> bytes:
        """Of what its compiled form depends on."""
        shared = [x.numpy() for name, x in self.spec.tensors.items() if name not in self.per_set]
        fields = {name: x for name, x in self.spec.fields.items() if name != "start"}
        return _digest(json.dumps([self.spec.kind, fields, self.per_set]), shared)


@dataclass(frozen=True, eq=False)
class DataSet:
    group: Group
    probed: Group  # whose probe stands for this group's
    data: dict[str, torch.Tensor]  # those of `group.per_set`
    rows: int = 0  # before padding
    start: torch.Tensor | None = None  # in place of the graph's

    @property
    def spec(self) -> TargetSpec:
        spec = self.group.spec
        start = {} if self.start is None else {"start": self.start.tolist()}
        return replace(spec, fields=spec.fields | start, tensors=spec.tensors | self.data)

    def seed(self, batch_seed: int) -> int:
        """It follows from the data, and not from their place. With one seed, all sets would err alike."""
        return _seed(batch_seed, (x.numpy() for x in (self.data or self.group.spec.tensors).values()))

    def shape_of(self, name: str, padded: tuple[int, ...]) -> list[int]:
        shape = list(padded)
        if name in self.group.row_axes:
            shape[self.group.row_axes[name]] -= self.group.capacity - self.rows
        return shape
