"""Jobs on the server, and the call that submits a batch of mixture fits as one."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mixwell.calls.gmm import GMM, FitSpec, check_init_columns, column_names
from mixwell.calls.mixture_prior import MixturePrior
from mixwell.errors import (
    DataLossError,
    InvalidArgumentError,
    MixwellError,
    NotFoundError,
    PreconditionError,
    emit,
    error_for,
)
from mixwell.modeling.afterwards import NOTHING_AFTERWARDS, Afterwards
from mixwell.modeling.fingerprint import Fingerprint
from mixwell.modeling.targets import Target
from mixwell.posterior import Posterior
from mixwell.progress import progress_bar
from mixwell.v1 import jobs_pb2 as pb
from mixwell.v1 import tensor_pb2
from mixwell.wire.arguments import as_array, as_number, as_text
from mixwell.wire.handles import Calls, Handle
from mixwell.wire.transport import Sender, Transport, Uploaded

if TYPE_CHECKING:
    import pandas

_TABLE_BYTES = 64 << 20  # of small data sets that travel as one upload


@dataclass(frozen=True)
class JobStatus:
    """`state` is "queued", "running", "done", "cancelled" or "failed". `done` includes `failed`."""

    state: str
    total: int
    done: int
    failed: int
    error: str

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


def _status(job: pb.Job) -> JobStatus:
    state = pb.JobState.Name(job.state).removeprefix("JOB_STATE_").lower()
    return JobStatus(state, job.total, job.done, job.failed, job.error)


Result = GMM | Posterior | MixwellError


class Job(Handle):
    """A batch of fits. It runs whether or not a client is connected, and stays until it is deleted."""

    def __init__(
        self,
        transport: Transport,
        message: pb.Job,
        columns: Sequence[list[str]] = (),
        targets: Sequence[Target | MixwellError] = (),
        fingerprints: Mapping[int, Fingerprint] | None = None,
        afterwards: Mapping[int, Afterwards] | None = None,
    ) -> None:
        super().__init__(transport, message.resource.id)
        self._columns = columns  # of each data set, if they differ: the server keeps only shared names
        self._targets = targets  # or why one could not be sent
        self._fingerprints, self._afterwards = fingerprints, afterwards or {}
        self.seed = message.seed

    def status(self) -> JobStatus:
        return _status(self._transport.call(pb.GetJobRequest(id=self.id)).job)

    def watch(self) -> Iterator[JobStatus]:
        """Yield the status when it changes, and at least once a second, until the job ends."""
        status = self.status()
        yield status
        while not status.ended:
            status = _status(self._transport.call(pb.GetJobRequest(id=self.id, wait_beyond=status.done)).job)
            yield status

    def cancel(self) -> JobStatus:
        """Stop the job. The fits that it has finished are kept."""
        return _status(self._transport.call(pb.CancelJobRequest(id=self.id)).job)

    def _wait(self, timeout: float | None, progress: bool | None) -> JobStatus:
        deadline = None if timeout is None else time.monotonic() + as_number("timeout", timeout)
        statuses = self.watch()
        status = next(statuses)
        with progress_bar("Fitting", status.total, progress, brief=True) as update:
            while not status.ended:
                if deadline is not None and time.monotonic() >= deadline:
                    raise error_for(
                        "DEADLINE_EXCEEDED",
                        f"{self.id} had done {status.done:,} of {status.total:,} fits at the timeout; "
                        "it goes on, so ask again",
                    )
                status = next(statuses)
                update(status.done, f"{status.failed:,} failed" if status.failed else "")
        return status

    def result(self, timeout: float | None = None, *, progress: bool | None = None) -> list[Any]:
        """Wait for the job. Returns, in input order, each entry's `GMM` or `Posterior`, or its own error."""
        status, results = self._wait(timeout, progress), list[Result]()
        while len(results) < status.total:
            results += self._page(len(results))
        for fit, names in zip(results, self._columns, strict=False):
            if isinstance(fit, GMM):
                fit._settings.column_names[:] = names
        warned = [(at, x) for at, x in enumerate(results) if not isinstance(x, MixwellError) and x.warnings]
        if warned:
            emit([_warned(len(warned), status.total, warned[0][0], warned[0][1].warnings[0])])
        return results

    def _page(self, first: int) -> list[Result]:
        page = self._transport.call(pb.ListJobResultsRequest(id=self.id, first=first, columns=True))
        fits: dict[int, GMM] = {}
        for columns in page.gmm_columns:
            fits.update(zip(columns.entries, GMM._from_columns(self._transport, columns), strict=True))
        others, places = iter(page.results), range(first, first + len(fits) + len(page.results))
        return [fits[place] if place in fits else self._read(next(others), place) for place in places]

    def _read(self, entry: pb.JobResult, place: int) -> Result:
        transport, target = self._transport, self._targets[place] if self._targets else None
        if isinstance(target, MixwellError):
            return target
        match entry.WhichOneof("outcome"):
            case "gmm":
                return GMM(transport, entry.gmm)
            case "error":
                return error_for(entry.error.code, entry.error.message)
            case "posterior":
                values, stats = map(transport.arrays, (entry.posterior.variables, entry.posterior.statistics))
                afterwards = self._afterwards.get(place, NOTHING_AFTERWARDS)
                posterior = Posterior._from_reply(
                    transport, entry.posterior.description, values, stats, target, afterwards
                )
                posterior._fingerprint = (self._fingerprints or {}).get(place)
                return posterior
        raise PreconditionError(f"{self.id} is a kind of job that this client lacks; upgrade mixwell")

    def summary(self, timeout: float | None = None, *, progress: bool | None = None) -> "pandas.DataFrame":
        """Wait for a sampling job. One frame for all that succeeded, indexed by entry and coordinate."""
        from mixwell.summary import batch_frame

        status, pages = self._wait(timeout, progress), list[pb.SummarizeJobResponse]()
        while (first := pages[-1].next if pages else 0) < status.total:
            pages.append(self._transport.call(pb.SummarizeJobRequest(id=self.id, first=first)))
        entries = [entry for page in pages for entry in page.entries]
        notes = []
        if missing := status.total - len(entries):
            notes.append(
                f"{missing:,} of {status.total:,} entries failed and are left out; result() has their errors."
            )
        if warned := [entry for page in pages for entry in page.warned_entries]:
            notes.append(
                _warned(
                    len(warned),
                    status.total,
                    warned[0],
                    next(x.first_warning for x in pages if x.first_warning),
                )
            )
        emit(notes)
        shapes = [
            [{x.name: tuple(x.shape) for x in layout.variables} for layout in page.layouts] for page in pages
        ]
        layouts = [own[at] for page, own in zip(pages, shapes, strict=True) for at in page.entry_layouts]
        tables = [self._transport.array(page.summary) for page in pages if page.entries]
        return batch_frame(tables, pages[0].summary_columns, entries, layouts)


