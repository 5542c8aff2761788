"""The calls of JobService that are about sampling many targets."""

import torch

from mixwell.errors import InvalidArgumentError
from mixwell.v1 import draws_pb2
from mixwell.v1 import jobs_pb2 as pb
from mixwell.wire import codec
from mixwell_kernels.checks import check_range
from mixwell_kernels.density.precision import likely_dtype
from mixwell_kernels.mcmc.diagnostics import COLUMNS
from mixwell_kernels.mcmc.sets.entries import Group
from mixwell_kernels.mcmc.sets.plan import Fit, Plan
from mixwell_server.base.limits import MAX_JOB_ENTRIES
from mixwell_server.base.memory import HOST, require_memory
from mixwell_server.jobs.job import RESULT_BYTES, Entry, Job, Slice
from mixwell_server.jobs.kinds.sample_batch import SampleBatch, declared_shapes, places, reported_values
from mixwell_server.rpc.call import Call
from mixwell_server.rpc.chains import decode_sampler
from mixwell_server.rpc.draws import encode_evidence
from mixwell_server.rpc.targets import decode_probe, decode_target, model_warnings

_CHAINS, _DRAWS, _WARMUP = 4, 1000, 500
_STATISTICS_BYTES = 32  # of a draw


def decode_job(call: Call, request: pb.SubmitSampleBatchRequest) -> Job:
    count = len(request.refusals) + sum(len(group.entries) for group in request.groups)
    check_range("the number of targets", count, 1, MAX_JOB_ENTRIES)
    sampler = decode_sampler(request.sampler)
    plan = Plan(
        sampler=sampler,
        seed=request.seed,
        chains=request.chains or max(_CHAINS, sampler.least_chains),
        draws=request.draws or _DRAWS,
        warmup=request.warmup if request.HasField("warmup") else _WARMUP,
        precision=request.precision or "auto",
        variables=tuple(request.variables),
        summaries_only=request.summaries_only,
    )
    entries = {
        place: Entry((), refusal or "the client refused it") for place, refusal in request.refusals.items()
    }
    groups, tables = [], list[torch.Tensor]()
    for number, message in enumerate(request.groups):
        group, own = _decode_group(call, message, number, len(request.groups))
        indices = [None if table is None else len(tables) + at for at, table in enumerate(own)]
        tables += [torch.empty(0) if table is None else table for table in own]
        groups.append(group)
        for row, place in enumerate(message.entries):
            entries[place] = Entry(
                tuple(None if index is None else Slice(index, row, 1) for index in indices)
            )
    if sorted(entries) != list(range(count)):
        raise InvalidArgumentError(
            f"the entries and refusals must name each place from 0 to {count - 1} once"
        )
    needed = sum(
        len(x.entries) * _fit_bytes(call, group, plan)
        for x, group in zip(request.groups, groups, strict=True)
    )
    require_memory(
        HOST,
        needed,
        f"the results of {count:,} targets",
        "choose variables, or pass variables=[] for summaries alone",
    )
    job = Job(SampleBatch(plan, tuple(groups)), [entries[place] for place in range(count)], tables)
    job.expected_bytes = needed
    return job


