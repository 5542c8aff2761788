"""VariationalService."""

import torch

import mixwell_kernels
from mixwell.v1 import variational_pb2 as pb
from mixwell_server.rpc.call import Call


def reparameterize(call: Call, request: pb.ReparameterizeRequest) -> pb.ReparameterizeResponse:
    mu = call.tensor("mu", request.mu)
    log_var = call.tensor("log_var", request.log_var, torch.float64 if mu.dtype == torch.float64 else None)
    if log_var.dtype != mu.dtype:
        mu = call.tensor("mu", request.mu, torch.float64)
    logits = None
    if request.HasField("logits"):  # not through call.tensor: -inf is a weight of zero
        logits = call.host_tensor("logits", request.logits).double()
        # Before rounding, which would lose small gaps between large logits.
        if logits.ndim and logits.numel():
            logits = logits - logits.amax(-1, keepdim=True).nan_to_num(0, 0, 0)
        logits = logits.to(mu)
    if mu.ndim > 1:
        size = len(mu) * (mu.shape[-1] + 3) * mu.itemsize
        call.require_result_memory(size, "the draws", "send fewer rows")
    draws = mixwell_kernels.reparameterize(mu, log_var, logits, seed=request.seed)
    tensors = call.encode_fields(draws, "z", "log_q", "components")
    return pb.ReparameterizeResponse(**tensors, execution=call.execution(mu.dtype))
