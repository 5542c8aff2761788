"""JobService."""

import torch

from mixwell.errors import InvalidArgumentError, NotFoundError, PreconditionError
from mixwell.v1 import jobs_pb2 as pb
from mixwell.wire import codec
from mixwell_kernels.checks import check_range
from mixwell_kernels.mixture.rows import check_missing
from mixwell_server.base.limits import MAX_JOB_ENTRIES
from mixwell_server.cluster import pool
from mixwell_server.resources.job import Entry, Job, Refusal, Slice, State
from mixwell_server.rpc.call import Call, describe
from mixwell_server.rpc.gmm import decode_options, encode_state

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
    entries = [
        _entry(f"entries[{index}]", entry, tables, gone) for index, entry in enumerate(request.entries)
    ]
    job = call.add(Job(tables, entries, options, missing))
    slot = call.find(Job, job.id)
    call.after_commit(lambda: call.core.runner.submit(job, slot))
    return pb.SubmitGmmBatchResponse(job=_encode_job(job))


def get_job(call: Call, request: pb.GetJobRequest) -> pb.GetJobResponse:
    job = call.get(Job, request.id)
    if request.HasField("wait_beyond"):
        with job.changed:
            job.changed.wait_for(lambda: job.ended or len(job.results) > request.wait_beyond, _WAIT_SECONDS)
    return pb.GetJobResponse(job=_encode_job(job))


def cancel_job(call: Call, request: pb.CancelJobRequest) -> pb.CancelJobResponse:
    job, slot = call.get(Job, request.id), call.find(Job, request.id)
    # The job commits by itself, since the runner changes it too. A second cancel has no effect anyway.
    job.end(State.CANCELLED, save=lambda: call.registry.commit([slot]))
    return pb.CancelJobResponse(job=_encode_job(job))


def list_job_results(call: Call, request: pb.ListJobResultsRequest) -> pb.ListJobResultsResponse:
    job = call.get(Job, request.id)
    with job.changed:
        if not job.ended:
            raise PreconditionError(f"{job.id} is still {job.state}; wait for it to end, or cancel it")
    results, size = [], 0
    for index in range(request.first, len(job.entries)):
        result = job.result(index)
        if isinstance(result, Refusal):
            results.append(pb.JobResult(error=pb.EntryError(code=result.code, message=result.message)))
        else:
            results.append(pb.JobResult(gmm=encode_state(call, result)))
        size += results[-1].ByteSize()
        if size >= codec.CHUNK_BYTES:
            break
    return pb.ListJobResultsResponse(results=results)


def _entry(name: str, message: pb.BatchEntry, tables: list[torch.Tensor], gone: dict[int, str]) -> Entry:
    slices = {"x": message.x} | (
        {"sample_weight": message.sample_weight} if message.HasField("sample_weight") else {}
    )
    if refusal := message.refusal or next(
        (gone[part.table] for part in slices.values() if part.table in gone), ""
    ):
        return Entry(None, refusal=refusal)
    x, *weights = (_slice(f"{name}.{field}", part, tables) for field, part in slices.items())
    return Entry(x, weights[0] if weights else None)


def _slice(name: str, message: pb.TableSlice, tables: list[torch.Tensor]) -> Slice:
    if message.table >= len(tables):
        raise InvalidArgumentError(
            f"{name} names table {message.table}, but the request has {len(tables)}; send it"
        )
    if not message.HasField("rows"):
        return message.table, 0, None
    table = tables[message.table]
    if table.ndim == 0 or message.first_row + message.rows > table.shape[0]:
        raise InvalidArgumentError(
            f"{name} ends at row {message.first_row + message.rows:,}, but its table has shape "
            f"{tuple(table.shape)}; correct first_row or rows"
        )
    return message.table, message.first_row, message.rows


def _encode_job(job: Job) -> pb.Job:
    with job.changed:
        stalled = pool.connected and not pool.connected.workers() and not job.ended
        return pb.Job(
            resource=describe(job),
            state=f"JOB_STATE_{job.state.name}",
            total=len(job.entries),
            done=len(job.results),
            failed=job.failed,
            seed=job.options.seed,
            error=job.error or job.delay or (_NO_WORKERS if stalled else ""),
        )
