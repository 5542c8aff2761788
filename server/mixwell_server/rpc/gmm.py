"""GmmService."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import torch

from mixwell.errors import NotFoundError
from mixwell.v1 import gmm_pb2 as pb
from mixwell.v1 import target_pb2
from mixwell.v1.resources_pb2 import Resource
from mixwell_kernels.checks import check_range
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture import fitting, scoring
from mixwell_kernels.mixture.layout import Shape
from mixwell_kernels.mixture.limits import MAX_DRAWS
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.prior import Prior
from mixwell_kernels.mixture.rows import Rows, as_floats, check_missing, fits_on
from mixwell_kernels.mixture.step import Stepper
from mixwell_server.base.memory import HOST, require_memory
from mixwell_server.cluster.mixtures import fit_split
from mixwell_server.resources.footprint import Footprint
from mixwell_server.resources.gmm import Gmm, GmmState, Report, Settings, counting_rows, mixture_tensors
from mixwell_server.resources.resource import Data
from mixwell_server.rpc.call import BRIEF_SECONDS, Call, describe, set_fields
from mixwell_server.rpc.targets import decode_mixture

_DEFAULT_DECAY = 0.6
_BRIEF_STEP_SECONDS = 1.5 * BRIEF_SECONDS  # a step is quicker on the event loop than it was on a thread


def create_gmm(call: Call, request: pb.CreateGmmRequest) -> pb.CreateGmmResponse:
    mixture, sent = decode_mixture(call, "parameters", request.parameters), request.settings
    Shape.of(mixture)
    reg_covar = sent.reg_covar if sent.HasField("reg_covar") else None
    settings = Settings(reg_covar, sent.missing or "error", tuple(sent.column_names), sent.rows_seen)
    state = dataclasses.replace(
        GmmState.given(mixture, settings, tuple(sent.floors)),
        report=_decode_report(request.report) if request.HasField("report") else None,
        warnings=tuple(request.warnings),
        precision=request.execution.precision,
        path=request.execution.path,
        device=request.execution.device if request.execution.path.endswith("+ray") else "",
    )
    return pb.CreateGmmResponse(gmm=_encode_gmm(call, call.add(Gmm(state))))


def _decode_report(message: pb.GmmReport) -> Report:
    def values(source: Any, kind: Any) -> dict[str, Any]:
        return {field.name: getattr(source, field.name) for field in dataclasses.fields(kind)}

    candidates = tuple(fitting.Candidate(**values(row, fitting.Candidate)) for row in message.candidates)
    bound = message.lower_bound if message.HasField("lower_bound") else None
    report = Report(**values(message, Report))
    return dataclasses.replace(report, candidates=candidates, lower_bound=bound, counts=tuple(message.counts))


def fit_gmm(call: Call, request: pb.FitGmmRequest) -> pb.FitGmmResponse:
    options, missing = decode_options(call, request.options), request.options.missing or "error"
    cluster, watch = call.cluster, counting_rows(call.check_cancelled)
    rows = _rows(call, request, missing, cluster.split_rows if cluster else math.inf)
    if cluster and len(rows) >= cluster.split_rows:
        fit = fit_split(cluster, rows, options, call.device, watch)
    else:
        fit = fitting.fit(rows, options, call.device, watch)
    return pb.FitGmmResponse(gmm=_encode_gmm(call, call.add(Gmm(GmmState.fitted(fit, options, missing)))))


def get_gmm(call: Call, request: pb.GetGmmRequest) -> pb.GetGmmResponse:
    return pb.GetGmmResponse(gmm=_encode_gmm(call, call.get(Gmm, request.id)))


def is_brief_step_gmm(call: Call, request: pb.StepGmmRequest) -> bool:
    try:
        handle = call.find(Gmm, request.id)
    except NotFoundError:
        return False
    held = None if handle.lock.locked() else handle.resource
    return isinstance(held, Gmm) and held.brief_data_id == _upload_of(request)


def _upload_of(request: pb.StepGmmRequest) -> str:
    """The id of the upload that is all of a step's input, if there is one."""
    return "" if request.HasField("sample_weight") else request.x.data_id


def step_gmm(call: Call, request: pb.StepGmmRequest) -> pb.StepGmmResponse:
    with call.hold(Gmm, request.id) as gmm:
        began, gmm.brief_data_id = time.perf_counter(), None
        reg_covar = request.reg_covar if request.HasField("reg_covar") else None
        with _stepper(call, request, request.missing or gmm.state.settings.missing) as stepper:
            before = gmm.step(stepper, reg_covar, counting_rows(call.check_cancelled))
            call.changed_state = True
        if time.perf_counter() - began < _BRIEF_STEP_SECONDS:
            gmm.brief_data_id = _upload_of(request) or None
        return pb.StepGmmResponse(gmm=_encode_gmm(call, gmm), log_likelihood=before)


@contextlib.contextmanager
def _stepper(call: Call, request: pb.StepGmmRequest, missing: str) -> Iterator[Stepper]:
    """An upload keeps the stepper of its device copy, if that is smaller and the quota has room."""
    check_missing(missing)
    if not (data_id := _upload_of(request)):
        yield Stepper(_rows(call, request, missing), call.device)
        return
    data = call.get(Data, data_id)
    try:
        stepper = (kept := data.steppers).pop()
    except IndexError:
        stepper = Stepper(_rows(call, request, missing), call.device)
        kept = data.steppers
    counted = stepper.nbytes
    try:
        yield stepper
    finally:
        size, values, resident = stepper.nbytes, stepper.rows.values, data.resident
        is_of_copy = resident is not None and resident.data_ptr() == values.data_ptr()
        has_room = size <= counted or call.registry.usage.fits(call.owner, Footprint(device=size - counted))
        if is_kept := is_of_copy and has_room and size <= values.nbytes:
            kept.append(stepper)
        if size * is_kept != counted:
            call.registry.measure(data)


