"""A model's shape, and Python's view of the layouts in layout.cuh, which says what each field means."""

import enum
import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.checks import check_range
from mixwell_kernels.errors import LimitError
from mixwell_kernels.gaussians.parameters import DIAGONAL_TYPES, Mixture, check_covariance_type
from mixwell_kernels.mixture import limits
from mixwell_kernels.mixture.rows import Indices

_PINNED_BYTES = 4 << 20  # torch never gives pinned memory back
# Every record has a covariance of its own. These pick out of a fit's what a `Mixture` stores.
_STORED_COVARIANCES: dict[str, tuple[Any, ...]] = {
    "full": (),
    "tied": (0,),
    "diag": (),
    "spherical": (slice(None), 0),
}


class Status(enum.IntEnum):
    RUNNING = 0
    CLOSING = 1
    DONE = 2
    IMPRECISE = 3
    SINGULAR = 4
    ASYMMETRIC = 5
    OVERFLOWED = 6


class Control(enum.IntEnum):
    """The columns of a tensor of controls."""

    STATUS = 0
    ITERATION = 1
    CONVERGED = 2
    RECENTRED = 3
    LOG_LIKELIHOOD = 4
    PEAK_OFFSET = 5
    MOMENTUM_STEPS = 6


class Chunk(NamedTuple):
    fit: Indices
    first_row: Indices
    rows: Indices


@functools.cache
def record_fields(dim: int, matrix: int) -> dict[str, range]:
    """Where each field of a Component lies in its record. A test compares this with the compiled struct."""
    lengths = dict.fromkeys(("weight", "peak", "faults", "bound"), 1)
    lengths |= dict.fromkeys(("mean", "centre", "floored"), dim)
    lengths |= dict.fromkeys(("covariance", "whitener"), matrix)
    ends = itertools.accumulate(lengths.values())
    return {name: range(end - lengths[name], end) for name, end in zip(lengths, ends, strict=True)}


@dataclass(frozen=True)
class Shape:
    """Refuses a model that is past a limit."""

    components: int
    dim: int
    covariance_type: str

    def __post_init__(self) -> None:
        check_covariance_type(self.covariance_type)
        check_range("n_components", self.components, 1, limits.MAX_COMPONENTS)
        limit = limits.MAX_DIAGONAL_DIM if self.diagonal else limits.MAX_DENSE_DIM
        check_range(f"the number of columns (for {self.covariance_type} covariances)", self.dim, 1, limit)
        for name, size, limit in (
            ("n_components + columns", self.components + self.dim, limits.MAX_DIM_PLUS_COMPONENTS),
            ("n_components * columns**2", self.components * self.matrix, limits.MAX_COVARIANCE_ENTRIES),
        ):
            if size > limit:
                remedy = "use fewer components or columns"
                raise LimitError(f"{name} is {size:,}, past the limit of {limit:,}; {remedy}")

    @classmethod
    def of(cls, mixture: Mixture) -> "Shape":
        return cls(mixture.components, mixture.dim, mixture.covariance_type)

    @property
    def diagonal(self) -> bool:
        return self.covariance_type in DIAGONAL_TYPES

    @property
    def matrix(self) -> int:
        """The entries of one stored covariance."""
        return self.dim if self.diagonal else self.dim**2

    @property
    def record(self) -> int:
        """The length of one component's record."""
        return record_fields(self.dim, self.matrix)["whitener"].stop

    @property
    def statistics(self) -> int:
        """The length of one fit's sufficient statistics."""
        seconds = self.dim if self.diagonal else self.dim * (self.dim + 1) // 2
        return self.components * (1 + self.dim + seconds) + 1

    @property
    def row_cost(self) -> int:
        """Roughly, the arithmetic instructions that an iteration spends on one row."""
        return self.components * (20 + self.dim * (7 if self.diagonal else self.dim + 6))

    @property
    def free_parameters(self) -> int:
        count, dim = self.components, self.dim
        triangle = dim * (dim + 1) // 2
        covariances = {"full": count * triangle, "tied": triangle, "diag": count * dim, "spherical": count}
        return count - 1 + count * dim + covariances[self.covariance_type]


