"""ChainService."""

import contextlib
import functools
import time
from collections.abc import Iterator

import torch

from mixwell.errors import InvalidArgumentError, NotFoundError, PreconditionError
from mixwell.v1 import chains_pb2 as pb
from mixwell.wire import codec
from mixwell_kernels.checks import check_range
from mixwell_kernels.density.base import TREE_COST, Density
from mixwell_kernels.density.choice import choose_placement, compile_density
from mixwell_kernels.density.precision import PRECISIONS, likely_dtype
from mixwell_kernels.mcmc.advice import sampler_warnings, solver_warnings, stream_warnings
from mixwell_kernels.mcmc.chains import MAX_CHAINS, MAX_ITERATIONS
from mixwell_kernels.mcmc.diagnostics import RunningMoments
from mixwell_kernels.mcmc.kinds import chains_class
from mixwell_kernels.mcmc.sampler import Sampler
from mixwell_kernels.mcmc.samplers import SAMPLERS
from mixwell_kernels.mcmc.trace import join_traces, split_statistics
from mixwell_kernels.runtime.host_memory import release_claim
from mixwell_kernels.vi.handover import chains_from_fit
from mixwell_server.base.memory import require_memory
from mixwell_server.cluster.chains import GroupedChains
from mixwell_server.resources.chains import ChainSet
from mixwell_server.resources.draws import Draws, planned_footprint, require_room
from mixwell_server.resources.retention import Lifetime
from mixwell_server.resources.vi_fit import ViFit
from mixwell_server.rpc.call import BRIEF_SECONDS, Call, already_applied, describe, set_fields
from mixwell_server.rpc.draws import encode_layout
from mixwell_server.rpc.targets import decode_probe, decode_probe_of, decode_target, model_warnings

_DEFAULT_CHAINS = {True: 64, False: 4}  # on a GPU, where more cost no time, and on the CPU
_COORDINATE_BYTES = 48  # a float64 position and gradient, with working copies


def create_chains(call: Call, request: pb.CreateChainsRequest) -> pb.CreateChainsResponse:
    sampler = decode_sampler(request.sampler)
    init = call.optional_tensor("init", request)
    planned, precision = request.HasField("plan"), request.precision or "auto"
    # Chains with no plan are for stepping, and a step takes less time than a trip to a worker.
    cluster = call.cluster if planned else None
    given = len(init) if init is not None and init.ndim == 2 else None
    if not sampler.takes_init and (init is not None or request.init_fit_id):
        raise InvalidArgumentError("init is set, but SMC starts from the prior; leave init out")
    usual = max(_DEFAULT_CHAINS[(cluster or call.backend).gpu], sampler.least_chains)
    count = request.count or (usual if given is None else given)
    check_range("chains", count, 1, MAX_CHAINS)
    spec, probe = decode_target(call, request.target), decode_probe(call, request.target)
    key = call.core.recent_targets.key(
        spec, (call.owner, sampler, count, precision, bool(request.init_fit_id))
    )
    target = call.core.recent_targets.find(key) or spec.build()
    require_memory(call.device, count * target.dim * _COORDINATE_BYTES, f"{count:,} chains", "use fewer")
    if planned:
        plan, dtype = request.plan, likely_dtype(precision, call.backend)
        check_range("draws times thin", plan.draws * (plan.thin or 1), 0, MAX_ITERATIONS)
        require_room(target, plan.variables, count, plan.draws, dtype, call.device)
        footprint = planned_footprint(target, plan.variables, count, plan.draws, dtype)
        call.require_quota(footprint, f"{count:,} chains of {plan.draws:,} draws")
    if request.init_fit_id:
        if init is not None:
            raise InvalidArgumentError("both init and init_fit_id are set; leave one out")
        fitted = call.get(ViFit, request.init_fit_id).fit.state.approximation
        chains = chains_from_fit(fitted, target, call.backend, count, sampler, request.seed, precision)
    else:
        chains = chains_class(sampler).create(
            target, call.backend, count, sampler, request.seed, init, precision
        )
    if planned:
        target.prepare_outputs(request.plan.variables, call.backend)
    if probe:
        probe.verify(chains.user_density())
    chains.state.warnings += model_warnings(request.target)
    if cluster:
        chains = GroupedChains.split(spec, chains, cluster, call.check_cancelled)
    else:
        # A random start often needs float64, which a warm-up leaves at once.
        chains.prepare(likely_dtype(precision, call.backend) if planned else None).result()
    # A plan means that a warm-up and a later check are coming; otherwise this may be the only check.
    rounding = [] if planned else chains.precision_warnings()
    call.core.recent_targets.add(key, target)
    made = ChainSet(spec, chains)
    made.temporary = request.probe_follows
    response = pb.CreateChainsResponse(chains=_describe(call, call.add(made)))
    response.chains.warnings.extend(rounding)
    return response


