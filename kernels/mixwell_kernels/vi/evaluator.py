"""A compiled density as a fit calls it: on device tensors, or for small batches, from the host."""

import torch
from threadpoolctl import ThreadpoolController

from mixwell_kernels.density.base import Density
from mixwell_kernels.errors import CheckCancelled, never_cancelled
from mixwell_kernels.vi.family import Array

_UNPINNED_ELEMENTS = 2048  # so few that pinned memory would cost more to get than it saves


def keep_numpy_to_one_thread() -> None:
    """A fit's matrices are small, and NumPy's idle threads would spin on the cores that torch's need.

    Call it before other threads load libraries: it walks the loader's list under the loader's lock.
    """
    pools = ThreadpoolController()
    paths = [pool["filepath"] for pool in pools.info() if "numpy" in pool["filepath"]]
    pools.select(filepath=paths).limit(limits=1)


class Evaluator:
    """Evaluates in launches of up to `rows` points, and calls `check_cancelled` before each."""

    def __init__(self, density: Density) -> None:
        self.density, self.device, self.dim = density, density.backend.device, density.target.dim
        self.check_cancelled: CheckCancelled = never_cancelled
        self.rows = density.points_between_checks

    def __call__(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        results = []
        for begin in range(0, len(points), self.rows):
            self.check_cancelled()
            results.append(self.density.evaluate(points[begin : begin + self.rows]))
        if len(results) == 1:
            return results[0]
        return torch.cat([values for values, _ in results]), torch.cat([slopes for _, slopes in results])

    def to_device(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


class RoundTrip:
    """Write `points`, call `evaluate`, and read `values` and `slopes`: one launch between two copies."""

    def __init__(self, evaluator: Evaluator, count: int) -> None:
        self._evaluator, dim = evaluator, evaluator.dim
        self._mirrored, size = evaluator.device.type == "cuda", count * dim
        pinned = self._mirrored and size > _UNPINNED_ELEMENTS
        host = torch.empty(2 * size + count, dtype=torch.float64, pin_memory=pinned)
        device = torch.empty_like(host, device=evaluator.device) if self._mirrored else host
        array = host.numpy()
        self.points, self.slopes = array[: 2 * size].reshape(2, count, dim)
        self.values = array[2 * size :]
        self._host, self._device = (x.split_with_sizes([size, size + count]) for x in (host, device))
        gradients, values = self._device[1].split_with_sizes([size, count])
        self._tensors = self._device[0].view(count, dim), values, gradients.view(count, dim)

    def evaluate(self) -> None:
        self._evaluator.check_cancelled()
        if self._mirrored:
            self._device[0].copy_(self._host[0], non_blocking=True)
        self._evaluator.density.evaluate_into(*self._tensors)
        if self._mirrored:
            self._host[1].copy_(self._device[1])