def _warned(count: int, total: int, first: int, warning: str) -> str:
    return f"{count:,} of {total:,} fits list warnings. Entry {first}: {warning}"


class JobCalls(Calls):
    def submit_gmm_batch(
        self,
        datasets: Iterable[Any],
        n_components: int | Iterable[int] | None = None,
        covariance_type: str | Iterable[str] | None = None,
        *,
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        reg_covar: float | None = None,
        sample_weight: Iterable[Any] | None = None,
        missing: str = "error",
        init: Target | None = None,
        seed: int | None = None,
        prior: MixturePrior | None = None,
    ) -> Job:
        """Start one fit for each data set. Each is what `fit_gmm` gives for it with the same arguments.

        `sample_weight` has an array, or None, for each data set.
        """
        datasets = _listed("datasets", datasets)
        weights = [None] * len(datasets) if sample_weight is None else _listed("sample_weight", sample_weight)
        if len(weights) != len(datasets):
            raise InvalidArgumentError(
                f"sample_weight has {len(weights)} entries for {len(datasets)} data sets; "
                "give an array or None for each"
            )
        names = list(map(column_names, datasets))
        shared = len(set(map(tuple, names))) == 1
        spec = FitSpec(
            n_components, covariance_type, n_init, max_iter, tol, reg_covar, missing, init, seed, prior
        )
        with self._transport.sending() as send:
            options = spec.encode(send, names[0] if shared else [])
            packer, request = _Packer(send), pb.SubmitGmmBatchRequest(options=options)
            for X, weight in zip(datasets, weights, strict=True):
                packer.pack(request.entries.add(), X, weight, init)
            request.tables.extend(packer.finish())
            return Job(self._transport, self._transport.call(request).job, () if shared else names)

    def job(self, id: str) -> Job:
        """An earlier job, by its id."""
        return Job(self._transport, self._transport.call(pb.GetJobRequest(id=as_text("id", id))).job)

    def jobs(self) -> list[Job]:
        """Your jobs, oldest first. One whose file is damaged is left out, with a warning."""
        found = []
        for resource in self.resources("job"):  # type: ignore[attr-defined]
            with contextlib.suppress(NotFoundError):  # deleted since it was listed
                try:
                    found.append(self.job(resource.id))
                except DataLossError as error:
                    emit([str(error)])
        return found