def verify_chains(call: Call, request: pb.VerifyChainsRequest) -> pb.VerifyChainsResponse:
    with call.hold(ChainSet, request.id) as held:
        if probe := decode_probe_of(call, request):
            held.verify(probe)
        call.raise_if_stopped()
        if (handle := call.find(ChainSet, request.id)).lifetime == Lifetime.TEMPORARY:
            call.registry.make_lasting(handle)
    return pb.VerifyChainsResponse()


def _require_verified(call: Call, chains_id: str) -> None:
    if call.find(ChainSet, chains_id).lifetime == Lifetime.TEMPORARY:
        raise PreconditionError(f"{chains_id} was made with probe_follows; call VerifyChains first")


def get_chains(call: Call, request: pb.GetChainsRequest) -> pb.GetChainsResponse:
    with call.hold(ChainSet, request.id) as held:
        return pb.GetChainsResponse(chains=_describe(call, held))


def is_brief_step_chains(call: Call, request: pb.StepChainsRequest) -> bool:
    try:
        handle = call.find(ChainSet, request.id)
    except NotFoundError:
        return False
    held = None if handle.lock.locked() else handle.resource
    return isinstance(held, ChainSet) and 0 < request.iterations <= held.brief_iterations


def step_chains(call: Call, request: pb.StepChainsRequest) -> bytes:
    _require_verified(call, request.id)
    with call.hold(ChainSet, request.id) as held:
        began, held.brief_iterations = time.perf_counter(), 0
        chains, call.answers_from_progress = held.chains, True
        done, divergences, max_depth_hits, iteration = call.resumed or (0, 0, 0, chains.state.iteration)
        left = request.iterations - done
        if not left and iteration != chains.state.iteration:
            raise already_applied(call)
        chains.check_iterations("n", left)
        positions, accepted = chains.state.positions, chains.accepted
        mirror = left > 0 and positions.nbytes <= codec.CHUNK_BYTES
        failed_solves = 0
        for trace in held.advance(left, mirror=mirror):
            failed_solves += trace.failed_solves
            done += trace.iterations
            divergences += trace.divergences
            max_depth_hits += trace.max_depth_hits
            call.advanced(done, divergences, max_depth_hits, chains.state.iteration)
            if done < request.iterations:
                call.save_if_due()
                call.check_cancelled()
        # Every HMC transition costs the same, but a NUTS tree can be a hundred times its last.
        if mirror and chains.state.sampler.fixed_steps and time.perf_counter() - began < BRIEF_SECONDS:
            held.brief_iterations = 0 if chains.state.group_devices else left
        transitions, depth = chains.count * request.iterations, chains.state.sampler.depth_limit
        response = pb.StepChainsResponse(
            accepted=codec.encode(held.mirrored.arrays[1]) if mirror else call.encode(accepted),
            iteration=chains.state.iteration,
            divergences=divergences,
            warnings=solver_warnings(failed_solves)
            + sampler_warnings(transitions, divergences, max_depth_hits, depth),
            execution=call.execution(chains.dtype, chains.state.path, chains.state.group_devices),
        )
        if mirror:
            return codec.serialise_with(response, "positions", held.mirrored.arrays[0])
        return call.serialise_with(response, "positions", positions)


