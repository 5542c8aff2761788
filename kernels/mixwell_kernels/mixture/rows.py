"""Checked data sets, and stacks of them that one launch can sweep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.checks import FLOAT_TYPES, check_finite, check_float, check_shape
from mixwell_kernels.errors import InputError, LimitError
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.limits import MAX_MISSING_PER_ROW
from mixwell_kernels.runtime import backend_for

SEGMENT_BYTES = 1 << 28  # of rows that stay on the host, sent to the device at a time
_SCAN_CELLS = 1 << 24
_ALWAYS_FITS_BYTES = 1 << 24
_MOST_COPIES = 64  # to the device; more tables than these are first joined on the host

Indices = NDArray[np.int64]


def fits_on(device: torch.device, size: int) -> bool:
    """Whether data of this many bytes can stay on the device, and leave room to work."""
    if device.type == "cpu" or size <= _ALWAYS_FITS_BYTES:
        return True
    return size <= 0.8 * backend_for(device).memory().available


@dataclass(frozen=True, eq=False)
class Rows:
    """One data set, on the host or a device. Build it with `of`.

    Complete rows come first, and rows of weight zero are gone.
    """

    values: torch.Tensor
    weights: torch.Tensor | None  # float64 on the host, with a mean of 1
    total_weight: float
    complete: int  # rows with no missing cell
    most_missing: int = 0  # in one row
    order: torch.Tensor | None = None  # where each row came from, if missing cells moved them

    @classmethod
    def of(
        cls,
        x: torch.Tensor,
        sample_weight: torch.Tensor | None = None,
        missing: str = "error",
        finite: bool = False,
    ) -> "Rows":
        """`missing` is "error" or "marginalize", and says what a NaN means. `finite` skips the search."""
        check_missing(missing)
        if x.ndim == 1:
            raise InputError(
                f"X has shape {tuple(x.shape)}; it must have shape (rows, columns). For one column, "
                "pass X.reshape(-1, 1)"
            )
        check_shape("X", x, "rows", "columns")
        check_float("X", x)
        x = x.detach().contiguous()
        absent = None if finite else _count_missing(x, missing)
        weights, total = None, float(len(x))
        if sample_weight is not None:
            weights = _checked_weights(sample_weight, len(x))
            if not weights.all():
                kept = weights > 0
                x, weights = x[kept.to(x.device)], weights[kept]
                absent = None if absent is None else absent[kept]
            total = float(weights.numpy().sum())
            weights = weights / (total / len(x))
        if absent is None or not absent.any():
            return cls(x, weights, total, len(x))
        order = (absent > 0).argsort(stable=True)
        weights = None if weights is None else weights[order]
        return cls(x[order.to(x.device)], weights, total, int((absent == 0).sum()), int(absent.max()), order)

    @classmethod
    def of_adjacent(cls, x: torch.Tensor, lengths: Sequence[int]) -> "list[Rows] | None":
        """Unweighted data sets that lie end to end, checked at once. None if any needs `of` to look at it."""
        if x.ndim != 2 or x.dtype not in FLOAT_TYPES or not (x.shape[1] and all(lengths) and _is_finite(x)):
            return None
        parts = x.detach().contiguous().split_with_sizes(lengths)
        return [cls(part, None, float(rows), rows) for part, rows in zip(parts, lengths, strict=True)]

    def __len__(self) -> int:
        return self.values.shape[0]

    @property
    def dim(self) -> int:
        return self.values.shape[1]

    def check_columns(self, mixture: Mixture) -> None:
        if self.dim != mixture.dim:
            raise InputError(
                f"X has {self.dim} columns, and the mixture has {mixture.dim}; pass the same columns"
            )

    def weights_or_ones(self, device: torch.device | str = "cpu") -> torch.Tensor:
        if self.weights is None:
            return torch.ones(len(self), dtype=torch.float64, device=device)
        return self.weights.to(device)

    def sample(self, size: int, seed: int) -> "Rows":
        """At most `size` rows that stand for all: one from each equal stretch of the total weight."""
        if len(self) <= size:
            return self
        places = (np.arange(size) + np.random.default_rng(seed).random(size)) * (len(self) / size)
        indices = places.astype(np.int64)
        if self.weights is not None:
            indices = np.searchsorted(self.weights.numpy().cumsum(), places, side="right")
        chosen = torch.from_numpy(indices).clamp_(max=len(self) - 1)
        values, complete = self.values[chosen.to(self.values.device)], int((chosen < self.complete).sum())
        return Rows(values, None, self.total_weight, complete, self.most_missing)


def as_floats(x: torch.Tensor) -> torch.Tensor:
    """Floats keep their precision, and everything else becomes float64."""
    return x if x.is_floating_point() else x.double()


def check_missing(missing: str) -> None:
    if missing not in ("error", "marginalize"):
        raise InputError(f"missing is {missing!r}; use 'error' or 'marginalize'")


def _checked_weights(sample_weight: torch.Tensor, rows: int) -> torch.Tensor:
    weights = sample_weight.detach().to("cpu", torch.float64).contiguous()
    check_shape("sample_weight", weights, rows)
    check_finite("sample_weight", weights)
    if weights.min() < 0:
        row = int((weights < 0).nonzero()[0])
        raise InputError(f"sample_weight[{row}] is {weights[row]:g}; weights must not be negative")
    if not 1e-300 < weights.sum() < 1e300:
        raise InputError(
            f"sample_weight sums to {weights.sum():g}; weights must not be all zero, and need a finite sum"
        )
    return weights


def _is_finite(x: torch.Tensor) -> bool:
    least, most = torch.aminmax(x)
    return -np.inf < least.item() <= most.item() < np.inf


def _count_missing(x: torch.Tensor, missing: str) -> torch.Tensor | None:
    """Each row's missing cells, on the host, or None if every cell is finite."""
    if _is_finite(x):
        return None
    step, counts = max(1, _SCAN_CELLS // x.shape[1]), []
    for first in range(0, len(x), step):
        part = x[first : first + step]
        refused = ~part.isfinite() if missing == "error" else part.isinf()
        if refused.any():
            row, column = divmod(int(refused.flatten().to(torch.uint8).argmax()), x.shape[1])
            place = f"row {first + row}, column {column}"
            if part[row, column].isinf():
                raise InputError(f"X has {part[row, column].item()} at {place}; remove or replace it")
            raise InputError(
                f"X has a missing value (NaN) at {place}; drop or fill such rows, or pass "
                "missing='marginalize' to use the cells that they have"
            )
        counts.append(part.isnan().sum(1, dtype=torch.int32).cpu())
    absent = torch.cat(counts)
    if absent.max() > MAX_MISSING_PER_ROW:
        raise LimitError(
            f"X has {int(absent.max())} missing cells in row {int(absent.argmax())}, past the limit of "
            f"{MAX_MISSING_PER_ROW} in one row; drop such rows, or the emptiest columns"
        )
    return absent


@dataclass
class _Run:
    first: torch.Tensor
    rows: int = 0


def _end_to_end(tables: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """On the device. A job's data sets mostly follow each other in one upload, and such a run is one copy."""
    runs, end = [], None
    for table in tables:
        storage, start = table.untyped_storage().data_ptr(), table.data_ptr()
        if (storage, start) != end:
            runs.append(_Run(table))
        runs[-1].rows += table.shape[0]
        end = storage, start + table.nbytes
    dim = tables[0].shape[1]
    views = [run.first.as_strided((run.rows, dim), (dim, 1)) for run in runs]
    if len(views) > _MOST_COPIES and all(view.is_cpu for view in views):
        views = [torch.cat(views)]
    moved = [view.to(device) for view in views]
    return torch.cat(moved) if len(moved) > 1 else moved[0]


@dataclass(frozen=True, eq=False)
class Stack:
    """Data sets of one width and dtype, end to end. A lone one that is too large stays on the host."""

    values: torch.Tensor
    weights: torch.Tensor | None
    firsts: Indices
    lengths: Indices
    complete: Indices
    most_missing: int
    device: torch.device
    streamed: bool

    @classmethod
    def of(cls, sets: Sequence[Rows], device: torch.device, streamed: bool | None = None) -> "Stack":
        """`streamed` decides whether a lone one stays where it is, whatever its size."""
        values, weights, lengths = sets[0].values, sets[0].weights, np.array([len(rows) for rows in sets])
        if len(sets) > 1:
            values = _end_to_end([rows.values for rows in sets], device)
            if any(rows.weights is not None for rows in sets):
                weights = torch.cat([rows.weights_or_ones() for rows in sets])
        if streamed is None:
            arriving = 0 if values.device.type == "cuda" else values.nbytes
            arriving += 0 if weights is None else weights.nbytes
            streamed = len(sets) == 1 and not fits_on(device, arriving)
        if not streamed:
            values, weights = values.to(device), None if weights is None else weights.to(device)
        complete, most_missing = np.array([r.complete for r in sets]), max(r.most_missing for r in sets)
        firsts = lengths.cumsum() - lengths
        return cls(values, weights, firsts, lengths, complete, most_missing, device, streamed)

    @property
    def least_precision(self) -> torch.dtype:
        """Of the terms with which a fit begins."""
        return torch.float64 if self.most_missing else self.values.dtype

    def segments(self) -> Iterator[slice]:
        """The rows that are on the device at one time."""
        rows = self.values.shape[0]
        step = max(1, SEGMENT_BYTES // self.values[0].nbytes) if self.streamed else rows
        return (slice(first, min(first + step, rows)) for first in range(0, rows, step))

    def on_device(self, segment: slice) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The segment's rows and their weights."""
        if not self.streamed:
            return self.values, self.weights
        weights = None if self.weights is None else self.weights[segment].to(self.device)
        return self.values[segment].to(self.device), weights
