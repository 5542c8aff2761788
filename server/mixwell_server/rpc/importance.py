"""ImportanceService."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mixwell.errors import InvalidArgumentError
from mixwell.v1 import importance_pb2 as pb
from mixwell.v1 import target_pb2
from mixwell_kernels import InputError, Mixture, importance
from mixwell_kernels.checks import check_range
from mixwell_kernels.compiler import Model, Op
from mixwell_kernels.density.choice import compile_for_points
from mixwell_kernels.importance.estimate import MAX_SAMPLES
from mixwell_kernels.importance.moments import Estimates
from mixwell_kernels.importance.smoothed import psis, weigh_mixture, weigh_model
from mixwell_kernels.importance.tally import SmoothedEstimate, Wanted
from mixwell_server.base import metrics
from mixwell_server.base.memory import require_memory
from mixwell_server.resources.vi_fit import ViFit
from mixwell_server.rpc.call import Call, decode_precision
from mixwell_server.rpc.targets import decode_mixture, decode_probe, decode_target, model_warnings

Request = pb.EstimateImportanceRequest
Response = pb.EstimateImportanceResponse


class _Columns(NamedTuple):
    """Of the estimates: the coordinates, then any variables that are computed from them."""

    dim: int
    width: int
    variables: list[pb.EstimatedVariable]

    @classmethod
    def of_x(cls, dim: int) -> "_Columns":
        return cls(dim, dim, [pb.EstimatedVariable(name="x", shape=[dim])] if dim else [])


def estimate_importance(call: Call, request: Request) -> Response:
    if request.HasField("log_weights"):
        response = _from_weights(call, request)
    elif request.target.WhichOneof("kind") in ("regression", "graph"):
        response = _for_model(call, request)
    else:
        response = _for_mixture(call, request)
    metrics.IMPORTANCE_SAMPLES.inc(response.n)
    return response


def _from_weights(call: Call, request: Request) -> Response:
    if request.proposal_id or any(map(request.HasField, ("target", "proposal", "n"))):
        raise InvalidArgumentError("log_weights takes the place of target, proposal and n; leave those out")
    _refuse_options(request, "log_weights")
    decode_precision(request.precision)
    log_weights = call.host_tensor("log_weights", request.log_weights)
    samples, _ = _samples_and_n(call, request)
    if samples is not None and samples.ndim == 1:
        samples = samples[:, None]
    dim = 0 if samples is None else samples.shape[-1]
    _wanted(call, request, log_weights.numel(), dim, log_weights=True)
    log_weights = log_weights.to(call.device, torch.float64)
    result = psis(
        log_weights, samples, resample=request.resample, seed=request.seed, pause=call.check_cancelled
    )
    return _encode(call, request, result, _Columns.of_x(dim), "batched")


def _for_mixture(call: Call, request: Request) -> Response:
    target, proposal = _named_mixture(call, "target", request.target), _proposal(call, request)
    (samples, n), dtype = _samples_and_n(call, request), decode_precision(request.precision)
    where: dict[str, Any] = {"device": call.device, "dtype": dtype}
    check = call.check_cancelled
    if not request.skip_diagnostics or request.resample or request.return_weights:
        _refuse_options(request, "a Gaussian or a mixture")
        wanted = _wanted(call, request, n if samples is None else len(samples), target.dim)
        result = weigh_mixture(target, proposal, samples, n, wanted=wanted, check_cancelled=check, **where)
        return _encode(call, request, result, _Columns.of_x(target.dim), "fused")
    estimate = importance(target, proposal, samples, n, seed=request.seed, between_launches=check, **where)
    figures = {name: getattr(estimate, name) for name in ("ess", "log_evidence", "n", "warnings")}
    return Response(mean=call.encode(estimate.mean), **figures, execution=call.execution(estimate.precision))


def _for_model(call: Call, request: Request) -> Response:
    _refuse_options(request, "")
    target, probe = decode_target(call, request.target).build(), decode_probe(call, request.target)
    proposal, (samples, n) = _proposal(call, request), _samples_and_n(call, request)
    variables, computed, width = _columns_of(target.model, target.model.chosen_variables(request.variables))
    wanted = _wanted(call, request, n if samples is None else len(samples), width)
    exact = compile_for_points(target, call.backend)
    if probe:
        probe.verify(exact)
    rough = decode_precision(request.precision) == torch.float32
    density = compile_for_points(target, call.backend, torch.float32) if rough else exact
    result = weigh_model(
        density, proposal, samples, n, variables=computed, wanted=wanted, check_cancelled=call.check_cancelled
    )
    result.warnings.extend(model_warnings(request.target))
    return _encode(call, request, result, _Columns(target.dim, width, variables), density.path)


def _refuse_options(request: Request, source: str) -> None:
    """`source` names a source whose only variable is "x"."""
    if request.skip_diagnostics:
        raise InvalidArgumentError(
            "diagnostics=False applies to a Gaussian or mixture target, without resample or return_weights; "
            "leave it out"
        )
    if source and set(names := list(request.variables)) - {"x"}:
        raise InvalidArgumentError(f"variables is {names}, but {source} has only 'x'; leave it out")


def _columns_of(model: Model, names: Sequence[str]) -> tuple[list[pb.EstimatedVariable], list[str], int]:
    """Each variable's columns, the variables that are not simply coordinates, and the number of columns."""
    variables, computed, width = [], [], model.graph.dim
    for name in names:
        node = model.variables[name]
        if node.op is Op.PARAMETER:
            first = node.offset
        else:
            first, width = width, width + node.size
            computed.append(name)
        variables.append(pb.EstimatedVariable(name=name, shape=node.shape, first=first))
    return variables, computed, width


