"""The saved form of a resource that holds a target."""

from typing import Any

import torch

from mixwell_kernels.density.spec import TargetSpec
from mixwell_server.base.memory import HOST, require_memory
from mixwell_server.resources.resource import TARGET, Snapshot

_PREFIX = f"{TARGET}/"


def host_copies(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    require_memory(HOST, sum(tensor.nbytes for tensor in tensors.values()), "a copy to save")
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def save_recipe(spec: TargetSpec, fields: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Snapshot:
    """The target, with copies of the resource's own fields and tensors."""
    saved = host_copies(tensors)
    saved |= {_PREFIX + name: tensor for name, tensor in spec.tensors.items()}
    return Snapshot(fields | {TARGET: {"kind": spec.kind, "fields": spec.fields}}, saved)


def load_target(snapshot: Snapshot) -> TargetSpec:
    tensors = {
        name.removeprefix(_PREFIX): tensor
        for name, tensor in snapshot.tensors.items()
        if name.startswith(_PREFIX)
    }
    return TargetSpec(tensors=tensors, **snapshot.fields[TARGET])


def load_recipe(snapshot: Snapshot, device: torch.device) -> tuple[TargetSpec, dict[str, torch.Tensor]]:
    """The target, and the resource's own tensors on the device."""
    own = {name: tensor for name, tensor in snapshot.tensors.items() if not name.startswith(_PREFIX)}
    return load_target(snapshot), {name: tensor.to(device, copy=True) for name, tensor in own.items()}
