"""What the server asks of a cluster, and a stand-in that runs the same units in this process."""

import contextlib
import secrets
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

from mixwell_kernels.runtime import Backend
from mixwell_server.cluster.parcel import Parcel
from mixwell_server.cluster.site import Cache, Site

# Takes a `Site`, and then its own arguments. It gives the same result however often it is run.
Unit = Callable[..., Any]


@dataclass(frozen=True)
class Shared:
    """A large input of many units. It travels to a node once."""

    key: str
    stored: Any


@dataclass(frozen=True)
class Answers:
    values: list[Any]
    devices: list[str]  # where each was computed
    delay: float = 0.0  # seconds beyond the slowest unit's own: in Ray's queue, or in transit


class Pool(ABC):
    gpu: bool
    split_rows: int  # the fewest for which an EM fit is split
    suffix = ""  # of the path of what it computes

    @abstractmethod
    def workers(self) -> int:
        """How many there are now."""

    def width(self) -> int:
        """Without workers, units wait for the first."""
        return max(1, self.workers())

    @abstractmethod
    def share(self, value: Any) -> Shared: ...

    @abstractmethod
    def run(
        self, unit: Unit, arguments: Sequence[tuple[Any, ...]], shared: Sequence[Shared] = ()
    ) -> Generator[None, None, Answers]:
        """Call `unit` once for each of `arguments`, with the matching entry of `shared`, if there are any.

        Yields every few hundredths of a second while it waits. Closing it cancels the units.
        """

    def wait(
        self,
        check: Callable[[], None],
        unit: Unit,
        arguments: Sequence[tuple[Any, ...]],
        shared: Sequence[Shared] = (),
    ) -> Answers:
        """`run` to its end, unless `check` raises."""
        with contextlib.closing(self.run(unit, arguments, shared)) as running:
            while True:
                check()
                try:
                    next(running)
                except StopIteration as end:
                    return end.value


class LocalPool(Pool):
    """For grouped chains that were saved with `--ray`, and are read back without it."""

    def __init__(self, backend: Backend) -> None:
        self.gpu, self._backend, self._cache = backend.gpu, backend, Cache()

    def workers(self) -> int:
        return 1

    def share(self, value: Any) -> Shared:
        return Shared(new_key(), Parcel.of(value))

    def run(
        self, unit: Unit, arguments: Sequence[tuple[Any, ...]], shared: Sequence[Shared] = ()
    ) -> Generator[None, None, Answers]:
        values = []
        for index, own in enumerate(arguments):
            inputs = (shared[index].key, shared[index].stored) if shared else ()
            site = Site(self._backend, self._cache, *inputs)
            values.append(Parcel.of(unit(site, *Parcel.of(own).open())).open())
            yield
        return Answers(values, [f"{self._backend.device} ({self._backend.name})"] * len(values))


def new_key() -> str:
    return secrets.token_hex(16)


def describe_devices(devices: Sequence[str]) -> str:
    """Such as "cuda (NVIDIA H200) on Ray x 4", for the parts of one result."""
    return ", ".join(name + f" x {count}" * (count > 1) for name, count in Counter(devices).items())


# Like Ray's own connection, it belongs to the process. `mixwell serve --ray` sets it before serving.
connected: Pool | None = None
