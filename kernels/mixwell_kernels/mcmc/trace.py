"""What one launch of the sampler gives back."""

from dataclasses import dataclass

import torch

# Per-draw statistics, under ArviZ's names, in the order in which sample.cu writes them.
STATISTICS = {
    "lp": torch.float64,
    "energy": torch.float64,
    "acceptance_rate": torch.float32,
    "step_size": torch.float32,
    "n_steps": torch.int32,
    "tree_depth": torch.uint8,
    "diverging": torch.bool,
}


@dataclass(frozen=True)
class Trace:
    """Counts cover every transition, kept or not. Tensors are (chains, kept, ...), or None."""

    iterations: int
    steps: int
    divergences: int
    cut_short: int  # trees that reached max_depth
    draws: torch.Tensor | None = None
    statistics: torch.Tensor | None = None
    gradients: torch.Tensor | None = None  # whitened
