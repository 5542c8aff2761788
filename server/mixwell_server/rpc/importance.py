"""ImportanceService."""

from mixwell.v1 import importance_pb2 as pb
from mixwell.v1 import target_pb2
from mixwell_kernels import InputError, Mixture, importance
from mixwell_server import metrics
from mixwell_server.rpc.call import Call
from mixwell_server.rpc.precision import decode_precision
from mixwell_server.rpc.targets import decode_mixture


def estimate_importance(call: Call, request: pb.EstimateImportanceRequest) -> pb.EstimateImportanceResponse:
    estimate = importance(
        _decode(call, "target", request.target),
        _decode(call, "proposal", request.proposal),
        call.tensor("samples", request.samples) if request.HasField("samples") else None,
        request.n if request.HasField("n") else None,
        seed=request.seed,
        device=call.device,
        dtype=decode_precision(request.precision),
        between_launches=call.checkpoint,
    )
    metrics.IMPORTANCE_SAMPLES.inc(estimate.n)
    return pb.EstimateImportanceResponse(
        mean=call.encode(estimate.mean),
        ess=estimate.ess,
        log_evidence=estimate.log_evidence,
        n=estimate.n,
        warnings=estimate.warnings,
        execution=call.execution(estimate.precision),
    )


def _decode(call: Call, name: str, message: target_pb2.Target) -> Mixture:
    """Says which of the two densities is at fault."""
    try:
        return decode_mixture(call, name, message)
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None
