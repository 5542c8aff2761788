"""Evaluates a graph with torch, in float64: to fold data, and to turn draws into named values."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from mixwell_kernels.compiler.graph import VIEWS, Node, ancestors
from mixwell_kernels.compiler.operations import OPERATIONS
from mixwell_kernels.compiler.recurrence import Recurrence

_PASS_ELEMENTS = 1 << 25


def _widest(nodes: list[Node]) -> int:
    sizes = (
        _widest(node.attributes[0].body) if node.op == "recurrence" else node.size
        for node in nodes
        if node.varies and node.op not in VIEWS
    )
    return max(1, max(sizes, default=1))


def _apply(node: Node, inputs: list[Any]) -> Any:
    if node.op == "recurrence":
        return _histories(node.attributes[0], inputs)
    if node.op == "history":
        return inputs[0][node.attributes[0]]
    return OPERATIONS[node.op].torch(*inputs, *node.attributes)


def _histories(loop: Recurrence, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    (steps, reverse), count = (loop.time.steps, loop.time.reverse), len(loop.carries)
    states, sequences = inputs[:count], inputs[count : count + len(loop.entries)]
    values = dict(zip(loop.captured, inputs[count + len(sequences) :], strict=True))
    histories = [x.new_empty(max(map(len, inputs)), steps + 1, *x.shape[1:]) for x in states]
    for turn in range(steps + 1):
        row = steps - turn if reverse else turn
        for history, state in zip(histories, states, strict=True):
            history[:, row] = state
        if turn < steps:
            values.update(zip(loop.carries, states, strict=True))
            values.update(zip(loop.entries, (x[:, row - reverse] for x in sequences), strict=True))
            for node in loop.body:
                values[node] = _apply(node, [values[x] for x in node.inputs])
            states = [values[node] for node in loop.following]
    return histories


class Interpreter:
    """Remembers what depends on data alone. Values have one leading axis, of length 1 or of points."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._folded: dict[Node, torch.Tensor] = {}

    def fold(self, node: Node) -> torch.Tensor:
        """The value of a node that depends on no parameter."""
        if node not in self._folded:
            self._folded[node] = self._run([node], None)[0]
        return self._folded[node][0]

    def evaluate(self, nodes: Sequence[Node], positions: torch.Tensor) -> list[torch.Tensor]:
        """Each node at each row of `positions`, in their dtype. Works in passes of bounded memory."""
        needed = ancestors(nodes)
        for node in needed:
            for source in node.inputs if node.varies else ():
                if not source.varies:
                    self.fold(source)
        widest = _widest(needed)
        rows = max(1, _PASS_ELEMENTS // widest)
        results = [positions.new_empty(len(positions), *node.shape) for node in nodes]
        for start in range(0, len(positions), rows):
            for result, value in zip(results, self._run(nodes, positions[start : start + rows]), strict=True):
                result[start : start + rows] = value
        return results

    def _run(self, roots: Sequence[Node], positions: torch.Tensor | None) -> list[torch.Tensor]:
        needed = ancestors(roots, known=self._folded)
        uses = Counter(source for node in needed if node not in self._folded for source in node.inputs)
        uses.update(roots)
        values: dict[Node, torch.Tensor] = {}
        for node in needed:
            if node in self._folded:
                values[node] = self._folded[node]
            elif not node.inputs:
                values[node] = self._leaf(node, positions)
            else:
                values[node] = _apply(node, [values[x] for x in node.inputs])
                for source in node.inputs:
                    uses[source] -= 1
                    if not uses[source]:
                        del values[source]
        return [values[node] for node in roots]

    def _leaf(self, node: Node, positions: torch.Tensor | None) -> torch.Tensor:
        first = node.attributes[0]
        if node.op == "constant":
            return torch.full((1,), first, dtype=torch.float64, device=self._device)
        if node.op == "data":
            return node.graph.data[first].to(self._device)[None]
        assert positions is not None
        return positions[:, first : first + node.size].double().reshape(len(positions), *node.shape)
