"""One training step as twelve launches that can be replayed (see training.cu).

All but the first are a matrix product and what follows it: a ReLU, the draw, the loss or Adam's update. So
weight gradients are never stored. A small batch waits on latency, so each kernel takes its own product; for
large ones and on the CPU, a library does. The step count is on the device, so one CUDA graph serves all.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mixwell_kernels.runtime import Launch, Program, backend_for
from mixwell_kernels.vae.coding import product
from mixwell_kernels.vae.rows import RowLayout
from mixwell_kernels.vae.weights import Layer, Sizes, VaeWeights

LAYERS = ("encoder", "heads", "decoder", "output")
# Rows times parameters. Past this, cuBLAS's quicker products make up for launching them one by one.
MAX_FUSED_WORK = 1 << 29
_THREADS, _UNROLL = 256, 4
_CPU_BLOCK_VALUES = 1 << 17


@dataclass(frozen=True, eq=False)
class TrainingState:
    """A VAE between epochs. Training makes new states, and never changes one."""

    weights: VaeWeights
    # Adam's two moments for each of LAYERS, (2, outputs, inputs + 1) with the bias last. Empty until trained.
    moments: tuple[Tensor, ...] = ()
    steps: int = 0
    epochs: int = 0


def program(gpu: bool, dtype: torch.dtype, fused: bool) -> Program:
    return _layout(gpu, fused).program("vae/training.cu", dtype, FUSED=fused, UNROLL=_UNROLL)


def width(size: int) -> int:
    """The columns of an activation: its values, a one for the next layer's bias, and zeros."""
    return size // 4 * 4 + 4


def layer_shapes(sizes: Sizes) -> list[tuple[int, int]]:
    """The padded (outputs, inputs) of each of LAYERS."""
    inputs, hidden, latent = map(width, sizes)
    return [(hidden, inputs), (2 * latent, hidden), (hidden, latent), (inputs, hidden)]


def parameter_count(sizes: Sizes) -> int:
    """With the padding."""
    return sum(outputs * inputs for outputs, inputs in layer_shapes(sizes))


def row_values(sizes: Sizes) -> int:
    """A bound on the values that a step holds for each row of a batch."""
    inputs, hidden, latent = map(width, sizes)
    return 4 * inputs + 5 * hidden + 9 * latent


class Packed:
    """A padded copy of a training state, which the kernels change in place.

    Each of `layers` is (3, outputs, inputs): the weights with their bias, then the two moments.
    """

    def __init__(self, state: TrainingState) -> None:
        self.sizes, shapes = state.weights.sizes, layer_shapes(state.weights.sizes)
        counts = [3 * outputs * inputs for outputs, inputs in shapes]
        self.values = state.weights.encoder.weight.new_zeros(sum(counts))
        self.layers, self._unpadded = [], []
        for index, (name, values) in enumerate(zip(LAYERS, self.values.split(counts), strict=True)):
            self.layers.append(values.view(3, *shapes[index]))
            layer, parts = getattr(state.weights, name), 2 if name == "heads" else 1  # each part is padded
            outputs, inputs = len(layer.weight) // parts, layer.weight.shape[1] + 1
            view = self.layers[-1].unflatten(1, (parts, -1))[:, :, :outputs, :inputs]
            self._unpadded.append(view)
            view[0, :, :, :-1] = layer.weight.view(parts, outputs, -1)
            view[0, :, :, -1] = layer.bias.view(parts, outputs)
            if state.moments:
                view[1:] = state.moments[index].view(2, parts, outputs, inputs)

    def state(self, steps: int, epochs: int) -> TrainingState:
        layers = [Layer(_copy(view[0, ..., :-1], 0), _copy(view[0, ..., -1], 0)) for view in self._unpadded]
        moments = tuple(_copy(view[1:], 1) for view in self._unpadded)
        return TrainingState(VaeWeights(*layers), moments, steps, epochs)


