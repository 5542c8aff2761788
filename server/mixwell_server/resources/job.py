"""A batch of mixture fits, done a few at a time."""

import dataclasses
import enum
import threading
from dataclasses import dataclass
from typing import Any, Self

import torch

from mixwell_kernels import InputError, LimitError
from mixwell_kernels.mixture.engine import Watch
from mixwell_kernels.mixture.fitting import fit_batch
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Rows, as_floats
from mixwell_server.resources.gmm import GmmState, mixture_tensors, restore_mixture
from mixwell_server.resources.resource import Resource, Snapshot

_TURN_BYTES = 1 << 28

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


class Job(Resource):
    """Entries are done in order. A fit does not depend on those beside it, so any split into turns,
    or a restart between two of them, gives the same results."""

    kind = "job"

    def __init__(
        self, tables: list[torch.Tensor], entries: list[Entry], options: FitOptions, missing: str
    ) -> None:
        super().__init__()
        self.entries, self.options, self.missing = entries, options, missing
        self.results: list[Result] = []
        self.state, self.failed, self.error = State.QUEUED, 0, ""
        self.changed = threading.Condition()
        self._tables = tables

    @property
    def ended(self) -> bool:
        return self.deleted or self.state not in (State.QUEUED, State.RUNNING)

    def take_turn(self, count: int, device: torch.device, watch: Watch) -> None:
        """Fit the next `count` entries, or fewer if they are large."""
        with self.changed:
            if self.ended:
                return
            self.state, first, tables = State.RUNNING, len(self.results), self._tables
        inputs, size = [], 0
        for entry in self.entries[first : first + count]:
            inputs.append(rows := self._rows(entry, tables))
            size += rows.values.nbytes if isinstance(rows, Rows) else 0
            if size >= _TURN_BYTES:
                break
        results = self._fit(inputs, device, watch)
        with self.changed:
            if self.ended:
                return
            self.results += results
            self.failed += sum(isinstance(result, Refusal) for result in results)
            if len(self.results) == len(self.entries):
                self.end(State.DONE)
            self.changed.notify_all()

    def end(self, state: State, error: str = "") -> None:
        """Does nothing to a job that has ended already."""
        with self.changed:
            if not self.ended:
                self.state, self.error, self._tables = state, error, []
                self.changed.notify_all()

    def result(self, index: int) -> Result:
        """Of a job that has ended."""
        if index < len(self.results):
            return self.results[index]
        if self.state == State.FAILED:
            return Refusal("INTERNAL", f"the job failed before this entry was fitted: {self.error}")
        return Refusal("CANCELLED", "the job was cancelled before this entry was fitted; submit it again")

    def _fit(self, inputs: list[Rows | InputError], device: torch.device, watch: Watch) -> list[Result]:
        try:
            fits = iter(
                fit_batch([rows for rows in inputs if isinstance(rows, Rows)], self.options, device, watch)
            )
        except (MemoryError, torch.OutOfMemoryError) as error:
            message = f"the server ran out of memory for it; delete resources, or use fewer rows ({error})"
        else:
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
        with self.changed:
            results, tables, state, error = list(self.results), self._tables, self.state, self.error
        tensors = {f"table.{index}": table for index, table in enumerate(tables)}
        if self.options.init:
            tensors |= {f"init.{name}": tensor for name, tensor in mixture_tensors(self.options.init).items()}
        saved: list[dict[str, Any]] = []
        for index, result in enumerate(results):
            if isinstance(result, Refusal):
                saved.append({"refusal": dataclasses.asdict(result)})
                continue
            snapshot = result.snapshot()
            saved.append({"gmm": snapshot.fields})
            tensors |= {f"{index}.{name}": tensor for name, tensor in snapshot.tensors.items()}
        fields = {
            "entries": [dataclasses.astuple(entry) for entry in self.entries],
            "options": vars(self.options) | {"init": None},
            "missing": self.missing,
            "results": saved,
            "state": str(state),
            "error": error,
        }
        return Snapshot(fields, tensors)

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
        job.results = [
            Refusal(**saved["refusal"])
            if "refusal" in saved
            else GmmState.restore(saved["gmm"], groups[str(index)])
            for index, saved in enumerate(fields["results"])
        ]
        job.failed = sum(isinstance(result, Refusal) for result in job.results)
        job.state, job.error = State(fields["state"]), fields["error"]
        return job
