"""What a stretch of transitions gives back."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

# The fields of CommonStatistics in transition.cuh, under ArviZ's names, with the types that clients get.
STATISTICS = {
    "lp": torch.float64,
    "energy": torch.float64,
    "acceptance_rate": torch.float32,
    "step_size": torch.float32,
    "n_steps": torch.int32,
    "tree_depth": torch.uint8,
    "diverging": torch.bool,
}
_EXTRA_TYPES = {"step_halvings": torch.uint8}  # a sampler's other statistics are float64
COLUMN = {name: column for column, name in enumerate(STATISTICS)}
TRACE_BYTES = 256 << 20  # of kept draws, in one trace

T = TypeVar("T")


@dataclass(frozen=True)
class Trace:
    """Counts cover every transition, kept or not. Tensors are (chains, kept, ...), or None.

    An empty trace lets the caller check for cancellation while a long transition goes on.
    """

    iterations: int = 0
    steps: int = 0
    divergences: int = 0
    max_depth_hits: int = 0
    draws: torch.Tensor | None = None
    statistics: torch.Tensor | None = None  # STATISTICS, then the sampler's extra ones
    gradients: torch.Tensor | None = None  # whitened; kept only while the step size is tuned
    failed_solves: int = 0  # of differential equations


def join_traces(traces: Sequence[Trace], side_by_side: bool = False) -> Trace:
    """Of the same chains one after another, or `side_by_side`, of other chains over the same iterations."""

    def joined(parts: list[torch.Tensor | None]) -> torch.Tensor | None:
        kept = [part for part in parts if part is not None]
        return torch.cat(kept, 0 if side_by_side else 1) if kept else None

    return Trace(
        traces[0].iterations if side_by_side else sum(trace.iterations for trace in traces),
        sum(trace.steps for trace in traces),
        sum(trace.divergences for trace in traces),
        sum(trace.max_depth_hits for trace in traces),
        joined([trace.draws for trace in traces]),
        joined([trace.statistics for trace in traces]),
        joined([trace.gradients for trace in traces]),
        sum(trace.failed_solves for trace in traces),
    )


def with_empty_traces(work: Generator[None, None, T]) -> Generator[Trace, None, T]:
    """For work that pauses between launches, and moves no chain."""
    try:
        while True:
            next(work)
            yield Trace()
    except StopIteration as stop:
        return stop.value


def split_statistics(statistics: torch.Tensor, extra: Sequence[str]) -> dict[str, torch.Tensor]:
    dtypes = STATISTICS | {name: _EXTRA_TYPES.get(name, torch.float64) for name in extra}
    return {name: statistics[..., column].to(dtype) for column, (name, dtype) in enumerate(dtypes.items())}
