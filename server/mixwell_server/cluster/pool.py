"""What the server asks of a cluster, and a stand-in that runs the same units in this process."""

import contextlib
import secrets
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.runtime import Backend
from mixwell_server.cluster.context import Cache, Payload, UnitContext

RETRIES = 3  # of a unit that was lost; those that Ray killed for memory are counted apart


class Unit(NamedTuple):
    """`function` takes a `UnitContext`, and then its own arguments. Run again, it gives the same result."""

    label: str  # the `kind` in the Ray metrics, which is public: a released one never changes
    function: Callable[..., Any]


@dataclass(frozen=True)
class Shared:
    """A large input of many units. It travels to a node once."""

    stored: Any  # a payload, or Ray's reference to one
    key: str = field(default_factory=secrets.token_hex)


@dataclass(frozen=True)
class Answers:
    values: list[Any]
    devices: list[str]  # where each was computed
    delay: float = 0.0  # seconds beyond the slowest unit's own: in Ray's queue, or in transit


Arguments = Sequence[tuple[Any, ...]]
Running = Generator[Answers | None, None, None]


class Pool(ABC):
    gpu: bool
    split_rows: int  # the fewest for which an EM fit is split
    suffix = ""  # added to the `path` that a result reports

    @abstractmethod
    def workers(self) -> int:
        """How many there are now."""

    def width(self) -> int:
        """Without workers, units wait for the first."""
        return max(1, self.workers())

    @abstractmethod
    def share(self, value: Any) -> Shared: ...

    @abstractmethod
    def run(self, unit: Unit, arguments: Arguments, shared: Sequence[Shared] = ()) -> Running:
        """Call `unit` once for each of `arguments`, with the matching entry of `shared`, if there are any.

        Yields None every few hundredths of a second, and at last the answers. Closing it cancels the units.
        """

    def wait(
        self, check_cancelled: CheckCancelled, unit: Unit, arguments: Arguments, shared: Sequence[Shared] = ()
    ) -> Answers:
        """`run` to its end, unless `check_cancelled` raises."""
        with contextlib.closing(self.run(unit, arguments, shared)) as running:
            while True:
                check_cancelled()
                if answers := next(running):
                    return answers


@dataclass(frozen=True)
class Hardware:
    """Where work can run: on the server's own device, and with `--ray` on a cluster."""

    backend: Backend
    cluster: Pool | None = None

    @property
    def device_name(self) -> str:
        return f"{self.backend.device} ({self.backend.name})"


class LocalPool(Pool):
    """For grouped chains that were saved with `--ray`, and are read back without it."""

    def __init__(self, backend: Backend) -> None:
        self.gpu, self._backend, self._cache = backend.gpu, backend, Cache()

    def workers(self) -> int:
        return 1

    def share(self, value: Any) -> Shared:
        return Shared(Payload.of(value))

    def run(self, unit: Unit, arguments: Arguments, shared: Sequence[Shared] = ()) -> Running:
        values = []
        for index, own in enumerate(arguments):
            inputs = (shared[index].key, shared[index].stored) if shared else ()
            context = UnitContext(self._backend, self._cache, *inputs)
            values.append(Payload.of(unit.function(context, *Payload.of(own).open())).open())
            yield None
        yield Answers(values, [Hardware(self._backend).device_name] * len(values))


def describe_devices(devices: Sequence[str]) -> str:
    """Such as "cuda (NVIDIA H200) on Ray x 4", for the parts of one result."""
    return ", ".join(name + f" x {count}" * (count > 1) for name, count in Counter(devices).items())
