"""A resource saved and restored, with no state folder between."""

import json

from mixwell_kernels.runtime import backend_for
from mixwell_server.cluster.pool import Hardware
from mixwell_server.store.snapshot import Snapshot


def on(device, cluster=None):
    return Hardware(backend_for(device), cluster)


def through_json(resource, device, cluster=None):
    saved = resource.snapshot()
    assert saved.format_version == 1 and not any(tensor.is_cuda for tensor in saved.tensors.values())
    tensors = {name: tensor.clone() for name, tensor in saved.tensors.items()}
    return type(resource).restore(
        Snapshot(json.loads(json.dumps(saved.fields)), tensors), on(device, cluster)
    )
