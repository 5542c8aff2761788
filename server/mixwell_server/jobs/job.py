"""A job of any kind: its entries, the results so far, and its saved form."""

import enum
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from mixwell.errors import PreconditionError
from mixwell_kernels import InputError
from mixwell_kernels.runtime.host_memory import reserve
from mixwell_server.cluster.pool import Hardware
from mixwell_server.jobs.work import KINDS, Refusal, Turn, Work
from mixwell_server.resources.footprint import Footprint, tensor_bytes
from mixwell_server.resources.resource import Resource
from mixwell_server.store import forms
from mixwell_server.store.folder import DiskError
from mixwell_server.store.forms import JSON, Attributes, Fixed, Form, Nested, Scope, Span, Via
from mixwell_server.store.snapshot import LazyParts, Snapshot

_MAX_DEVICE_FAULTS = 3
_TURN_BYTES = 1 << 28  # for each worker
_TURN_SLOW_ENTRIES = 8
_ADJACENT_BYTES = 1 << 24  # of the entries that are prepared at once
_LEAST_ENTRY_BYTES = 1 << 16  # a smaller entry takes hardly less time
_RESULTS_PER_PART = 1024
_ENTRY_BYTES = 300  # of Python's objects
RESULT_BYTES = 2000  # likewise, besides its tensors

Save = Callable[[], None]


