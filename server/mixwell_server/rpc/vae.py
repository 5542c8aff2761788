"""VaeService."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mixwell.errors import InvalidArgumentError
from mixwell.v1 import vae_pb2 as pb
from mixwell_kernels import VaeWeights, elbo
from mixwell_kernels.checks import check_range
from mixwell_kernels.runtime import precision_name
from mixwell_kernels.vae import coding, training
from mixwell_kernels.vae.coding import workspace_bytes
from mixwell_kernels.vae.draws import MAX_ROWS
from mixwell_kernels.vae.likelihood import MAX_DRAWS, likelihood_bytes, log_likelihood
from mixwell_kernels.vae.step import TrainingState
from mixwell_kernels.vae.training import MAX_BATCH_SIZE, MAX_EPOCHS, Epoch, Trainer
from mixwell_kernels.vae.weights import parameter_shapes
from mixwell_server.base import metrics
from mixwell_server.base.memory import HOST, require_memory
from mixwell_server.resources.vae import Vae, history_table
from mixwell_server.rpc.call import Call, decode_precision, describe


def create_vae(call: Call, request: pb.CreateVaeRequest) -> pb.CreateVaeResponse:
    sizes = request.input_dim, request.hidden_dim, request.latent_dim
    parameters = sum(map(math.prod, parameter_shapes(*sizes).values()))
    given = {x.name: call.host_tensor(f"state_dict[{x.name!r}]", x.tensor) for x in request.state_dict}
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
    return pb.CreateVaeResponse(vae=_describe(call.add(Vae(TrainingState(weights)))))


def get_vae(call: Call, request: pb.GetVaeRequest) -> pb.GetVaeResponse:
    return pb.GetVaeResponse(vae=_describe(call.get(Vae, request.id)))


def get_vae_weights(call: Call, request: pb.GetVaeWeightsRequest) -> pb.GetVaeWeightsResponse:
    state = call.get(Vae, request.id).weights.state_dict()
    return pb.GetVaeWeightsResponse(state_dict=call.encode_named(state.items()))


def compute_elbo(call: Call, request: pb.ComputeElboRequest) -> pb.ComputeElboResponse:
    weights = call.get(Vae, request.id).weights
    x = call.tensor("x", request.x, weights.dtype)
    rows = _rows(x)
    require_memory(call.device, workspace_bytes(call.backend, weights, rows), "the ELBO", "send fewer rows")
    check_cancelled = _cancel_check(call, request.id)
    result = elbo(weights, x, seed=request.seed, tf32=request.tf32, between_batches=check_cancelled)
    metrics.ELBO_ROWS.inc(rows)
    terms = call.encode_fields(result, "elbo", "recon", "kl")
    return pb.ComputeElboResponse(**terms, execution=call.execution(result.precision, result.path))


def fit_vae(call: Call, request: pb.FitVaeRequest) -> Iterator[pb.FitVaeResponse]:
    check_range("epochs", request.epochs, 1, MAX_EPOCHS)
    with call.hold(Vae, request.id) as vae:
        trainer = _trainer(call, vae, request)
        execution = call.execution(vae.weights.dtype, trainer.path)
        # A repeat after a lost connection goes on from the spans of epochs that earlier attempts kept.
        spans, first = call.resumed or [], vae.state.epochs
        history = [epoch for start, end in spans for epoch in vae.history[start:end]]

        def report(rows_done: int = 0) -> pb.FitVaeResponse:
            latest = vars(history[-1]) if history else {}
            return pb.FitVaeResponse(
                vae=_describe(vae), done=len(history), rows_done=rows_done, execution=execution, **latest
            )

        rows_done, left = 0, request.epochs - len(history)
        for rows in trainer.run(left) if left else ():
            metrics.VAE_TRAINING_ROWS.inc(rows)
            rows_done += rows
            if trainer.state is not vae.state:
                epoch, rows_done = trainer.history[-1], 0
                vae.record(trainer.state, epoch)
                history.append(epoch)
                call.advanced(*spans, [first, vae.state.epochs])
                call.save_if_due()
            call.check_cancelled()
            if call.report_due():
                yield report(rows_done)
        last = report()
        last.history.CopyFrom(_encode_history(call, history))
        last.diverged = trainer.diverged
        final = trainer.final_elbo()
        last.warnings.extend(training.training_warnings(vae.weights, history, trainer.diverged, final))
    yield last


def get_vae_history(call: Call, request: pb.GetVaeHistoryRequest) -> pb.GetVaeHistoryResponse:
    with call.hold(Vae, request.id) as vae:
        return pb.GetVaeHistoryResponse(history=_encode_history(call, vae.history))


def encode_vae(call: Call, request: pb.EncodeVaeRequest) -> pb.EncodeVaeResponse:
    weights = call.get(Vae, request.id).weights
    x = call.tensor("x", request.x, weights.dtype)
    _require_room(call, weights, _rows(x), 3 * weights.sizes[2], "the posteriors")
    mean, log_var = coding.encode(weights, x, _cancel_check(call, request.id))
    execution = call.execution(weights.dtype, "batched")
    return pb.EncodeVaeResponse(mu=call.encode(mean), log_var=call.encode(log_var), execution=execution)


def decode_vae(call: Call, request: pb.DecodeVaeRequest) -> pb.DecodeVaeResponse:
    weights, source = call.get(Vae, request.id).weights, request.WhichOneof("source")
    if source is None:
        raise InvalidArgumentError("there is nothing to decode; set one of z, x and n")
    check_cancelled, row_values = _cancel_check(call, request.id), weights.sizes[0] + 2 * weights.sizes[2] + 3
    if source == "n":
        check_range("n", request.n, 1, MAX_ROWS)
        _require_room(call, weights, request.n, row_values, "the samples")
        means = coding.sample(weights, request.n, request.seed, check_cancelled)
    else:
        given = call.tensor(source, getattr(request, source), weights.dtype)
        _require_room(call, weights, _rows(given), row_values, "the decoded rows")
        z = given if source == "z" else coding.encode(weights, given, check_cancelled)[0]
        means = coding.decode(weights, z, check_cancelled)
    return pb.DecodeVaeResponse(means=call.encode(means), execution=call.execution(weights.dtype, "batched"))


def compute_log_likelihood(
    call: Call, request: pb.ComputeLogLikelihoodRequest
) -> pb.ComputeLogLikelihoodResponse:
    check_range("n", request.n, 1, MAX_DRAWS)
    weights = call.get(Vae, request.id).weights
    x = call.tensor("x", request.x, weights.dtype)
    size = likelihood_bytes(call.backend, weights, _rows(x), request.n)
    require_memory(call.device, size, "the log-likelihood", "send fewer rows")
    result = log_likelihood(weights, x, request.n, request.seed, _cancel_check(call, request.id))
    metrics.IMPORTANCE_SAMPLES.inc(len(x) * request.n)
    return pb.ComputeLogLikelihoodResponse(
        log_likelihood=call.encode(result.values),
        ess=call.encode(result.ess),
        execution=call.execution(weights.dtype, "batched"),
    )


def _trainer(call: Call, vae: Vae, request: pb.FitVaeRequest) -> Trainer:
    weights, batch_size = vae.weights, request.batch_size or training.DEFAULT_BATCH_SIZE
    check_range("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    x, held_out = call.tensor("X", request.x, weights.dtype), None
    size = training.training_bytes(weights, _rows(x), batch_size)
    if request.HasField("validation"):
        held_out = call.tensor("validation", request.validation, weights.dtype)
        size += workspace_bytes(call.backend, weights, _rows(held_out))
    require_memory(call.device, size, "training", "use a smaller batch_size or smaller layers")
    rate = request.learning_rate if request.HasField("learning_rate") else training.DEFAULT_LEARNING_RATE
    return Trainer(
        vae.state, x, validation=held_out, batch_size=batch_size, learning_rate=rate, seed=request.seed,
        check_cancelled=call.check_cancelled,
    )  # fmt: skip


def _rows(x: torch.Tensor) -> int:
    """The kernels refuse any other shape."""
    return len(x) if x.ndim == 2 else 0


def _require_room(call: Call, weights: VaeWeights, rows: int, row_values: int, what: str) -> None:
    size, remedy = rows * row_values * weights.dtype.itemsize, "ask for fewer rows"
    require_memory(call.device, workspace_bytes(call.backend, weights, rows) + size, what, remedy)
    call.require_result_memory(size, what, remedy)


def _cancel_check(call: Call, vae_id: str) -> Callable[[], None]:
    def check_cancelled() -> None:
        call.check_cancelled()
        call.get(Vae, vae_id)  # raises once the VAE is deleted

    return check_cancelled


def _encode_history(call: Call, history: Sequence[Epoch]) -> pb.VaeHistory:
    own, held_out = history_table(history).T
    return pb.VaeHistory(elbo=call.encode(own), validation_elbo=call.encode(held_out))


def _describe(vae: Vae) -> pb.Vae:
    names, precision = ("input_dim", "hidden_dim", "latent_dim"), precision_name(vae.weights.dtype)
    sizes: dict[str, Any] = dict(zip(names, vae.weights.sizes, strict=True))
    return pb.Vae(resource=describe(vae), precision=precision, epochs=vae.state.epochs, **sizes)
