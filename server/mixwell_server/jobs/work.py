"""What a kind of job must say: how to do some entries, and how it and its results are saved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch

from mixwell_kernels import InputError
from mixwell_kernels.runtime import Backend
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

    @abstractmethod
    def prepare(self, tensors: Sequence[torch.Tensor | None]) -> Input:
        """One entry's input, from its slices of the job's tables. An InputError fails that entry alone."""

    @abstractmethod
    def nbytes(self, prepared: Input) -> int:
        """It bounds a turn's memory, and balances the workers."""

    @abstractmethod
    def compute(
        self, inputs: Sequence[Input], backend: Backend, check_cancelled: Callable[[], None]
    ) -> Sequence[Result | InputError]:
        """On the server or on a worker. No result may depend on the inputs beside its own."""

    def from_worker(self, result: Result, path_suffix: str, device: str) -> Result:
        """The result, marked with where it was computed."""
        return result
