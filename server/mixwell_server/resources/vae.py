"""A variational autoencoder."""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import torch

from mixwell_kernels import VaeWeights
from mixwell_kernels.vae.packed import LAYERS, TrainingState
from mixwell_kernels.vae.training import Epoch
from mixwell_kernels.vae.weights import KEYS
from mixwell_server.resources.resource import Resource, Snapshot


def history_table(history: Sequence[Epoch]) -> torch.Tensor:
    """(epochs, 2): the training ELBO, and the validation ELBO or NaN."""
    rows = [(e.elbo, math.nan if e.validation_elbo is None else e.validation_elbo) for e in history]
    return torch.tensor(rows, dtype=torch.float64).reshape(-1, 2)


class Vae(Resource):
    """Its state lives on the device. Training replaces that whole, so readers take no lock."""

    kind = "vae"

    def __init__(self, state: TrainingState, history: Iterable[Epoch] = ()) -> None:
        super().__init__()
        self.state, self.history = state, list(history)

    @property
    def weights(self) -> VaeWeights:
        return self.state.weights

    def record(self, state: TrainingState, epoch: Epoch) -> None:
        """Take one more epoch."""
        self.history.append(epoch)
        self.state = state

    def snapshot(self) -> Snapshot:
        state = self.state
        tensors = state.weights.state_dict()
        tensors |= {f"moments.{layer}": value for layer, value in zip(LAYERS, state.moments, strict=False)}
        tensors["history"] = history_table(self.history[: state.epochs])
        return Snapshot(
            {"steps": state.steps}, {key: value.to("cpu", copy=True) for key, value in tensors.items()}
        )

    @classmethod
    def restore(cls, snapshot: Snapshot, device: torch.device) -> Self:
        tensors, steps = snapshot.tensors, snapshot.fields.get("steps", 0)
        weights = VaeWeights.of({key: tensors[key] for key in KEYS}, device)
        if not steps:
            return cls(TrainingState(weights))
        moments = tuple(tensors[f"moments.{layer}"].to(device) for layer in LAYERS)
        history = [
            Epoch(own, None if math.isnan(held) else held) for own, held in tensors["history"].tolist()
        ]
        return cls(TrainingState(weights, moments, steps, len(history)), history)