def _listed(name: str, values: Any) -> list[Any]:
    one_table = hasattr(values, "columns") or (name == "datasets" and getattr(values, "ndim", 3) < 3)
    if one_table or isinstance(values, str | Mapping) or not np.iterable(values):
        raise InvalidArgumentError(
            f"{name} is a single {type(values).__name__}; pass a list with one entry for each data set"
        )
    return list(values)


@dataclass
class _OpenTable:
    index: int
    parts: list[NDArray[Any]]
    rows: int = 0
    size: int = 0


class _Packer:
    """Lays arrays of one dtype and width end to end, so that thousands of them take a few uploads."""

    def __init__(self, send: Sender) -> None:
        self._send = send
        self._tables: list[tensor_pb2.Tensor] = []
        self._open: dict[tuple[Any, ...], _OpenTable] = {}
        self._uploads: dict[str, int] = {}  # a server stores a copy of each table of a job

    def pack(self, entry: pb.BatchEntry, X: Any, weights: Any, init: Target | None) -> None:
        try:
            if init is not None:
                check_init_columns(init, column_names(X))
            self._add(entry.x, "X", X)
            if weights is not None:
                self._add(entry.sample_weight, "sample_weight", weights)
        except InvalidArgumentError as error:
            entry.CopyFrom(pb.BatchEntry(refusal=str(error)))

    def finish(self) -> list[tensor_pb2.Tensor]:
        for key in list(self._open):
            self._close(key)
        return self._tables

    def _add(self, place: pb.TableSlice, name: str, value: Any) -> None:
        if isinstance(value, Uploaded):
            if value.id not in self._uploads:
                self._uploads[value.id] = self._whole(name, value)
            place.table = self._uploads[value.id]
            return
        array = as_array(name, value)
        if array.ndim not in (1, 2) or array.nbytes >= _TABLE_BYTES:
            place.table = self._whole(name, array)
            return
        key = array.dtype, array.shape[1:]
        if key not in self._open:
            self._open[key] = _OpenTable(len(self._tables), [])
            self._tables.append(tensor_pb2.Tensor())
        table = self._open[key]
        place.table, place.first_row, place.rows = table.index, table.rows, len(array)
        table.parts.append(array)
        table.rows, table.size = table.rows + len(array), table.size + array.nbytes
        if table.size >= _TABLE_BYTES:
            self._close(key)

    def _whole(self, name: str, value: Any) -> int:
        self._tables.append(self._send(name, value))
        return len(self._tables) - 1

    def _close(self, key: tuple[Any, ...]) -> None:
        table = self._open.pop(key)
        self._tables[table.index] = self._send.concatenated("datasets", table.parts)
