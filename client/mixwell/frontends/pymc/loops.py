"""PyTensor's Scan. A state with taps becomes one carry for each earlier step that it reaches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mixwell.frontends.pymc.scalars import unsupported
from mixwell.modeling.indexing import narrow
from mixwell.modeling.tensors import Tensor, concat, known, lift, reshape, stack

if TYPE_CHECKING:
    from mixwell.frontends.pymc.translate import Translator


def run_scan(translator: "Translator", node: Any, inputs: list[Tensor]) -> list[Tensor]:
    op, info, graph = node.op, node.op.info, translator.graph
    if info.as_while or not known(inputs[0]):
        raise unsupported("scan with until", "Give the scan a fixed number of steps")
    if info.n_mit_mot:
        raise unsupported("the gradient of a scan", "Write the derivative as a scan of its own")
    steps, taps = int(inputs[0]), [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    buffers, depths = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)], [-min(each) for each in taps]
    sequences = [narrow(x, 0, 0, steps) for x in op.outer_seqs(inputs)]
    traced = len(taps) + info.n_nit_sot

    def step(carries: list[Any], entries: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
        remaining = iter(carries)
        histories = [[next(remaining) for _ in range(depth)] for depth in depths]
        tapped = [history[tap] for history, each in zip(histories, taps, strict=True) for tap in each]
        results = translator.call(op, [*entries, *tapped, *remaining, *op.outer_non_seqs(inputs)])
        shifted = [x for history, new in zip(histories, results, strict=False) for x in (*history[1:], new)]
        return shifted + results[traced:], results[:traced]

    def graph_step(carries: list[Any], entries: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
        following, outputs = step(carries, entries)
        return _lifted(graph, following), _lifted(graph, outputs)

    state = [_row(x, at) for x, depth in zip(buffers, depths, strict=True) for at in range(depth)]
    state += op.outer_untraced_sit_sot(inputs)
    if steps and known(*inputs):
        rows = []
        for at in range(steps):
            state, outputs = step(state, [_row(x, at) for x in sequences])
            rows.append(outputs)
        stacked = [stack(column) for column in zip(*rows, strict=True)]
    else:
        state, stacked = graph.scan(graph_step, _lifted(graph, state), _lifted(graph, sequences), steps)
    for place, (buffer, depth) in enumerate(zip(buffers, depths, strict=True)):
        stacked[place] = concat([narrow(buffer, 0, 0, depth), stacked[place]], 0)
    lengths = [x.shape[0] for x in buffers] + [int(n) for n in op.outer_nitsot(inputs)]
    return [*map(_fitted, stacked, lengths), *state[sum(depths) :]]


def _lifted(graph: Any, tensors: Sequence[Tensor]) -> list[Any]:
    return [lift(graph, x) for x in tensors]


def _row(x: Tensor, at: int) -> Tensor:
    return reshape(narrow(x, 0, at, at + 1), x.shape[1:])


def _fitted(rows: Tensor, length: int) -> Tensor:
    """A buffer that is too short keeps the last rows."""
    if length > (count := rows.shape[0]):
        return concat([rows, np.zeros((length - count, *rows.shape[1:]))], 0)
    return narrow(rows, 0, count - length, count)
