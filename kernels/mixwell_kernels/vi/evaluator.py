"""A compiled density as a fit calls it: on device tensors, or for small batches, from the host."""

import torch
from threadpoolctl import ThreadpoolController

from mixwell_kernels.density.fused.density import CompiledDensity
from mixwell_kernels.density.points import (
    Pause,
    PointDensity,
    no_pause,
    rows_between_pauses,
)
from mixwell_kernels.vi.family import Array

_UNPINNED_ELEMENTS = 2048  # so few that pinned memory would cost more to get than it saves


def keep_numpy_to_one_thread() -> None:
    """A fit's matrices are small, and NumPy's idle threads would spin on the cores that torch's need.

    Call it before other threads load libraries: it walks the loader's list under the loader's lock.
    """
    pools = ThreadpoolController()
    pools.select(filepath=[pool["filepath"] for pool in pools.info() if "numpy" in pool["filepath"]]).limit(
        limits=1
    )


class Evaluator:
    """Evaluates in launches of up to `rows` points, and calls `pause` before each."""

    def __init__(self, compiled: PointDensity) -> None:
        self.compiled, self.device, self.dim = compiled, compiled.backend.device, compiled.density.dim
        self.pause: Pause = no_pause
        self.rows = rows_between_pauses(compiled)

    def __call__(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        results = []
        for begin in range(0, len(points), self.rows):
            self.pause()
            results.append(self.compiled.evaluate(points[begin : begin + self.rows]))
        if len(results) == 1:
            return results[0]
        return torch.cat([values for values, _ in results]), torch.cat([slopes for _, slopes in results])

    def to_device(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)


class RoundTrip:
    """Write `points`, call `evaluate`, and read `values` and `slopes`: one launch between two copies."""

    def __init__(self, evaluator: Evaluator, count: int) -> None:
        assert isinstance(evaluator.compiled, CompiledDensity)
        self._launch = evaluator.compiled.launch
        self._evaluator, self._count, dim = evaluator, count, evaluator.dim
        self._mirrored, size = evaluator.device.type == "cuda", count * dim
        pinned = self._mirrored and size > _UNPINNED_ELEMENTS
        host = torch.empty(2 * size + count, dtype=torch.float64, pin_memory=pinned)
        device = torch.empty_like(host, device=evaluator.device) if self._mirrored else host
        array = host.numpy()
        self.points, self.slopes = array[: 2 * size].reshape(2, count, dim)
        self.values = array[2 * size :]
        self._host, self._device = (
            memory.split_with_sizes([size, size + count]) for memory in (host, device)
        )
        self._gradients, self._values = self._device[1].split_with_sizes([size, count])

    def evaluate(self) -> None:
        self._evaluator.pause()
        count = self._count
        if self._mirrored:
            self._device[0].copy_(self._host[0], non_blocking=True)
        self._launch(
            "evaluate",
            count,
            positions=self._device[0],
            values=self._values,
            gradients=self._gradients,
            points=count,
        )
        if self._mirrored:
            self._host[1].copy_(self._device[1])