def warm_up_chains(call: Call, request: pb.WarmUpChainsRequest) -> Iterator[pb.WarmUpChainsResponse]:
    _require_verified(call, request.id)
    with call.hold(ChainSet, request.id) as held:
        if call.resumed and not (held.before_warm_up and held.chains.state.iteration == call.resumed[0]):
            raise already_applied(call)
        done = 0
        with contextlib.closing(held.warm_up(request.iterations, again=bool(call.resumed))) as traces:
            for trace in traces:
                done += trace.iterations
                call.advanced(held.chains.state.iteration)
                call.check_cancelled()
                if call.report_due():
                    yield pb.WarmUpChainsResponse(done=done)
        last = pb.WarmUpChainsResponse(done=request.iterations, chains=_describe(call, held))
    yield last


def sample_chains(call: Call, request: pb.SampleChainsRequest) -> Iterator[pb.SampleChainsResponse]:
    _require_verified(call, request.id)
    thin = request.thin or 1
    draws_id, done, divergences = call.resumed or (request.draws_id, 0, 0)
    with call.hold(ChainSet, request.id) as held:
        held.chains.check_iterations("draws times thin", request.draws * thin - done)
        draws_id = draws_id or call.add(Draws.empty(held, request.variables)).id
        with call.hold(Draws, draws_id) as draws, draws.growing():
            more = request.draws - done // thin
            with call.growing(draws, draws.growth(held, more), f"{more:,} draws of each chain"):
                draws.make_room(held, more)
            release_claim(call)  # the draws reserve their own room, and their readers must not wait
            call.advanced(draws_id, done, divergences)
            if draws_id != request.draws_id and not call.resumed:
                call.save()  # the first message acknowledges the new id
            layout = encode_layout(draws, draws.room)
            yield pb.SampleChainsResponse(
                draws_id=draws_id, done=done, divergences=divergences, layout=layout
            )
            with contextlib.closing(draws.fill(held, request.draws, thin, done)) as traces:
                for trace in traces:
                    done, divergences = done + trace.iterations, divergences + trace.divergences
                    call.advanced(draws_id, done, divergences)
                    call.save_if_due()
                    call.check_cancelled()
                    if call.report_due():
                        yield pb.SampleChainsResponse(draws_id=draws_id, done=done, divergences=divergences)
    yield pb.SampleChainsResponse(draws_id=draws_id, done=done, divergences=divergences)


def stream_chains(call: Call, request: pb.StreamChainsRequest) -> Iterator[pb.StreamChainsResponse]:
    _require_verified(call, request.id)
    call.last_message_suffices, thin, moments = False, request.thin or 1, RunningMoments()
    if call.received and not call.resumed:
        raise already_applied(call)
    sent, divergences, max_depth_hits = call.resumed or (0, 0, 0)
    names, block = _plan_blocks(call, request, request.draws - sent)
    failed_solves = 0
    while sent < request.draws:
        # Held for one block at a time, so that a slow reader keeps nobody from the chains. Part of a
        # block is undone, since its draws would be lost to a caller who resumes.
        with call.hold(ChainSet, request.id) as held, held.all_or_nothing():
            chains, count, traces = held.chains, min(block, request.draws - sent), []
            for trace in held.advance(count * thin, thin):
                traces.append(trace)
                call.check_cancelled()
            trace = join_traces(traces)
            assert trace.draws is not None and trace.statistics is not None
            positions = trace.draws
            statistics = split_statistics(trace.statistics, chains.state.sampler.extra_statistics)
            response = pb.StreamChainsResponse(
                variables=call.encode_named(zip(names, chains.target.outputs(names, positions), strict=True)),
                statistics=call.encode_named(statistics.items()),
                iteration=chains.state.iteration,
            )
            moments.add(positions)
            sent += count
            failed_solves += trace.failed_solves
            divergences += trace.divergences
            max_depth_hits += trace.max_depth_hits
            if sent == request.draws:
                transitions, depth = chains.count * request.draws * thin, chains.state.sampler.depth_limit
                response.warnings.extend(solver_warnings(failed_solves))
                response.warnings.extend(sampler_warnings(transitions, divergences, max_depth_hits, depth))
                response.warnings.extend(chains.precision_warnings() + stream_warnings(moments))
            call.advanced(sent, divergences, max_depth_hits)
        del held, chains, traces, trace, positions, statistics  # a stalled reader pins nothing to the device
        yield response