def _decode_group(
    call: Call, message: pb.TargetGroup, number: int, groups: int
) -> tuple[Group, list[torch.Tensor | None]]:
    """Also the tables of which each entry has a row."""
    name, count, spec = f"groups[{number}]", len(message.entries), decode_target(call, message.target)
    data = {x.name: call.host_tensor(x.name, x.tensor) for x in message.data}
    for key, table in data.items():
        if (
            spec.kind != "graph"
            or key not in spec.tensors
            or table.shape != (count, *spec.tensors[key].shape)
        ):
            raise InvalidArgumentError(
                f"{name}.data[{key[:80]!r}] must stack the graph's tensor of that name for each entry"
            )
    rows, probed = (
        list(message.rows) or [0] * count,
        message.probed_in if message.HasField("probed_in") else number,
    )
    if not count or len(rows) != count or max(rows) > message.capacity or probed >= groups:
        raise InvalidArgumentError(
            f"{name} needs entries, rows of at most its capacity for each, and a probed_in that exists"
        )
    shapes = declared_shapes(spec, "variables") | declared_shapes(spec, "terms")
    for key, axis in message.row_axes.items():
        if axis >= len(shapes.get(key, ())) or shapes[key][axis] < message.capacity - min(rows):
            raise InvalidArgumentError(
                f"{name}.row_axes[{key[:80]!r}] is no padded axis of a variable or a likelihood"
            )
    starts, own = call.optional_tensor("starts", message), spec.fields.get("start")
    if starts is not None and not (own and starts.shape == (count, len(own))):
        raise InvalidArgumentError(
            f"{name}.starts must have a row for each entry, as long as the graph's start"
        )
    if starts is None and own:
        starts = torch.tensor(own, dtype=torch.float64).repeat(count, 1)
    probe, warnings = decode_probe(call, message.target), model_warnings(message.target)
    group = Group(spec, tuple(data), message.capacity, dict(message.row_axes), probe, warnings)
    return group, [places(number, probed, rows), starts, *data.values()]


def _fit_bytes(call: Call, group: Group, plan: Plan) -> int:
    shapes = declared_shapes(group.spec, "variables")
    if unknown := [name for name in plan.variables if shapes and name not in shapes]:
        raise InvalidArgumentError(
            f"variables has {unknown[0]!r}, which a model lacks; choose from {list(shapes)}"
        )
    values = reported_values(group.spec, plan.variables)
    draw = values * likely_dtype(plan.precision, call.backend).itemsize * (not plan.summaries_only)
    draw += _STATISTICS_BYTES * plan.keeps_statistics
    return plan.chains * plan.draws * draw + 8 * len(COLUMNS) * values + RESULT_BYTES


def _drawn(shapes: dict[str, list[int]]) -> list[draws_pb2.DrawnValue]:
    return [draws_pb2.DrawnValue(name=name, shape=shape) for name, shape in shapes.items()]


def encode_summaries(call: Call, job: Job, first: int) -> pb.SummarizeJobResponse:
    page, tables, size = pb.SummarizeJobResponse(summary_columns=COLUMNS, next=first), [], 0
    layouts: dict[str, int] = {}
    while page.next < len(job.entries) and size < codec.CHUNK_BYTES:
        if isinstance(fit := job.result(page.next), Fit):
            if (key := repr(fit.shapes)) not in layouts:
                layouts[key] = len(layouts)
                page.layouts.add(variables=_drawn(fit.shapes))
            page.entries.append(page.next)
            page.entry_layouts.append(layouts[key])
            page.warned_entries.extend([page.next] * bool(fit.warnings))
            page.first_warning = page.first_warning or next(iter(fit.warnings), "")
            tables.append(fit.summary)
            size += fit.summary.nbytes
        page.next += 1
    if tables:
        page.summary.CopyFrom(call.encode(torch.cat(tables)))
    return page


def encode_fit(call: Call, fit: Fit) -> pb.BatchPosterior:
    description = draws_pb2.GetDrawsResponse(
        chains=fit.chains,
        draws=fit.draws,
        variables=_drawn(fit.shapes),
        likelihoods=_drawn(fit.likelihood_shapes),
        summary=call.encode(fit.summary),
        summary_columns=COLUMNS,
        divergences=fit.divergences,
        gradient_evaluations=fit.steps,
        warnings=fit.warnings,
        execution=call.execution(fit.precision, fit.path, fit.device),
        seed=fit.seed,
        reparameterized=fit.reparameterized,
        evidence=encode_evidence(fit.log_evidences),
    )
    values, statistics = (call.encode_named(x.items()) for x in (fit.values, fit.statistics))
    return pb.BatchPosterior(description=description, variables=values, statistics=statistics)
