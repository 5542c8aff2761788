"""JobService."""

from collections import Counter

import torch

from mixwell.errors import InvalidArgumentError, NotFoundError, PreconditionError
from mixwell.v1 import jobs_pb2 as pb
from mixwell.wire import codec
from mixwell_kernels.checks import check_range
from mixwell_kernels.mcmc.sets.plan import Fit
from mixwell_kernels.mixture.rows import check_missing
from mixwell_server.base.limits import MAX_JOB_ENTRIES
from mixwell_server.base.memory import HOST, require_memory
from mixwell_server.jobs.job import RESULT_BYTES, Entry, Job, Slice
from mixwell_server.jobs.kinds.gmm_batch import GmmBatch
from mixwell_server.jobs.kinds.sample_batch import SampleBatch
from mixwell_server.jobs.work import Refusal
from mixwell_server.resources.gmm import GmmState
from mixwell_server.rpc.call import Call, describe
from mixwell_server.rpc.gmm import decode_options, encode_state
from mixwell_server.rpc.gmm_columns import GmmColumns
from mixwell_server.rpc.sample_batch import decode_job, encode_fit, encode_summaries

_WAIT_SECONDS = 1.0
_NO_WORKERS = "it waits, because the Ray cluster has no workers"


def submit_gmm_batch(call: Call, request: pb.SubmitGmmBatchRequest) -> pb.SubmitGmmBatchResponse:
    check_range("the number of data sets", len(request.entries), 1, MAX_JOB_ENTRIES)
    call.core.runner.require_room(call.owner)
    options, missing = decode_options(call, request.options), request.options.missing or "error"
    check_missing(missing)
    tables, gone = [], {}
    for index, table in enumerate(request.tables):
        try:
            tables.append(call.host_tensor(f"tables[{index}]", table))
        except NotFoundError as error:  # only the entries that use it fail
            tables.append(torch.empty(0))
            gone[index] = str(error)
    shapes = [tuple(table.shape) for table in tables]
    entries = [_entry(at, entry, shapes, gone) for at, entry in enumerate(request.entries)]
    job = Job(work := GmmBatch(options, missing), entries, tables)
    uses = Counter(x.table for entry in entries if (x := entry.slices[0]))
    parameters = sum(count * work.least_result_bytes(shapes[table]) for table, count in uses.items())
    job.expected_bytes = RESULT_BYTES * len(entries) + parameters
    require_memory(HOST, job.expected_bytes, f"the results of {len(entries):,} fits", "send fewer data sets")
    return pb.SubmitGmmBatchResponse(job=_submit(call, job))


def submit_sample_batch(call: Call, request: pb.SubmitSampleBatchRequest) -> pb.SubmitSampleBatchResponse:
    call.core.runner.require_room(call.owner)
    return pb.SubmitSampleBatchResponse(job=_submit(call, decode_job(call, request)))


def get_job(call: Call, request: pb.GetJobRequest) -> pb.GetJobResponse:
    job = call.get(Job, request.id)
    if request.HasField("wait_beyond"):
        with job.changed:
            job.changed.wait_for(lambda: job.ended or len(job.results) > request.wait_beyond, _WAIT_SECONDS)
    return pb.GetJobResponse(job=_encode_job(call, job))


def cancel_job(call: Call, request: pb.CancelJobRequest) -> pb.CancelJobResponse:
    job = call.get(Job, request.id)
    call.core.runner.cancel(job, call.find(Job, request.id))  # a repeat has no effect, so needs no record
    return pb.CancelJobResponse(job=_encode_job(call, job))


def summarize_job(call: Call, request: pb.SummarizeJobRequest) -> pb.SummarizeJobResponse:
    job = _ended_job(call, request.id)
    if not isinstance(job.work, SampleBatch):
        raise PreconditionError(f"{job.id} samples nothing, so it has no summary; read its results")
    return encode_summaries(call, job, request.first)


def _ended_job(call: Call, job_id: str) -> Job:
    job = call.get(Job, job_id)
    with job.changed:
        if not job.ended:
            raise PreconditionError(f"{job.id} is still {job.state}; wait for it to end, or cancel it")
    return job


def list_job_results(call: Call, request: pb.ListJobResultsRequest) -> pb.ListJobResultsResponse:
    job, page, columns, size = _ended_job(call, request.id), pb.ListJobResultsResponse(), GmmColumns(), 0
    for index in range(request.first, len(job.entries)):
        result = job.result(index)
        if request.columns and isinstance(result, GmmState) and (added := columns.add(index, result)):
            size += added
        else:
            page.results.append(message := _encode_result(call, result))
            size += message.ByteSize()
        if size >= codec.CHUNK_BYTES or call.downloads:
            break
    columns.encode(call, page)
    return page


def _submit(call: Call, job: Job) -> pb.Job:
    handle = call.find(Job, call.add(job).id)
    call.after_commit.append(lambda: call.core.runner.submit(job, handle))
    return _encode_job(call, job)


def _encode_result(call: Call, result: Refusal | GmmState | Fit) -> pb.JobResult:
    match result:
        case Refusal():
            return pb.JobResult(error=pb.EntryError(code=result.code, message=result.message))
        case GmmState():
            return pb.JobResult(gmm=encode_state(call, result))
        case Fit():
            return pb.JobResult(posterior=encode_fit(call, result))


def _entry(at: int, message: pb.BatchEntry, shapes: list[tuple[int, ...]], gone: dict[int, str]) -> Entry:
    x, weights = message.x, message.sample_weight if message.HasField("sample_weight") else None
    if refusal := message.refusal or gone.get(x.table) or (weights and gone.get(weights.table)):
        return Entry((None, None), refusal)
    rows = _slice(at, "x", x, shapes)
    return Entry((rows, _slice(at, "sample_weight", weights, shapes) if weights else None))


def _slice(at: int, field: str, message: pb.TableSlice, shapes: list[tuple[int, ...]]) -> Slice:
    if (index := message.table) >= len(shapes):
        raise InvalidArgumentError(
            f"entries[{at}].{field} names table {index}, but the request has {len(shapes)}; send it"
        )
    if not message.HasField("rows"):
        return Slice(index)
    shape, first_row, rows = shapes[index], message.first_row, message.rows
    if not shape or first_row + rows > shape[0]:
        raise InvalidArgumentError(
            f"entries[{at}].{field} ends at row {first_row + rows:,}, but its table has shape {shape}; "
            "correct first_row or rows"
        )
    return Slice(index, first_row, rows)


def _encode_job(call: Call, job: Job) -> pb.Job:
    with job.changed:
        stalled = call.cluster and not call.cluster.workers() and not job.ended
        return pb.Job(
            resource=describe(job),
            state=f"JOB_STATE_{job.state.name}",
            total=len(job.entries),
            done=len(job.results),
            failed=job.failed,
            seed=job.work.seed,
            error=job.error or job.delay or (_NO_WORKERS if stalled else ""),
        )