class TrainingStep:
    """Calling it queues the next step. Fill `order` before each epoch; `losses` adds up minus the ELBOs."""

    def __init__(
        self, packed: Packed, x: Tensor, batch_size: int, learning_rate: float, seed: int, first_step: int
    ) -> None:
        backend = backend_for(x.device)
        rows, parameters = -(-batch_size // 4) * 4, parameter_count(packed.sizes)
        self.work = rows * parameters
        self.fused = backend.gpu and self.work <= MAX_FUSED_WORK
        self.order = x.new_empty(len(x), dtype=torch.int64)
        self._backend, self._program = backend, program(backend.gpu, x.dtype, self.fused)
        self._layout = _layout(backend.gpu, self.fused)

        input_dim, hidden_dim, latent_dim = packed.sizes
        inputs, hidden, latent = map(width, packed.sizes)
        # A name that starts with d_ is the loss's gradient in that value, before any ReLU.
        batch, encoded, z, decoded, kept, d_logits, d_decoded, d_heads, d_encoded = _matrices(
            x, rows, inputs, hidden, latent, hidden, 3 * latent, inputs, hidden, 2 * latent, hidden
        )
        # A column of ones meets the next layer's bias.
        batch[:, input_dim] = encoded[:, hidden_dim] = z[:, latent_dim] = decoded[:, hidden_dim] = 1
        self.losses = x.new_zeros(rows * (inputs + latent) // 4, dtype=torch.float64)
        recon, kl = self.losses.split([rows * inputs // 4, rows * latent // 4])
        largest = max(inputs, hidden, 2 * latent)
        self._sums = None if self.fused else x.new_empty(max(rows * largest, parameters))
        self._shared = {
            "shares": x.new_empty(rows),
            "rates": x.new_empty(2),
            "clock": x.new_full((1,), first_step, dtype=torch.int64),
        }

        gather = backend.kernel(self._program, "gather").bind(
            self._row_blocks(rows, inputs), self._layout.threads, x=x, order=self.order, out=batch, rows=rows,
            width=inputs, length=input_dim, count=len(x), batch_size=batch_size, first_step=first_step,
            learning_rate=learning_rate, **self._shared,
        )  # fmt: skip
        self._actions: list[Any] = [gather]
        self._seed, stage, (encoder, heads, decoder, output) = seed, self._add, packed.layers
        stage("activate", batch, encoder[0], hidden_dim, encoded)
        stage("draw", encoded, heads[0], latent_dim, z, kept, kl)
        stage("activate", z, decoder[0], hidden_dim, decoded)
        stage("score", decoded, output[0], input_dim, d_logits, batch, recon)
        # A layer is updated once the gradient has gone back through it.
        stage("activate_backward", d_logits, output[0].T, hidden_dim, d_decoded, decoded)
        stage("update", d_logits.T, decoded.T, hidden_dim + 1, output[0], output[1:])
        stage("draw_backward", d_decoded, decoder[0].T, latent_dim, d_heads, kept)
        stage("update", d_decoded.T, z.T, latent_dim + 1, decoder[0], decoder[1:])
        stage("activate_backward", d_heads, heads[0].T, hidden_dim, d_encoded, encoded)
        stage("update", d_heads.T, encoded.T, hidden_dim + 1, heads[0], heads[1:])
        stage("update", d_encoded.T, batch.T, input_dim + 1, encoder[0], encoder[1:])
        self._queue = [backend.graph(self._actions)] if self.fused else self._actions

    def __call__(self) -> None:
        for action in self._queue:
            action()

    def _add(self, name: str, left: Tensor, right: Tensor, length: int, out: Tensor, *more: Tensor) -> None:
        """A kernel on the first `length` columns of left @ right.T. `more` is its `kept` and `losses`."""
        kept, losses, *_ = *more, None, None
        (rows, depth), columns, threads = left.shape, len(right), self._layout.threads
        if self._sums is None:
            # Large squares read less; small ones fill the card.
            side = 8 if 4 * _squares(rows, length, 8) >= 3 * self._backend.processors else 4
            sums, blocks = None, _squares(rows, length, side)
            shared = threads * 16 * out.itemsize * (2 if name == "draw" else 1)
        else:
            sums, blocks = self._sums[: rows * columns].view(rows, columns), self._row_blocks(rows, columns)
            side = shared = 0
            self._actions.append(functools.partial(product, left, right, None, False, sums))
        launch: Launch = self._backend.kernel(self._program, name).bind(
            blocks, threads, shared, left=_stored(left), right=_stored(right), sums=sums, rows=rows,
            columns=columns, depth=depth, length=length, side=side, out=out, kept=kept, losses=losses,
            seed=self._seed, **self._shared,
        )  # fmt: skip
        self._actions.append(replace(launch, leaf=name == "update"))

    def _row_blocks(self, rows: int, columns: int) -> int:
        layout = self._layout
        each = layout.threads // layout.team if self._backend.gpu else max(1, _CPU_BLOCK_VALUES // columns)
        return -(-rows // each)


def _layout(gpu: bool, fused: bool) -> RowLayout:
    """A small batch is gathered by a block a row, so that all its loads are in flight at once."""
    if not gpu:
        return RowLayout(1, 1, 32, whole=False)
    return RowLayout(_THREADS if fused else 32, _THREADS, 4, whole=True)


def _matrices(like: Tensor, rows: int, *widths: int) -> list[Tensor]:
    parts = like.new_zeros(rows * sum(widths)).split([rows * columns for columns in widths])
    return [part.view(rows, -1) for part in parts]


def _squares(rows: int, columns: int, side: int) -> int:
    return -(-rows // (4 * side)) * -(-columns // (4 * side))


def _stored(matrix: Tensor) -> Tensor:
    return matrix if matrix.is_contiguous() else matrix.T


def _copy(view: Tensor, parts_axis: int) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format).flatten(parts_axis, parts_axis + 1)
