"""The saved form of a resource that holds a target."""

from typing import Any

import torch

from mixwell_kernels.mcmc.recipe import Recipe
from mixwell_server.resources.resource import Snapshot

_PREFIX = "target/"


def save_recipe(recipe: Recipe, fields: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Snapshot:
    """The target, with copies of the resource's own fields and tensors."""
    saved = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    saved |= {_PREFIX + name: tensor for name, tensor in recipe.tensors.items()}
    return Snapshot(fields | {"target": {"kind": recipe.kind, "fields": recipe.fields}}, saved)


def load_recipe(snapshot: Snapshot, device: torch.device) -> tuple[Recipe, dict[str, torch.Tensor]]:
    """The target, and the resource's own tensors on the device."""
    target, own = {}, {}
    for name, tensor in snapshot.tensors.items():
        if name.startswith(_PREFIX):
            target[name.removeprefix(_PREFIX)] = tensor
        else:
            own[name] = tensor.to(device, copy=True)
    return Recipe(tensors=target, **snapshot.fields["target"]), own