def _plan_blocks(call: Call, request: pb.StreamChainsRequest, draws: int) -> tuple[list[str], int]:
    """The variables of a stream, and the draws in each of its blocks."""
    chains = call.get(ChainSet, request.id).chains
    names = chains.target.model.chosen_variables(request.variables)
    reported = sum(chains.target.model.variables[name].size for name in names)
    values = max(reported, chains.target.dim)
    draw_bytes = chains.count * (values * chains.dtype.itemsize + 8 * chains.state.statistics_count)
    block = min(request.block or max(1, codec.CHUNK_BYTES // draw_bytes), max(draws, 1))
    chains.check_iterations("draws times thin", draws * (request.thin or 1))
    require_memory(call.device, 4 * block * draw_bytes, "a block of draws", "use a smaller block")
    return names, block


def evaluate_density(call: Call, request: pb.EvaluateDensityRequest) -> pb.EvaluateDensityResponse:
    dtype = PRECISIONS.get(request.precision or "float64")
    if dtype is None:
        raise InvalidArgumentError(f"precision is {request.precision!r}; use 'float64' or 'float32'")
    target, probe = decode_target(call, request.target).build(), decode_probe(call, request.target)
    positions = call.tensor("q", request.positions, dtype) if request.HasField("positions") else None
    if positions is None and request.include_source:
        positions = torch.zeros(target.dim)
    if positions is None or positions.ndim not in (1, 2) or positions.shape[-1] != target.dim:
        found = "is missing" if positions is None else f"has shape {tuple(positions.shape)}"
        raise InvalidArgumentError(f"q {found}; it must have shape (points, {target.dim}) or ({target.dim},)")
    require_memory(call.device, 2 * positions.nbytes, "the gradients")
    # The team does not depend on the number of points, so that every call shares one program.
    placement = choose_placement(target, _DEFAULT_CHAINS[True], call.backend, TREE_COST)
    compile_in = functools.partial(compile_density, target, call.backend, placement, _DEFAULT_CHAINS[True])
    density = compile_in(dtype)
    if probe:
        probe.verify(density if dtype == torch.float64 else compile_in(torch.float64))
    values, gradients = _evaluate_in_parts(call, density, positions.reshape(-1, target.dim))
    return pb.EvaluateDensityResponse(
        values=call.encode(values.reshape(positions.shape[:-1])),
        gradients=call.encode(gradients.reshape(positions.shape)),
        execution=call.execution(dtype, density.path),
        source=density.source() if request.include_source else "",
    )


def _evaluate_in_parts(
    call: Call, density: Density, points: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """So that very many points take time slices, and can be cancelled."""
    if len(points) <= density.least_points or len(points) <= density.points_between_checks:
        return density.evaluate(points)
    points = points.contiguous()
    values, gradients = points.new_empty(len(points), dtype=torch.float64), torch.empty_like(points)
    for part in zip(
        *(x.split(density.points_between_checks) for x in (points, values, gradients)), strict=True
    ):
        call.check_cancelled()
        density.evaluate_into(*part)
        call.backend.synchronize()
    return values, gradients


def decode_sampler(message: pb.Sampler) -> Sampler:
    settings = set_fields(message, "step_size", "target_accept")
    # A member of the oneof is a message of settings, named KIND; or the only setting, named KIND_SETTING.
    member = message.WhichOneof("kind")
    if member is None:
        return SAMPLERS["adaptive_nuts"](**settings)
    value = getattr(message, member)
    if member in SAMPLERS:
        return SAMPLERS[member](**settings, **{field.name: x for field, x in value.ListFields()})
    kind, _, setting = member.partition("_")
    return SAMPLERS[kind](**settings, **{setting: value})


def _describe(call: Call, held: ChainSet) -> pb.Chains:
    chains, state = held.chains, held.chains.state
    return pb.Chains(
        resource=describe(held),
        count=chains.count,
        dim=chains.target.dim,
        iteration=state.iteration,
        seed=state.seed,
        step_size=state.step_sizes.median().item(),
        metric_rank=int(state.metric.stretches.count_nonzero()),
        team=state.team,
        execution=call.execution(chains.dtype, state.path, state.group_devices),
        warnings=state.warnings,
        reparameterized=state.reparameterized,
        sampler=state.sampler.kind,
    )
