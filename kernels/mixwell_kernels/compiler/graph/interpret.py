"""Evaluates a graph with torch, in float64: to fold data, and to turn draws into named values."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from mixwell_kernels.compiler.graph.nodes import OPERATIONS, Node, ancestors
from mixwell_kernels.compiler.graph.op import VIEWS, Op
from mixwell_kernels.runtime import host_memory

_PASS_ELEMENTS = 1 << 25
_ELEMENT_BYTES = 16  # a value, and one temporary of the operation that makes it
_NO_COPY = VIEWS - {Op.RESHAPE}


def _widest(nodes: list[Node]) -> int:
    """The most elements that one node holds for one point."""
    sizes = (
        _widest(node.attributes[0].body) if node.op is Op.RECURRENCE else node.size
        for node in nodes
        if node.varies and node.op not in VIEWS
    )
    return max(1, max(sizes, default=1))


class DependsOnSetError(Exception):
    """A decision for all data sets asked for a value that differs between them."""


class Interpreter:
    """Remembers what depends on data alone. Values have one leading axis, of length 1 or of points.

    `given` has the values of data that differ between data sets, which then take the place of points.
    """

    def __init__(self, device: torch.device, given: Mapping[Node, torch.Tensor] | None = None) -> None:
        self._device = device
        self._folded: dict[Node, torch.Tensor] = dict(given or {})
        self.folded_bytes = 0

    def fold(self, node: Node) -> torch.Tensor:
        """The value of a node that depends on no parameter."""
        if node.per_set:
            raise DependsOnSetError
        return self.fold_each(node)[0]

    def fold_each(self, node: Node) -> torch.Tensor:
        if node not in self._folded:
            self._folded[node] = self._run([node], None)[0]
            self.folded_bytes += (
                0 if node.op in VIEWS and node.inputs[0] in self._folded else 8 * node.core.size
            )
        return self._folded[node]

    def evaluate_sets(
        self, nodes: Sequence[Node], positions: torch.Tensor, most: int = 0
    ) -> list[torch.Tensor]:
        """As `evaluate`, at positions shaped (sets, points, dim). `most` limits the points of a pass."""
        flat, needed = positions.flatten(0, 1), ancestors(nodes)
        read = [
            x for x in {*nodes, *(x for node in needed if node.varies for x in node.inputs)} if not x.varies
        ]
        rows = max(1, _PASS_ELEMENTS // max(_widest(needed), *(x.size for x in read if x.per_set), 1))
        rows, results = min(rows, most or rows), [flat.new_empty(len(flat), *node.shape) for node in nodes]
        for start in range(0, len(flat), rows):
            sets = torch.arange(start, min(start + rows, len(flat)), device=flat.device) // positions.shape[1]
            own = Interpreter(self._device, {x: self.fold_each(x)[sets if x.per_set else ...] for x in read})
            for result, value in zip(results, own._run(nodes, flat[start : start + rows]), strict=True):
                result[start : start + rows] = value
        return [result.unflatten(0, positions.shape[:2]) for result in results]

    def evaluate(self, nodes: Sequence[Node], positions: torch.Tensor) -> list[torch.Tensor]:
        """Each node at each row of `positions`, in their dtype. Works in passes of bounded memory."""
        needed = ancestors(nodes)
        for node in needed:
            for source in node.inputs if node.varies else ():
                if not source.varies:
                    self.fold(source)
        rows = max(1, _PASS_ELEMENTS // _widest(needed))
        results = [positions.new_empty(len(positions), *node.shape) for node in nodes]
        for start in range(0, len(positions), rows):
            for result, value in zip(results, self._run(nodes, positions[start : start + rows]), strict=True):
                result[start : start + rows] = value
        return results

    def evaluate_with(
        self, nodes: Sequence[Node], positions: torch.Tensor, replaced: Mapping[Node, torch.Tensor]
    ) -> list[torch.Tensor]:
        """At a few points, with other values for some nodes. Data of many sets are those in the graph."""
        return Interpreter(self._device, replaced)._run(nodes, positions)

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
                inputs = [values[x] for x in node.inputs]
                self._require_memory(node, inputs)
                values[node] = OPERATIONS[node.op].torch_form(*inputs, *node.attributes)
                del inputs
                for source in node.inputs:
                    uses[source] -= 1
                    if not uses[source]:
                        del values[source]
        return [values[node] for node in roots]

    def _require_memory(self, node: Node, inputs: list[torch.Tensor]) -> None:
        """A GPU's allocator raises an error by itself. On the host, the process would be killed."""
        points = max(x.shape[0] if isinstance(x, torch.Tensor) else 1 for x in inputs)
        size = _ELEMENT_BYTES * node.size * points
        if size <= host_memory.ALWAYS_FITS or self._device.type != "cpu" or node.op in _NO_COPY:
            return
        if node.op is not Op.RESHAPE or not inputs[0].is_contiguous():
            place = f" ({node.source})" if node.source else ""
            remedy = "use fewer draws, or less data" if node.varies else "use less data"
            host_memory.require(size, f"computing the model's {node.op} of shape {node.shape}{place}", remedy)

    def _leaf(self, node: Node, positions: torch.Tensor | None) -> torch.Tensor:
        if node.literal is not None:
            return torch.full((1,), node.literal, dtype=torch.float64, device=self._device)
        if node.op is Op.DATA:
            return node.tensor.to(self._device)[None]
        if node.op is Op.TUNED:
            return torch.full((1, *node.shape), node.attributes[1], dtype=torch.float64, device=self._device)
        assert positions is not None
        return positions.narrow(1, node.offset, node.size).double().reshape(len(positions), *node.shape)
