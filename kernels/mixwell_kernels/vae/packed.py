"""A VAE's training state, and the padded copy of it that the training kernels change in place."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from mixwell_kernels.vae.weights import Layer, VaeWeights

Tensor = torch.Tensor
Sizes = tuple[int, int, int]
LAYERS = ("encoder", "heads", "decoder", "output")


@dataclass(frozen=True, eq=False)
class TrainingState:
    """A VAE between epochs. Training makes new states, and never changes one."""

    weights: VaeWeights
    # Adam's two moments for each of LAYERS, (2, outputs, inputs + 1) with the bias last. Empty until trained.
    moments: tuple[Tensor, ...] = ()
    steps: int = 0
    epochs: int = 0


def width(size: int) -> int:
    """The columns of an activation: its values, a one for the next layer's bias, and zeros."""
    return size // 4 * 4 + 4


def layer_shapes(sizes: Sizes) -> list[tuple[int, int]]:
    """The padded (outputs, inputs) of each of LAYERS."""
    inputs, hidden, latent = map(width, sizes)
    return [(hidden, inputs), (2 * latent, hidden), (hidden, latent), (inputs, hidden)]


class Packed:
    """Each of `layers` is (3, outputs, inputs), padded: the weights with their bias, then the two moments."""

    def __init__(self, state: TrainingState) -> None:
        self.sizes, shapes = state.weights.sizes, layer_shapes(state.weights.sizes)
        counts = [3 * outputs * inputs for outputs, inputs in shapes]
        self.values = state.weights.encoder.weight.new_zeros(sum(counts))
        self.layers = [
            part.view(3, *shape) for part, shape in zip(self.values.split(counts), shapes, strict=True)
        ]
        self._unpadded = list(self._views())
        for index, view in enumerate(self._unpadded):
            layer, (_, parts, outputs, inputs) = getattr(state.weights, LAYERS[index]), view.shape
            view[0, :, :, :-1] = layer.weight.view(parts, outputs, -1)
            view[0, :, :, -1] = layer.bias.view(parts, outputs)
            if state.moments:
                view[1:] = state.moments[index].view(2, parts, outputs, inputs)

    def state(self, steps: int, epochs: int) -> TrainingState:
        layers = [Layer(_copy(view[0, ..., :-1], 0), _copy(view[0, ..., -1], 0)) for view in self._unpadded]
        moments = tuple(_copy(view[1:], 1) for view in self._unpadded)
        return TrainingState(VaeWeights(*layers), moments, steps, epochs)

    def _views(self) -> Iterator[Tensor]:
        """Each layer as (3, parts, outputs, inputs + 1). The heads have two parts, each padded."""
        inputs, hidden, latent = self.sizes
        shapes = (1, hidden, inputs), (2, latent, hidden), (1, hidden, latent), (1, inputs, hidden)
        for layer, (parts, fan_out, fan_in) in zip(self.layers, shapes, strict=True):
            yield layer.unflatten(1, (parts, -1))[:, :, :fan_out, : fan_in + 1]


def _copy(view: Tensor, parts_axis: int) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format).flatten(parts_axis, parts_axis + 1)