class State(enum.StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    CANCELLED = "cancelled"
    FAILED = "failed"


class Slice(NamedTuple):
    table: int
    first_row: int = 0
    rows: int | None = None  # None for the whole table

    def of(self, tables: list[torch.Tensor]) -> torch.Tensor:
        table = tables[self.table]
        return table if self.rows is None else table[self.first_row : self.first_row + self.rows]


class Entry(NamedTuple):
    slices: tuple[Slice | None, ...]  # the kind of job says what each is
    refusal: str = ""  # why it cannot be done


_ENTRIES = Via(
    JSON,
    dump=lambda entries: [[*entry.slices, entry.refusal] for entry in entries],
    load=lambda rows: [Entry(tuple(each and Slice(*each) for each in row[:-1]), row[-1]) for row in rows],
)
_TABLES = Via(
    forms.TensorDict("table."),
    dump=lambda tables: {str(index): table for index, table in enumerate(tables)},
    load=lambda named: [named[str(index)] for index in range(len(named))],
)
_REFUSAL = Via(Nested(forms.fields_of(Refusal)), key="refusal")


@dataclass
class _ResultOrRefusal:
    form: Form  # of a result

    def write(self, value: Any, key: str, scope: Scope) -> None:
        (_REFUSAL if isinstance(value, Refusal) else self.form).write(value, key, scope)

    def read(self, key: str, scope: Scope) -> Any:
        return (_REFUSAL if "refusal" in scope.fields else self.form).read(key, scope)


@functools.cache
def _form(kind: str) -> Form:
    if kind not in KINDS:
        raise PreconditionError(f"the job is of the kind {kind!r}, which this release lacks; upgrade Mixwell")
    work, result = KINDS[kind], _ResultOrRefusal(KINDS[kind].result_form)

    def segment(first: int, end: int) -> Form:
        return forms.Items({f"result.{index}": Nested(result, f"{index}.") for index in range(first, end)})

    attributes: dict[str, Form] = {
        "work.kind": Via(JSON, omit_empty=True),
        "submitted": Via(Fixed(forms.Items({"work": work.form, "entries": _ENTRIES})), key="entries"),
        "tables": Via(Fixed(_TABLES), omit_empty=True),
        "segments": Via(forms.Growing(segment), key="results"),
        "state": Via(JSON, str, State),
        "error": JSON,
        "device_faults": Via(JSON, key="strikes"),
        "crash_count": Via(JSON, key="deaths", omit_empty=True),
        "expected_bytes": Via(JSON, omit_empty=True),
    }
    return Attributes(attributes)


class Job(Resource):
    """Entries are done in order. A result does not depend on those beside it, so any split into turns,
    or a restart between two of them, gives the same results."""

    kind = "job"
    uses_device = False

    def __init__(self, work: Work[Any, Any], entries: list[Entry], tables: list[torch.Tensor]) -> None:
        self.work, self.entries = work, entries
        self.tables = tables  # dropped when it ends
        self.results: list[Any] = []
        self.segments: dict[Span, list[Any]] = {}  # the same results, in the parts in which they are saved
        self.failed = 0  # the Refusals among them
        self.state = State.QUEUED
        self.error = ""
        self.delay = ""  # why it is waiting
        self.device_faults = 0  # fatal ones, since it last finished a turn
        self.crash_count = 0  # likewise, turns that the server did not survive; one under way may count
        self.expected_bytes = 0  # of all its results, which count from the start
        self.result_bytes = 0
        self.changed = threading.Condition()
        self._unsaved_results: list[Any] = []

    @classmethod
    def restore(cls, snapshot: Snapshot, hardware: Hardware) -> Self:
        """A job that has not ended goes on once it is given to the runner."""
        scope = Scope(snapshot.fields, snapshot.tensors, hardware.backend.device)
        saved = _form(snapshot.fields.get("kind", "")).read("", scope)
        work, entries = saved.pop("submitted")
        job = cls(work, entries, saved.pop("tables"))
        vars(job).update({name: value for name, value in saved.items() if name != "kind"})
        job.results = list(itertools.chain(*job.segments.values()))
        job.failed, job.result_bytes = _count_refusals(job.results), _bytes_of(work, job.results)
        return job

    @property
    def submitted(self) -> tuple[Work[Any, Any], list[Entry]]:
        return self.work, self.entries

    @property
    def bytes_to_come(self) -> int:
        return 0 if self.ended else max(0, self.expected_bytes - self.result_bytes)

    def reserve_results(self) -> None:
        """Keep other work from the host memory that they will take."""
        with self.changed:
            reserve(self, self.bytes_to_come)

    def interrupt(self) -> None:
        self.reserve_results()  # it may have been deleted

    @functools.cached_property
    def _submitted_bytes(self) -> int:
        return tensor_bytes(self.work) + _ENTRY_BYTES * len(self.entries)

    def footprint(self) -> Footprint:
        tables = tensor_bytes(list({id(table): table for table in self.tables}.values()))
        return Footprint.on_host(self._submitted_bytes + tables + self.result_bytes + self.bytes_to_come)

    def parts(self) -> LazyParts:
        """A job has no one `form`: each kind of work has its own."""
        with self.changed:
            return forms.parts_of(_form(self.work.kind), self)

    @property
    def busy(self) -> bool:
        with self.changed:  # its end counts only once it is saved
            return not self.ended

    @property
    def ended(self) -> bool:
        return self.deleted or self.state not in (State.QUEUED, State.RUNNING)

    def result(self, index: int) -> Any:
        """Of a job that has ended."""
        if index < len(self.results):
            return self.results[index]
        if self.state == State.FAILED:
            return Refusal("INTERNAL", f"the job failed before this entry was fitted: {self.error}")
        return Refusal("CANCELLED", "the job was cancelled before this entry was fitted; submit it again")

    def first_turn_entries(self, gpu: bool) -> int:
        """Of a new job. One that resumes starts smaller, since an entry of it may have ended the server."""
        tables, count = self.tables, 0  # a job that has ended has none
        room = self.work.first_turn_bytes(gpu) if tables else 0
        row_bytes = [_row_bytes(table) for table in tables]
        for entry in self.entries if room else ():
            x = entry.slices[0]
            size = 0 if not x else tables[x.table].nbytes if x.rows is None else x.rows * row_bytes[x.table]
            if (room := room - max(size, _LEAST_ENTRY_BYTES)) < 0:
                break
            count += 1
        return max(count, self.work.first_turn_entries(gpu))

    def take_turn(self, count: int, turn: Turn, save: Save) -> None:
        """Do `count` more entries on each worker, or fewer if large or slow.

        Nobody sees them before `save`.
        """
        with self.changed:
            if self.ended:
                return
            self.state, first, tables = State.RUNNING, len(self.results), self.tables
        if not self._unsaved_results:
            inputs = self._inputs(self.entries[first : first + count * turn.workers], tables, turn)
            self._unsaved_results = turn.compute(self.work, inputs)
        results = self.results + self._unsaved_results
        spans = itertools.pairwise([*range(first, len(results), _RESULTS_PER_PART), len(results)])
        try:
            self.update(
                save,
                results=results,
                segments=self.segments | {span: results[slice(*span)] for span in spans},
                failed=self.failed + _count_refusals(self._unsaved_results),
                result_bytes=self.result_bytes + _bytes_of(self.work, self._unsaved_results),
                state=State.DONE if len(results) == len(self.entries) else State.RUNNING,
                device_faults=0,
                crash_count=0,
            )
        except DiskError as error:
            self.delay = f"it waits, because {error}"
            raise
        self._unsaved_results = []

    def end(self, state: State, save: Save, error: str = "") -> None:
        """Does nothing to a job that has ended already."""
        self.update(save, state=state, error=error)

    def count_device_fault(self, fault: str, save: Save) -> None:
        if (faults := self.device_faults + 1) < _MAX_DEVICE_FAULTS:
            self.update(save, device_faults=faults)
        else:
            self.end(State.FAILED, save, f"the device failed in {faults} turns of it in a row: {fault}")

    def update(self, save: Save, **values: Any) -> None:
        """Set these attributes and save, or neither."""
        with self.changed:
            if self.ended:
                return
            before = {name: getattr(self, name) for name in (*values, "tables")}
            vars(self).update(values)
            self.tables = [] if self.ended else self.tables
            try:
                save()
            except BaseException:
                vars(self).update(before)
                raise
            self.delay = ""
            self.reserve_results()
            self.changed.notify_all()

    def _inputs(self, entries: list[Entry], tables: list[torch.Tensor], turn: Turn) -> list[Any]:
        inputs: list[Any] = []
        bytes_left, slow_left = _TURN_BYTES * turn.workers, _TURN_SLOW_ENTRIES * turn.workers
        for prepared in self._prepared(entries, tables):
            inputs.append(prepared)
            if not isinstance(prepared, Refusal):
                bytes_left -= self.work.nbytes(prepared)
                slow_left -= self.work.is_slow(prepared, turn.hardware.backend)
            if bytes_left <= 0 or not slow_left:
                break
        return inputs

    def _prepared(self, entries: list[Entry], tables: list[torch.Tensor]) -> Iterator[Any]:
        first = 0
        while first < len(entries):
            joined, lengths = _adjacent(entries, first, tables)
            own = entries[first : first + max(1, len(lengths))]
            together = self.work.prepare_adjacent(joined.of(tables), lengths) if joined else None
            yield from together or (self._prepare(entry, tables) for entry in own)
            first += len(own)

    def _prepare(self, entry: Entry, tables: list[torch.Tensor]) -> Any:
        try:
            if entry.refusal:
                raise InputError(entry.refusal)
            return self.work.prepare([each and each.of(tables) for each in entry.slices])
        except InputError as error:
            return Refusal.of(error)


def _row_bytes(table: torch.Tensor) -> int:
    return table.element_size() * math.prod(table.shape[1:])


def _adjacent(entries: list[Entry], first: int, tables: list[torch.Tensor]) -> tuple[Slice | None, list[int]]:
    """The entries from `first` on that have one slice each, end to end: a slice of all, and their lengths."""
    lengths: list[int] = []
    if not (start := entries[first].slices[0] if entries[first].slices else None):
        return None, lengths
    table, end = tables[start.table], start.first_row
    last_start = end + _ADJACENT_BYTES // max(1, _row_bytes(table))
    for index in range(first, len(entries)):
        slices, refusal = entries[index]
        if refusal or not (own := slices[0]) or own.rows is None or any(slices[1:]):
            break
        if own.table != start.table or own.first_row != end or end > last_start:
            break
        lengths.append(own.rows)
        end += own.rows
    return Slice(start.table, start.first_row, end - start.first_row) if len(lengths) > 1 else None, lengths


def _bytes_of(work: Work[Any, Any], results: list[Any]) -> int:
    tensors = sum(work.result_bytes(result) for result in results if not isinstance(result, Refusal))
    return tensors + RESULT_BYTES * len(results)


def _count_refusals(results: list[Any]) -> int:
    return sum(isinstance(result, Refusal) for result in results)
