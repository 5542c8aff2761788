"""The inputs of a batch."""

import functools
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch

from mixwell_kernels.density.probe import Probe
from mixwell_kernels.density.spec import TargetSpec


def _digest(text: str, tensors: Iterable[torch.Tensor]) -> bytes:
    digest = hashlib.blake2b(text.encode(), digest_size=16)
    for tensor in tensors:
        digest.update(tensor.double().numpy().tobytes())
    return digest.digest()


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
        shared = [x for name, x in self.spec.tensors.items() if name not in self.per_set]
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
        digest = _digest(str(batch_seed), (self.data or self.group.spec.tensors).values())
        return int.from_bytes(digest[:8], "little") >> 1

    def shape_of(self, name: str, padded: tuple[int, ...]) -> list[int]:
        shape = list(padded)
        if name in self.group.row_axes:
            shape[self.group.row_axes[name]] -= self.group.capacity - self.rows
        return shape
