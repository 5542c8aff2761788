"""What a kind of job must say, and how one turn of its entries is computed: locally, or on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch

from mixwell_kernels import InputError, LimitError
from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.runtime import Backend
from mixwell_server.base.memory import is_out_of_memory
from mixwell_server.cluster.context import UnitContext
from mixwell_server.cluster.pool import Hardware, Pool, Unit
from mixwell_server.resources.footprint import tensor_bytes
from mixwell_server.store.forms import Form

Input = TypeVar("Input")
Result = TypeVar("Result")

KINDS: dict[str, type["Work[Any, Any]"]] = {}


class Work(ABC, Generic[Input, Result]):
    """What all entries of one job share. It never changes, and is pickled for Ray's workers.

    `class Name(Work, kind="name")` registers a kind, under the name that its saved jobs carry.
    """

    kind: ClassVar[str]
    form: ClassVar[Form]  # its keys lie beside the job's own, which job.py lists
    result_form: ClassVar[Form]  # it must not use the key "refusal"
    unit_label: ClassVar[str]  # in the Ray metrics

    def __init_subclass__(cls, kind: str) -> None:
        super().__init_subclass__()
        cls.kind, KINDS[kind] = kind, cls

    @property
    @abstractmethod
    def seed(self) -> int: ...

    def first_turn_entries(self, gpu: bool) -> int:
        """Later turns follow the time that it takes."""
        return 512 if gpu else 4

    def first_turn_bytes(self, gpu: bool) -> int:
        """A new job's first turn takes more entries than those, while their data stay within this size."""
        return 0

    def is_slow(self, prepared: Input, backend: Backend) -> bool:
        """Whether an entry takes as long as hundreds of usual ones. A turn has only a few of those."""
        return False

    @abstractmethod
    def prepare(self, tensors: Sequence[torch.Tensor | None]) -> Input:
        """One entry's input, from its slices of the job's tables. An InputError fails that entry alone."""

    def prepare_adjacent(self, table: torch.Tensor, lengths: Sequence[int]) -> Sequence[Input] | None:
        """A quicker way for entries that have one slice each, end to end. None leaves them to `prepare`."""
        return None

    @abstractmethod
    def nbytes(self, prepared: Input) -> int:
        """It bounds a turn's memory, and balances the workers."""

    @abstractmethod
    def compute(
        self, inputs: Sequence[Input], backend: Backend, check_cancelled: CheckCancelled
    ) -> Sequence[Result | InputError]:
        """On the server or on a worker. No result may depend on the inputs beside its own."""

    def result_bytes(self, result: Result) -> int:
        """Of its tensors."""
        return tensor_bytes(result)

    def from_worker(self, result: Result, path_suffix: str, device: str) -> Result:
        """The result, marked with where it was computed."""
        return result


@dataclass(frozen=True)
class Refusal:
    """The result of an entry that failed."""

    code: str
    message: str

    @classmethod
    def of(cls, error: InputError) -> "Refusal":
        return cls("RESOURCE_EXHAUSTED" if isinstance(error, LimitError) else "INVALID_ARGUMENT", str(error))


@dataclass
class Turn:
    hardware: Hardware
    check_cancelled: CheckCancelled
    queued_seconds: float = 0.0  # spent waiting for the cluster

    @property
    def workers(self) -> int:
        return self.hardware.cluster.width() if self.hardware.cluster else 1

    def compute(self, work: Work[Any, Any], inputs: Sequence[Any]) -> list[Any]:
        """A result or a Refusal for each input. An input that is a Refusal already stays one."""
        valid = [each for each in inputs if not isinstance(each, Refusal)]
        try:
            if self.hardware.cluster:
                results = iter(self._spread(self.hardware.cluster, work, valid))
            else:
                results = iter(work.compute(valid, self.hardware.backend, self.check_cancelled))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            message = f"the server ran out of memory for it; delete resources, or use fewer rows ({error})"
        else:
            merged = (each if isinstance(each, Refusal) else next(results) for each in inputs)
            return [Refusal.of(each) if isinstance(each, InputError) else each for each in merged]
        # Halving finds the input at fault, if there is one, and the others go on.
        if half := len(inputs) // 2:
            return self.compute(work, inputs[:half]) + self.compute(work, inputs[half:])
        return [Refusal("RESOURCE_EXHAUSTED", message)]

    def _spread(self, cluster: Pool, work: Work[Any, Any], inputs: Sequence[Any]) -> list[Any]:
        """Each worker gets one share, with about as many bytes as the others."""
        order = sorted(range(len(inputs)), key=lambda index: work.nbytes(inputs[index]))
        width = min(cluster.width(), len(inputs))
        shares = [order[first::width] for first in range(width)]
        arguments = [(work, [inputs[index] for index in share]) for share in shares]
        answers = cluster.wait(self.check_cancelled, Unit(work.unit_label, _compute_share), arguments)
        self.queued_seconds += answers.delay
        results = {
            index: each if isinstance(each, InputError) else work.from_worker(each, cluster.suffix, device)
            for share, values, device in zip(shares, answers.values, answers.devices, strict=True)
            for index, each in zip(share, values, strict=True)
        }
        return [results[index] for index in range(len(inputs))]


def _compute_share(context: UnitContext, work: Work[Any, Any], inputs: Sequence[Any]) -> Sequence[Any]:
    return work.compute(inputs, context.backend, lambda: None)  # Ray cancels a unit with a signal