def partial_fit_gmm(call: Call, request: pb.PartialFitGmmRequest) -> pb.PartialFitGmmResponse:
    with call.hold(Gmm, request.id) as gmm:
        rows = _rows(call, request, request.missing or gmm.state.settings.missing)
        decay = request.decay if request.HasField("decay") else _DEFAULT_DECAY
        before = gmm.partial_fit(rows, decay, call.device, counting_rows(call.check_cancelled))
        call.changed_state = True
        return pb.PartialFitGmmResponse(gmm=_encode_gmm(call, gmm), log_likelihood=before)


def score_gmm(call: Call, request: pb.ScoreGmmRequest) -> pb.ScoreGmmResponse:
    mixture, missing = _mixture_of(call, request.gmm)
    rows = _rows(call, request, request.missing or missing)
    size = len(rows) * (16 + request.probabilities * mixture.components * rows.values.element_size())
    for place in {HOST, rows.values.device}:
        require_memory(place, size, "the scores", "score fewer rows at a time")
    watch = counting_rows(call.check_cancelled)
    scores = scoring.score(mixture, rows, call.device, request.labels, request.probabilities, watch)
    wanted = [name for name in ("log_densities", "labels", "probabilities") if getattr(request, name)]
    tensors = call.encode_fields(scores, *wanted)
    return pb.ScoreGmmResponse(**tensors, execution=call.execution(scores.precision, scores.path))


def sample_gmm(call: Call, request: pb.SampleGmmRequest) -> pb.SampleGmmResponse:
    mixture, _ = _mixture_of(call, request.gmm)
    check_range("n", request.n, 1, MAX_DRAWS)
    call.require_result_memory(8 * request.n * (mixture.dim + 1), "the draws", "draw fewer at a time")
    draws, labels = scoring.draw(mixture, request.n, call.device, request.seed)
    return pb.SampleGmmResponse(draws=call.encode(draws), labels=call.encode(labels))


def decode_options(call: Call, message: pb.GmmOptions) -> FitOptions:
    init = decode_mixture(call, "init", message.init) if message.HasField("init") else None
    return FitOptions(
        n_components=tuple(message.n_components) or ((init.components,) if init else ()),
        covariance_types=tuple(message.covariance_types) or (init.covariance_type if init else "full",),
        seed=message.seed,
        init=init,
        column_names=tuple(message.column_names),
        prior=_decode_prior(message.prior) if message.HasField("prior") else None,
        **set_fields(message, "n_init", "max_iter", "tol", "reg_covar"),
    )


def _decode_prior(message: pb.GmmPrior) -> Prior:
    return Prior(
        weights=message.weights or Prior.weights,
        mean=tuple(message.mean),
        covariance=tuple(message.covariance),
        **set_fields(message, "concentration", "mean_precision", "degrees_of_freedom"),
    )


def encode_state(call: Call, state: GmmState, resource: Resource | None = None) -> pb.Gmm:
    tensors = {name: call.encode(tensor) for name, tensor in mixture_tensors(state.mixture).items()}
    report: Any = state.report and vars(state.report) | {"candidates": [*map(vars, state.report.candidates)]}
    return pb.Gmm(
        resource=resource,
        parameters=target_pb2.MixtureTarget(covariance_type=state.mixture.covariance_type, **tensors),
        settings=pb.GmmSettings(**vars(state.settings), floors=state.floors.tolist()),
        report=report,
        warnings=state.warnings,
        execution=call.execution(state.precision, state.path, state.device) if state.precision else None,
    )


def _encode_gmm(call: Call, gmm: Gmm) -> pb.Gmm:
    return encode_state(call, gmm.state, describe(gmm))


def _mixture_of(call: Call, source: pb.GmmSource) -> tuple[Mixture, str]:
    """The mixture, and what it does about missing cells."""
    if source.HasField("id"):
        state = call.get(Gmm, source.id).state
        return state.mixture, state.settings.missing
    return decode_mixture(call, "gmm", source.target), "error"


def _rows(call: Call, request: Any, missing: str, split_rows: float = math.inf) -> Rows:
    """The request's `x`: on the device if it fits there, else on the host, to be streamed."""
    weighted = "sample_weight" in request.DESCRIPTOR.fields_by_name and request.HasField("sample_weight")
    weights = call.host_tensor("sample_weight", request.sample_weight) if weighted else None
    x, data = call.host_tensor("X", request.x), None
    dtype = x.dtype if x.is_floating_point() else torch.float64
    if request.x.data_id:
        data = call.get(Data, request.x.data_id)
        if (resident := data.resident) is not None and resident.dtype == dtype:
            return Rows.of(resident, weights, missing, finite=True)
    if dtype != x.dtype:
        require_memory(HOST, 8 * x.numel(), "X as float64", "send it as float32")
    x = as_floats(x)
    # Rows are copied when some are incomplete or have no weight.
    copies = 2 if missing != "error" or weighted else 1
    if data is None or (x.ndim and len(x) >= split_rows) or not fits_on(call.device, copies * x.nbytes):
        return Rows.of(x, weights, missing)
    x = x.to(call.device)
    rows = Rows.of(x, weights, missing)
    if missing == "error":
        call.keep_on_device(data, x)
    return rows