def _samples_and_n(call: Call, request: Request) -> tuple[torch.Tensor | None, int | None]:
    samples = call.tensor("samples", request.samples) if request.HasField("samples") else None
    if samples is not None and not samples.ndim:
        raise InvalidArgumentError("samples is one number; it must have shape (n, dim)")
    return samples, request.n if request.HasField("n") else None


def _wanted(call: Call, request: Request, n: int | None, width: int, log_weights: bool = False) -> Wanted:
    wanted = Wanted(request.resample, log_weights or request.return_weights, request.seed)
    if n:
        check_range("n", n, 1, MAX_SAMPLES)
        remedy = "resample fewer, choose fewer variables, or leave return_weights out"
        needed = wanted.bytes_needed(call.backend, n, width)
        require_memory(call.device, needed, "importance sampling", remedy)
    return wanted


def _proposal(call: Call, request: Request) -> Mixture:
    if not request.proposal_id:
        return _named_mixture(call, "proposal", request.proposal)
    if request.HasField("proposal"):
        raise InvalidArgumentError("both proposal and proposal_id are set; leave one out")
    return call.get(ViFit, request.proposal_id).fit.state.approximation.mixture()


def _named_mixture(call: Call, name: str, message: target_pb2.Target) -> Mixture:
    """Says which of the two densities is at fault."""
    try:
        return decode_mixture(call, name, message)
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None


def _encode(call: Call, request: Request, result: SmoothedEstimate, columns: _Columns, path: str) -> Response:
    dim, width, variables = columns

    def encoded(estimates: Estimates) -> pb.WeightedEstimates:
        fields = vars(estimates).items()
        values: Any = {name: call.encode(x[:width]) if torch.is_tensor(x) else x for name, x in fields}
        return pb.WeightedEstimates(**values)

    resampled, rows, log_weights = result.resampled, result.resampled_rows, result.log_weights
    return Response(
        mean=call.encode(result.raw.mean[:dim]),
        ess=result.raw.ess,
        log_evidence=result.raw.log_evidence,
        n=result.n,
        warnings=result.warnings,
        execution=call.execution(result.precision, path),
        raw=encoded(result.raw),
        smoothed=encoded(result.smoothed),
        pareto_k=result.pareto_k,
        variables=variables,
        resampled=None if resampled is None else call.encode(resampled[:, :width].contiguous()),
        resampled_indices=None if rows is None else call.encode(rows),
        log_weights=call.encode(log_weights) if log_weights is not None and request.return_weights else None,
    )
