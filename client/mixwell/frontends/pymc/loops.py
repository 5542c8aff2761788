"""PyTensor's Scan. A state with taps becomes one carry for each earlier step that it reaches."""

from collections.abc import Callable
from typing import Any

from mixwell.frontends.pymc.scalars import unsupported
from mixwell.modeling.discrete.tables import without_loop
from mixwell.modeling.graph import Graph
from mixwell.modeling.indexing import narrow, pad, select
from mixwell.modeling.tensors import Tensor, concat, known, scan, stack


def run_scan(
    graph: Graph, op: Any, inputs: list[Tensor], body: Callable[[list[Tensor]], list[Tensor]]
) -> list[Tensor]:
    """`body` translates the graph inside `op`."""
    info = op.info
    if info.as_while or not known(inputs[0]):
        raise unsupported("scan with until", "Give the scan a fixed number of steps")
    if info.n_mit_mot:
        raise unsupported("the gradient of a scan", "Write the derivative as a scan of its own")
    steps, taps = int(inputs[0]), [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    buffers, depths = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)], [-min(each) for each in taps]
    sequences = [narrow(x, 0, 0, steps) for x in op.outer_seqs(inputs)]
    traced = len(taps) + info.n_nit_sot  # the outputs that are kept for every step

    def step(carries: list[Any], entries: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
        remaining = iter(carries)
        histories = [[next(remaining) for _ in range(depth)] for depth in depths]
        tapped = [history[tap] for history, each in zip(histories, taps, strict=True) for tap in each]
        results = body([*entries, *tapped, *remaining, *op.outer_non_seqs(inputs)])
        shifted = [x for history, new in zip(histories, results, strict=False) for x in (*history[1:], new)]
        return shifted + results[traced:], results[:traced]

    state = [select(x, 0, at) for x, depth in zip(buffers, depths, strict=True) for at in range(depth)]
    state += op.outer_untraced_sit_sot(inputs)
    if steps and known(*inputs):
        rows = []
        for at in range(steps):
            state, outputs = step(state, [select(x, 0, at) for x in sequences])
            rows.append(outputs)
        stacked = [stack(column) for column in zip(*rows, strict=True)]
    else:
        state, stacked = scan(graph, step, state, sequences, steps)
        stacked = list(map(without_loop, stacked))
    for place, (buffer, depth) in enumerate(zip(buffers, depths, strict=True)):
        stacked[place] = concat([narrow(buffer, 0, 0, depth), stacked[place]], 0)
    lengths = [x.shape[0] for x in buffers] + [int(n) for n in op.outer_nitsot(inputs)]
    return [*map(_fitted, stacked, lengths), *state[sum(depths) :]]


def _fitted(rows: Tensor, length: int) -> Tensor:
    """A buffer that is too short keeps the last rows."""
    if length > (count := rows.shape[0]):
        return pad(rows, 0, 0, length - count, 0.0)
    return narrow(rows, 0, count - length, count)
