"""A variational autoencoder."""

from typing import Self

import torch

from mixwell_kernels import VaeWeights
from mixwell_server.resources.resource import Resource, Snapshot


class Vae(Resource):
    """Its weights live on the device. No call changes them, so readers take no lock."""

    kind = "vae"

    def __init__(self, weights: VaeWeights) -> None:
        super().__init__()
        self.weights = weights

    def snapshot(self) -> Snapshot:
        return Snapshot(
            {}, {key: value.to("cpu", copy=True) for key, value in self.weights.state_dict().items()}
        )

    @classmethod
    def restore(cls, snapshot: Snapshot, device: torch.device) -> Self:
        return cls(VaeWeights.of(snapshot.tensors, device))
