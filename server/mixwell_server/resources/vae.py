"""A variational autoencoder."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import torch

from mixwell_kernels import VaeWeights
from mixwell_kernels.vae.step import LAYERS, TrainingState
from mixwell_kernels.vae.training import Epoch
from mixwell_kernels.vae.weights import KEYS
from mixwell_server.cluster.pool import Hardware
from mixwell_server.resources.resource import Resource
from mixwell_server.store.forms import COPIED_TENSOR, DEVICE_TENSOR, HOST_TENSOR, JSON, Items, Via


def history_table(history: Sequence[Epoch]) -> torch.Tensor:
    """(epochs, 2): the training ELBO, and the validation ELBO or NaN."""
    rows = [(e.elbo, math.nan if e.validation_elbo is None else e.validation_elbo) for e in history]
    return torch.tensor(rows, dtype=torch.float64).reshape(-1, 2)


def _epochs(table: torch.Tensor) -> list[Epoch]:
    return [Epoch(own, None if math.isnan(held_out) else held_out) for own, held_out in table.tolist()]


_WEIGHTS = Via(Items(dict.fromkeys(KEYS, COPIED_TENSOR)), lambda weights: map(weights.state_dict().get, KEYS))


class Vae(Resource):
    """Its state lives on the device. Training replaces that whole, so readers take no lock."""

    kind = "vae"
    form: ClassVar = {
        "state.weights": _WEIGHTS,
        "state.moments": Items({f"moments.{layer}": DEVICE_TENSOR for layer in LAYERS}),
        "state.steps": JSON,
        "history": Via(HOST_TENSOR, history_table, _epochs),
    }

    def __init__(self, state: TrainingState, history: Iterable[Epoch] = ()) -> None:
        self.state, self.history = state, list(history)

    @property
    def weights(self) -> VaeWeights:
        return self.state.weights

    def record(self, state: TrainingState, epoch: Epoch) -> None:
        self.history.append(epoch)
        self.state = state

    @classmethod
    def from_saved(cls, hardware: Hardware, weights: Any, history: Sequence[Epoch] = (), **adam: Any) -> Self:
        weights = VaeWeights.of(dict(zip(KEYS, weights, strict=True)), hardware.backend.device)
        return cls(TrainingState(weights, epochs=len(history), **adam), history)
