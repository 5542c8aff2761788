"""VaeService."""

import math

import torch

from mixwell.errors import InvalidArgumentError
from mixwell.v1 import tensor_pb2
from mixwell.v1 import vae_pb2 as pb
from mixwell_kernels import VaeWeights, elbo
from mixwell_kernels.variational.batched import workspace_bytes
from mixwell_kernels.variational.weights import parameter_shapes
from mixwell_server import metrics
from mixwell_server.memory import HOST, require_memory
from mixwell_server.resources.vae import Vae
from mixwell_server.rpc.call import Call, describe
from mixwell_server.rpc.precision import decode_precision


def create_vae(call: Call, request: pb.CreateVaeRequest) -> pb.CreateVaeResponse:
    sizes = request.input_dim, request.hidden_dim, request.latent_dim
    parameters = sum(map(math.prod, parameter_shapes(*sizes).values()))
    given = {
        entry.name: call.host_tensor(f"state_dict[{entry.name!r}]", entry.tensor)
        for entry in request.state_dict
    }
    if len(given) < len(request.state_dict):
        raise InvalidArgumentError("state_dict has a name twice; send each tensor once")
    any_double = any(tensor.dtype == torch.float64 for tensor in given.values())
    dtype = decode_precision(request.precision) or (torch.float64 if any_double else torch.float32)
    for device in {HOST, call.device}:
        require_memory(device, 2 * parameters * dtype.itemsize, "the VAE", "use smaller layers")
    if given:
        weights = VaeWeights.of(given, call.device, dtype, sizes)
    else:
        weights = VaeWeights.initial(*sizes, seed=request.seed, device=call.device, dtype=dtype)
    return pb.CreateVaeResponse(vae=_describe(call.add(Vae(weights))))


def get_vae(call: Call, request: pb.GetVaeRequest) -> pb.GetVaeResponse:
    return pb.GetVaeResponse(vae=_describe(call.get(Vae, request.id)))


def get_vae_weights(call: Call, request: pb.GetVaeWeightsRequest) -> pb.GetVaeWeightsResponse:
    state = call.get(Vae, request.id).weights.state_dict()
    return pb.GetVaeWeightsResponse(
        state_dict=[
            tensor_pb2.NamedTensor(name=key, tensor=call.encode(value)) for key, value in state.items()
        ]
    )


def compute_elbo(call: Call, request: pb.ComputeElboRequest) -> pb.ComputeElboResponse:
    weights = call.get(Vae, request.id).weights
    x = call.tensor("x", request.x, weights.dtype)
    rows = len(x) if x.ndim == 2 else 0
    require_memory(call.device, workspace_bytes(call.backend, weights, rows), "the ELBO", "send fewer rows")

    def checkpoint() -> None:
        call.checkpoint()
        call.get(Vae, request.id)  # raises once the VAE is deleted

    result = elbo(weights, x, seed=request.seed, tf32=request.tf32, between_batches=checkpoint)
    metrics.ELBO_ROWS.inc(rows)
    return pb.ComputeElboResponse(
        elbo=call.encode(result.elbo),
        recon=call.encode(result.recon),
        kl=call.encode(result.kl),
        execution=call.execution(result.precision, result.path),
    )


def _describe(vae: Vae) -> pb.Vae:
    input_dim, hidden_dim, latent_dim = vae.weights.sizes
    return pb.Vae(
        resource=describe(vae),
        input_dim=input_dim,
        hidden_dim=hidden_dim,
        latent_dim=latent_dim,
        precision=str(vae.weights.dtype).removeprefix("torch."),
    )