@dataclass(frozen=True, eq=False)
class Records:
    """Float64 component records, (fits, components, record), with views of their fields."""

    shape: Shape
    values: torch.Tensor

    @classmethod
    def zeros(cls, shape: Shape, fits: int, device: torch.device) -> "Records":
        values = torch.zeros(fits, shape.components, shape.record, dtype=torch.float64, device=device)
        return cls(shape, values)

    @classmethod
    def on_host(cls, mixture: Mixture, device: torch.device) -> "Records":
        """One fit's. Small ones are pinned, so that they go to `device` and back without a wait."""
        shape = Shape.of(mixture)
        pinned = device.type == "cuda" and 8 * shape.components * shape.record <= _PINNED_BYTES
        size = 1, shape.components, shape.record
        records = cls(shape, torch.empty(size, dtype=torch.float64, device="cpu", pin_memory=pinned))
        records.assign(mixture)
        return records

    @classmethod
    def of(cls, mixture: Mixture, fits: int, device: torch.device) -> "Records":
        one = cls.on_host(mixture, device).to(device)
        return one if fits == 1 else cls(one.shape, one.values.repeat(fits, 1, 1))

    def assign(self, mixture: Mixture) -> None:
        """Make one fit's records on the host those of a mixture of their shape."""
        shape = self.shape
        self.values.numpy().fill(0)
        for name, x in (
            ("weight", mixture.weights),
            ("mean", mixture.means),
            ("covariance", mixture.covariances),
        ):
            rows = 1 if name == "covariance" and shape.covariance_type == "tied" else shape.components
            self.host_field(name)[:] = x.numpy().reshape(rows, -1)

    def host_field(self, name: str) -> NDArray[np.float64]:
        """A view of one fit's records on the host, (components, length). NumPy is quicker than torch here."""
        places = record_fields(self.shape.dim, self.shape.matrix)[name]
        return self.values.numpy()[0, :, places.start : places.stop]

    def host_mixture(self) -> Mixture:
        """The same as `mixtures()[0]`, for one fit's records on the host."""
        shape, covariances = self.shape, self.host_field("covariance")
        if not shape.diagonal:
            covariances = covariances.reshape(-1, shape.dim, shape.dim)
        covariances = covariances[_STORED_COVARIANCES[shape.covariance_type]]
        fields = self.host_field("weight")[:, 0], self.host_field("mean"), covariances
        weights, means, stored = (torch.from_numpy(field.copy()) for field in fields)
        return Mixture(weights, means, stored, shape.covariance_type)

    def _field(self, name: str) -> torch.Tensor:
        places = record_fields(self.shape.dim, self.shape.matrix)[name]
        return self.values.narrow(2, places.start, len(places))

    @property
    def weights(self) -> torch.Tensor:
        return self.values.select(2, record_fields(self.shape.dim, self.shape.matrix)["weight"].start)

    @property
    def means(self) -> torch.Tensor:
        return self._field("mean")

    @property
    def floored(self) -> torch.Tensor:
        return self._field("floored")

    @property
    def covariances(self) -> torch.Tensor:
        """One for each component, whatever the type: (fits, components, dim), and dim again if dense."""
        flat = self._field("covariance")
        return flat if self.shape.diagonal else flat.unflatten(2, (self.shape.dim, self.shape.dim))

    def to(self, device: torch.device | str, copy: bool = False) -> "Records":
        return Records(self.shape, self.values.to(device, copy=copy))

    def mixtures(self) -> list[Mixture]:
        """The kernels have checked these parameters already."""
        kind = self.shape.covariance_type
        covariances = self.covariances[:, *_STORED_COVARIANCES[kind]]
        fields = (
            field.clone(memory_format=torch.contiguous_format).cpu().unbind()
            for field in (self.weights, self.means, covariances)
        )
        return [Mixture(weights, means, cov, kind) for weights, means, cov in zip(*fields, strict=True)]
