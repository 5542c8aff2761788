"""A batch of mixture fits, done a few at a time."""

import dataclasses
import enum
import functools
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

from mixwell_kernels import InputError, LimitError
from mixwell_kernels.mixture.engine import Watch
from mixwell_kernels.mixture.fitting import fit_batch
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Rows, as_floats
from mixwell_server.base.memory import is_out_of_memory
from mixwell_server.cluster import pool
from mixwell_server.cluster.mixtures import fit_spread
from mixwell_server.resources.gmm import GmmState, mixture_tensors, restore_mixture
from mixwell_server.resources.resource import CHANGING, Pieces, Resource, Snapshot, joined
from mixwell_server.store import DiskError

MAX_STRIKES = 3
_TURN_BYTES = 1 << 28
_PART_RESULTS = 1024

# A table's index, a first row and a number of rows, or None for the whole table.
Slice = tuple[int, int, int | None]


class State(enum.StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    CANCELLED = "cancelled"
    FAILED = "failed"


@dataclass(frozen=True)
class Entry:
    x: Slice | None
    sample_weight: Slice | None = None
    refusal: str = ""  # why it has no rows


@dataclass(frozen=True)
class Refusal:
    code: str
    message: str

    @classmethod
    def of(cls, error: InputError) -> "Refusal":
        return cls("RESOURCE_EXHAUSTED" if isinstance(error, LimitError) else "INVALID_ARGUMENT", str(error))


Result = GmmState | Refusal
Save = Callable[[], None]


def _unsaved() -> None:
    """The `Save` of a job that lives only in memory."""


class Job(Resource):
    """Entries are done in order. A fit does not depend on those beside it, so any split into turns,
    or a restart between two of them, gives the same results."""

    kind = "job"
    uses_device = False

    def __init__(
        self, tables: list[torch.Tensor], entries: list[Entry], options: FitOptions, missing: str
    ) -> None:
        super().__init__()
        self.entries, self.options, self.missing = entries, options, missing
        self.results: list[Result] = []
        self.state, self.failed, self.error = State.QUEUED, 0, ""
        self.strikes = 0  # fatal faults of the device since it last finished a turn
        self.deaths = 0  # likewise, turns that the server did not survive; one under way may count already
        self.delay = ""  # why it is not getting on
        self.queued_seconds = 0.0  # of its last turn, waiting for a cluster
        self.changed = threading.Condition()
        self._tables = tables
        self._cuts = [0]  # where the saved parts of the results begin and end
        self._unpublished: list[Result] = []

    @property
    def busy(self) -> bool:
        with self.changed:  # its end counts only once it is saved
            return not self.ended

    @property
    def ended(self) -> bool:
        return self.deleted or self.state not in (State.QUEUED, State.RUNNING)

    def take_turn(self, count: int, device: torch.device, watch: Watch, save: Save = _unsaved) -> None:
        """Fit `count` more entries on each worker, or fewer if large. Nobody sees them before `save`."""
        with self.changed:
            if self.ended:
                return
            self.state, first, tables = State.RUNNING, len(self.results), self._tables
        self.queued_seconds = 0.0
        if not self._unpublished:
            self._unpublished = self._fit(self._inputs(first, count, tables), device, watch)
        results = self.results + self._unpublished
        try:
            self._change(
                save,
                results=results,
                failed=self.failed + sum(isinstance(result, Refusal) for result in self._unpublished),
                strikes=0,
                deaths=0,
                state=State.DONE if len(results) == len(self.entries) else State.RUNNING,
                _cuts=[*self._cuts, *range(first + _PART_RESULTS, len(results), _PART_RESULTS), len(results)],
            )
        except DiskError as error:
            self.delay = f"it waits, because {error}"
            raise
        self._unpublished = []

    def end(self, state: State, error: str = "", save: Save = _unsaved) -> None:
        """Does nothing to a job that has ended already."""
        self._change(save, state=state, error=error)

    def blame(self, fault: str, save: Save) -> None:
        """The device failed during this job's turn."""
        if self.strikes + 1 < MAX_STRIKES:
            self._change(save, strikes=self.strikes + 1)
        else:
            self.end(State.FAILED, f"the device failed in {MAX_STRIKES} turns of it in a row: {fault}", save)

    def set_deaths(self, count: int, save: Save) -> None:
        self._change(save, deaths=count)

    def _change(self, save: Save, **values: Any) -> None:
        with self.changed:
            if self.ended:
                return
            before = {name: getattr(self, name) for name in (*values, "_tables")}
            vars(self).update(values)
            self._tables = [] if self.ended else self._tables
            try:
                save()
            except BaseException:
                vars(self).update(before)
                raise
            self.delay = ""
            self.changed.notify_all()

    def _inputs(self, first: int, count: int, tables: list[torch.Tensor]) -> list[Rows | InputError]:
        inputs, size, workers = [], 0, pool.connected.width() if pool.connected else 1
        for entry in self.entries[first : first + count * workers]:
            inputs.append(rows := self._rows(entry, tables))
            size += rows.values.nbytes if isinstance(rows, Rows) else 0
            if size >= _TURN_BYTES * workers:
                break
        return inputs

    def result(self, index: int) -> Result:
        """Of a job that has ended."""
        if index < len(self.results):
            return self.results[index]
        if self.state == State.FAILED:
            return Refusal("INTERNAL", f"the job failed before this entry was fitted: {self.error}")
        return Refusal("CANCELLED", "the job was cancelled before this entry was fitted; submit it again")

    def _fit(self, inputs: list[Rows | InputError], device: torch.device, watch: Watch) -> list[Result]:
        sets = [rows for rows in inputs if isinstance(rows, Rows)]
        try:
            if pool.connected:
                found, delay = fit_spread(pool.connected, sets, self.options, lambda: watch(0))
                self.queued_seconds += delay
            else:
                found = fit_batch(sets, self.options, device, watch)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            message = f"the server ran out of memory for it; delete resources, or use fewer rows ({error})"
        else:
            fits = iter(found)
            return [
                Refusal.of(outcome)
                if isinstance(outcome, InputError)
                else GmmState.fitted(outcome, self.options, self.missing)
                for outcome in (next(fits) if isinstance(rows, Rows) else rows for rows in inputs)
            ]
        # Halving finds the data set at fault, if there is one, and the others go on.
        if half := len(inputs) // 2:
            return self._fit(inputs[:half], device, watch) + self._fit(inputs[half:], device, watch)
        return [Refusal("RESOURCE_EXHAUSTED", message)]

    def _rows(self, entry: Entry, tables: list[torch.Tensor]) -> Rows | InputError:
        def cut(table: int, first: int, rows: int | None) -> torch.Tensor:
            return tables[table] if rows is None else tables[table][first : first + rows]

        if entry.x is None:
            return InputError(entry.refusal)
        try:
            weights = cut(*entry.sample_weight) if entry.sample_weight else None
            return Rows.of(as_floats(cut(*entry.x)), weights, self.missing)
        except InputError as error:
            return error.with_traceback(None)

    def snapshot(self) -> Snapshot:
        whole = joined(piece() for piece in self.parts().values())
        # How the results were split into turns is no part of the state.
        return Snapshot(whole.fields | {"cuts": sorted({0, whole.fields["cuts"][-1]})}, whole.tensors)

    def parts(self) -> Pieces:
        with self.changed:
            results, tables, cuts = self.results, self._tables, self._cuts
            state = {"state": str(self.state), "error": self.error, "strikes": self.strikes, "cuts": cuts}
            state |= {"deaths": self.deaths} if self.deaths else {}
        pieces: Pieces = {"entries": self._saved_entries, CHANGING: lambda: Snapshot(state, {})}
        if tables:
            pieces["tables"] = lambda: Snapshot({}, {f"table.{at}": table for at, table in enumerate(tables)})
        for first, end in itertools.pairwise(cuts):
            pieces[f"results-{first}-{end}"] = functools.partial(_saved_results, results, first, end)
        return pieces

    def _saved_entries(self) -> Snapshot:
        init = mixture_tensors(self.options.init) if self.options.init else {}
        fields = {
            "entries": [(entry.x, entry.sample_weight, entry.refusal) for entry in self.entries],
            "options": vars(self.options) | {"init": None},
            "missing": self.missing,
        }
        return Snapshot(fields, {f"init.{name}": tensor for name, tensor in init.items()})

    @classmethod
    def restore(cls, snapshot: Snapshot, device: torch.device) -> Self:
        """A job that has not ended goes on once it is given to the runner."""
        fields = snapshot.fields
        groups: dict[str, dict[str, torch.Tensor]] = {}
        for name, tensor in snapshot.tensors.items():
            group, _, member = name.partition(".")
            groups.setdefault(group, {})[member] = tensor
        options: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields["options"].items()
        }
        if "init" in groups:
            options["init"] = restore_mixture(groups["init"], options["covariance_types"][0])
        tables = [groups["table"][str(index)] for index in range(len(groups.get("table", ())))]
        job = cls(
            tables, [Entry(*entry) for entry in fields["entries"]], FitOptions(**options), fields["missing"]
        )
        saved = (fields[f"result.{index}"] for index in range(fields["cuts"][-1]))
        job.results = [
            Refusal(**result["refusal"])
            if "refusal" in result
            else GmmState.restore(result["gmm"], groups[str(index)])
            for index, result in enumerate(saved)
        ]
        job.failed = sum(isinstance(result, Refusal) for result in job.results)
        job.state, job.error = State(fields["state"]), fields["error"]
        job.strikes, job.deaths, job._cuts = fields["strikes"], fields.get("deaths", 0), fields["cuts"]
        return job


def _saved_results(results: list[Result], first: int, end: int) -> Snapshot:
    fields, tensors = {}, {}
    for index, result in enumerate(results[first:end], first):
        if isinstance(result, Refusal):
            fields[f"result.{index}"] = {"refusal": dataclasses.asdict(result)}
        else:
            saved = result.snapshot()
            fields[f"result.{index}"] = {"gmm": saved.fields}
            tensors.update({f"{index}.{name}": tensor for name, tensor in saved.tensors.items()})
    return Snapshot(fields, tensors)
