"""`mixwell.scan`: one step recorded while a model is traced, and a plain loop at any other time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import keystr, tree_flatten_with_path

from mixwell.frontends.torch.recorder import Recorder, here
from mixwell.modeling.graph import Value

StepFunction = Callable[[Any, Any], tuple[Any, Any]]
Tensors = list[torch.Tensor]


def _is_numbers(value: Any) -> bool:
    """A list of numbers is one array; a tuple of them is several."""
    return isinstance(value, list) and bool(value) and all(isinstance(x, int | float) for x in value)


def _describe(shapes: dict[str, tuple[int, ...]]) -> str:
    return ", ".join(f"carry{path} of shape {shape}" for path, shape in shapes.items()) or "no carry"


class _Tree:
    """Tensors in tuples, lists or dicts. Any of them may be None."""

    def __init__(self, name: str, tree: Any, is_leaf: Any = None) -> None:
        leaves, self._spec = tree_flatten_with_path(tree, is_leaf)
        self._paths = [keystr(path) for path, _ in leaves]
        self.tensors: dict[str, torch.Tensor] = {}
        for path, (_, leaf) in zip(self._paths, leaves, strict=True):
            if isinstance(leaf, torch.Tensor):
                self.tensors[path] = leaf
            elif leaf is not None:
                if (array := np.asarray(leaf)).dtype.kind not in "biuf":
                    raise here().error(f"scan's {name}{path} is a {type(leaf).__name__}; use tensors")
                self.tensors[path] = torch.from_numpy(array.copy())

    def unflatten(self, tensors: Tensors) -> Any:
        by_path = dict(zip(self.tensors, tensors, strict=True))
        return self._spec.unflatten([by_path.get(path) for path in self._paths])


class _Scan:
    def __init__(self, step: StepFunction, init: Any, xs: Any, length: int | None, reverse: bool) -> None:
        self._step, self._reverse = step, bool(reverse)
        self._init, self._xs = _Tree("init", init), _Tree("xs", xs, _is_numbers)
        self._starts, self._sequences = list(self._init.tensors.values()), list(self._xs.tensors.values())
        lengths = {len(x) if x.ndim else -1 for x in self._sequences} | ({length} - {None})
        if len(lengths) != 1 or not isinstance(steps := lengths.pop(), int | np.integer) or steps < 0:
            raise here().error(
                f"scan's xs has shapes {[tuple(x.shape) for x in self._sequences]} and length is {length}; "
                "give every sequence a first axis of the same length, or pass length alone"
            )
        self._steps = int(steps)

    def _entries(self, at: int) -> Tensors:
        return [x[at] if self._steps else x.new_zeros(x.shape[1:]) for x in self._sequences]

    def _advance(self, carries: Tensors, entries: Tensors) -> tuple[Tensors, _Tree]:
        returned = self._step(self._init.unflatten(carries), self._xs.unflatten(entries))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise here().error("scan's step must return (carry, output); the output may be None")
        following = _Tree("carry", returned[0]).tensors
        had = {path: tuple(x.shape) for path, x in self._init.tensors.items()}
        got = {path: tuple(x.shape) for path, x in following.items()}
        if had != got:
            raise here().error(
                f"scan's step is given {_describe(had)}, and returns {_describe(got)}; give init the "
                "structure and shapes that the step returns"
            )
        return [following[path] for path in had], _Tree("output", returned[1])

    def run(self) -> tuple[Any, Any]:
        carries, rows = self._starts, []
        for at in range(self._steps)[:: -1 if self._reverse else 1] or [0]:
            # A step may write to what it is given.
            given = [[x.clone() for x in part] for part in (carries, self._entries(at))]
            following, output = self._advance(*given)
            carries = following if self._steps else carries
            rows.append(output.tensors)
        rows = rows[::-1] if self._reverse else rows
        stacked = [torch.stack([row[path] for row in rows])[: self._steps] for path in output.tensors]
        return self._init.unflatten(carries), output.unflatten(stacked)

    def record(self, recorder: Recorder) -> tuple[Any, Any]:
        """The results stand for all steps, but hold the numbers of the first one only."""
        outer_requirements, seen = recorder.requirements, []

        def step(carries: list[Value], entries: list[Value]) -> tuple[list[Value], list[Value]]:
            first_entries = self._entries(-1 if self._reverse else 0)
            carried = list(map(recorder.stand_in, self._starts, carries))
            following, output = self._advance(carried, list(map(recorder.stand_in, first_entries, entries)))
            seen.append((following, output, [name for name, _ in recorder.requirements.values()]))
            conditions = [condition for _, condition in recorder.requirements.values()]
            outputs = [recorder.value(x) for x in output.tensors.values()]
            return [recorder.value(x) for x in following], outputs + conditions

        recorder.graph.source = here().name
        starts, sequences = ([recorder.value(x) for x in part] for part in (self._starts, self._sequences))
        recorder.requirements, recorder.open_scans = {}, recorder.open_scans + 1
        try:
            lasts, stacked = recorder.graph.scan(step, starts, sequences, self._steps, self._reverse)
        finally:
            recorder.requirements, recorder.open_scans = outer_requirements, recorder.open_scans - 1
        ((following, output, checks),) = seen
        for name, condition in zip(checks, stacked[len(output.tensors) :], strict=True):
            recorder.requirements[condition.node] = name, condition
        carries = list(map(recorder.stand_in, following, lasts))
        outputs = list(map(recorder.stand_in, output.tensors.values(), stacked))
        return self._init.unflatten(carries), output.unflatten(outputs)


def scan(step: StepFunction, init: Any, xs: Any, length: int | None, reverse: bool) -> tuple[Any, Any]:
    loop = _Scan(step, init, xs, length, reverse)
    recorder = next((mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Recorder)), None)
    return loop.record(recorder) if recorder else loop.run()
