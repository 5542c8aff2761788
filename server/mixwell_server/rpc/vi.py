"""ViService."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from mixwell.v1 import vi_pb2 as pb
from mixwell_kernels.checks import check_range
from mixwell_kernels.density.choice import compile_for_points
from mixwell_kernels.mcmc.chains import MAX_ITERATIONS
from mixwell_kernels.vi.assessment import draw_batches
from mixwell_kernels.vi.fit import Fit
from mixwell_kernels.vi.options import DEFAULT_STEPS, MAX_STEPS, Options
from mixwell_server.base.memory import require_memory
from mixwell_server.resources.draws import INDEPENDENT_STATISTICS, Draws, Record, require_room
from mixwell_server.resources.vi_fit import ViFit
from mixwell_server.rpc.call import Call, describe
from mixwell_server.rpc.targets import decode_probe, decode_target, model_warnings


def create_vi_fit(call: Call, request: pb.CreateViFitRequest) -> pb.CreateViFitResponse:
    options = Options(request.family or "meanfield", request.n_components or 1, request.covariance_type)
    init = call.optional_tensor("init", request)
    spec, probe = decode_target(call, request.target), decode_probe(call, request.target)
    target = spec.build()
    require_memory(call.device, options.working_bytes(target.dim, 1), "the fit", "use a smaller family")
    density = compile_for_points(target, call.backend)
    if probe:
        probe.verify(density)
    fit = Fit.create(density, options, request.seed, init, call.check_cancelled)
    fit.state.warnings.extend(model_warnings(request.target))
    return pb.CreateViFitResponse(resource=describe(call.add(ViFit(spec, fit))))


def get_vi_fit(call: Call, request: pb.GetViFitRequest) -> pb.GetViFitResponse:
    with call.hold(ViFit, request.id) as held:
        return pb.GetViFitResponse(fit=_describe(call, held))


def step_vi_fit(call: Call, request: pb.StepViFitRequest) -> Iterator[pb.StepViFitResponse]:
    steps = request.max_steps if request.HasField("max_steps") else DEFAULT_STEPS
    check_range("max_steps", steps, 0, MAX_STEPS)
    with call.hold(ViFit, request.id) as held:
        fit, checked = held.fit, -1
        (end,) = call.resumed or [fit.state.steps + steps]
        while fit.state.status == "running" and fit.state.steps < end:
            if checked < (stage := fit.state.stage):
                needed, checked = fit.state.options.working_bytes(fit.target.dim, stage + 1), stage
                require_memory(call.device, needed, "the fit's draws", "use a smaller family")
            held.step(call.check_cancelled)
            call.advanced(end)
            call.save_if_due()
            call.check_cancelled()
            if call.report_due():
                yield pb.StepViFitResponse(steps=fit.state.steps, elbo=fit.state.trace[-1])
        last = pb.StepViFitResponse(
            steps=fit.state.steps, elbo=fit.state.trace[-1], fit=_describe(call, held)
        )
    yield last


def sample_vi_fit(call: Call, request: pb.SampleViFitRequest) -> pb.SampleViFitResponse:
    n = request.draws
    check_range("n", n, 1, MAX_ITERATIONS)
    with call.hold(ViFit, request.id) as held:
        target = held.fit.target
        require_room(target, (), 1, n, torch.float64, call.device)
        warnings = held.assessment(call.check_cancelled).warnings
        record = Record(held.id, request.seed, 0, [], count=n, warnings=list(warnings), independent=True)
        positions = torch.empty(1, n, target.dim, dtype=torch.float64, device=call.device)
        statistics = positions.new_empty(1, n, len(INDEPENDENT_STATISTICS))
        began, done = time.perf_counter(), 0
        for points, log_p, log_q in draw_batches(held.fit, n, request.seed, call.check_cancelled):
            rows = slice(done, done := done + len(points))
            positions[0, rows], statistics[0, rows] = points, torch.stack([log_p, log_q], 1)
            call.backend.synchronize()
        record.sampling_seconds = time.perf_counter() - began
    draws = call.add(Draws(held.spec, target, record, positions, statistics))
    return pb.SampleViFitResponse(draws_id=draws.id)


def _describe(call: Call, held: ViFit) -> pb.ViFit:
    state, assessment = held.fit.state, held.assessment(call.check_cancelled)
    arrays = {name: getattr(state.approximation, name) for name in ("weights", "means", "scales")}
    tensors: dict[str, Any] = {name: call.encode(torch.from_numpy(x)) for name, x in arrays.items()}
    return pb.ViFit(
        **tensors,
        **vars(assessment),
        resource=describe(held),
        family=state.options.family,
        elbo_trace=call.encode(torch.tensor(state.trace, dtype=torch.float64)),
        status=state.status,
        seed=state.seed,
        execution=call.execution(torch.float64, state.path),
    )
