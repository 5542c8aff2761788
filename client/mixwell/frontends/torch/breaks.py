"""Finds the times at which a flow jumps or bends, for SciPy's solve. The server finds its own in the graph.

A *switch* is an operation that sorts a number into cells: a comparison, `abs` and `maximum` into two, and
`floor` and `%` into one for each whole number. The flow is smooth for as long as no switch changes its cell.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_OF_A_DIFFERENCE = {"lt", "le", "gt", "ge", "maximum", "minimum", "fmax", "fmin"}
_OF_BOUNDS = {"clamp", "clamp_min", "clamp_max", "hardtanh"}
_OF_A_SIGN = {"abs", "sign", "sgn", "relu", "heaviside"}
_OF_A_QUOTIENT = {"remainder", "fmod", "floor_divide"}
_ROUNDING_SHIFTS = {"floor": 0.0, "ceil": 0.0, "trunc": 0.0, "frac": 0.0, "round": 0.5}
MARGIN = 1e-12  # a share of the largest time, by which rounding may move a break


class _Switches(NamedTuple):
    """The elements of all switches, in the order in which the flow computes them."""

    numbers: NDArray[np.float64]
    cells: NDArray[np.float64]
    are_floors: NDArray[np.bool_]


class _Watcher(TorchDispatchMode):
    """Notes the switches that depend on this time."""

    def __init__(self, time: torch.Tensor) -> None:
        super().__init__()
        self._of_time = {time.untyped_storage().data_ptr(): time}  # holding a tensor keeps its address taken
        self.is_read = False
        self.found: list[tuple[torch.Tensor, bool]] = []  # each with whether it is a floor

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first call imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = (x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
        if not any(x.untyped_storage().data_ptr() in self._of_time for x in tensors):
            return func(*args, **kwargs)
        self.is_read = True
        self.found += _switches_of(func.overloadpacket.__name__.removesuffix("_"), args, kwargs)
        result = func(*args, **kwargs)
        made = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self._of_time |= {x.untyped_storage().data_ptr(): x for x in made}
        return result


def _switches_of(name: str, args: Any, kwargs: dict[str, Any]) -> list[tuple[torch.Tensor, bool]]:
    def operand(place: int) -> torch.Tensor:
        return torch.as_tensor(args[place], dtype=torch.float64).clone()

    if name in _OF_A_DIFFERENCE:
        return [(operand(0) - operand(1), False)]
    if name in _OF_BOUNDS:
        return [(operand(0) - operand(at), False) for at in range(1, len(args)) if args[at] is not None]
    if name in _OF_A_SIGN:
        return [(operand(0), False)]
    if name in _OF_A_QUOTIENT or kwargs.get("rounding_mode"):
        return [(operand(0) / operand(1), True)]
    if name in _ROUNDING_SHIFTS:
        return [(operand(0) + _ROUNDING_SHIFTS[name], True)]
    if name == "_to_copy" and not kwargs.get("dtype", torch.float64).is_floating_point:
        return [(operand(0), True)]
    if name in ("searchsorted", "bucketize"):
        edges, values = (operand(0), operand(1)) if name == "searchsorted" else (operand(1), operand(0))
        return [(values[..., None] - (edges if edges.ndim == 1 else edges[..., None, :]), False)]
    return []


class Breaks:
    """Of `flow`, a function of the time alone. Its times are counted from `start`."""

    def __init__(self, flow: Callable[[torch.Tensor], Any], start: torch.Tensor) -> None:
        self._flow, self._start = flow, start.detach()
        self.reads_time = self._watched(0.0).is_read

    def _watched(self, elapsed: float) -> _Watcher:
        with torch.no_grad(), _Watcher(time := self._start + elapsed) as watcher:
            self._flow(time)
        return watcher

    def _at(self, elapsed: float) -> _Switches:
        found = self._watched(elapsed).found
        numbers = np.concatenate([np.zeros(0), *(x.numpy(force=True).ravel() for x, _ in found)])
        are_floors = np.repeat(
            np.array([is_floor for _, is_floor in found], bool), [x.numel() for x, _ in found]
        )
        return _Switches(
            numbers, np.nan_to_num(np.where(are_floors, np.floor(numbers), numbers > 0)), are_floors
        )

    def before(self, end: float, margin: float, most: int) -> list[float]:
        """If all switches have the same cells at both ends of an interval, it holds no break.

        That is so for numbers that are linear in time between the breaks of earlier switches. Others, as in
        `sin(t) > 0`, may hide an even number of breaks. The search ends once it has found `most`.
        """
        found: list[float] = []
        pending = [(margin, self._at(margin), end - margin, self._at(end - margin))]
        while pending and len(found) < most:
            low, first, high, last = pending.pop()
            if high <= low or first.cells.shape != last.cells.shape or (first.cells == last.cells).all():
                continue
            place = int(np.argmax(first.cells != last.cells))
            edge = np.ceil((first.cells[place] + last.cells[place]) / 2) if first.are_floors[place] else 0.0
            share = (edge - first.numbers[place]) / (last.numbers[place] - first.numbers[place])
            # The first guess is right for a linear number. Any other is found by halving.
            for time in low + (high - low) * (share if 0 <= share <= 1 else 0.5), (low + high) / 2:
                left, right = self._at(time - margin), self._at(time + margin)
                if not np.array_equal(left.cells, right.cells):
                    found.append(float(time))
                    break
            pending += [(time + margin, right, high, last), (low, first, time - margin, left)]
        return found
