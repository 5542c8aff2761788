"""What each owner holds, and the refusal of more than their quotas allow."""

import functools
import heapq
import threading
from collections import defaultdict
from collections.abc import Iterable

import torch

from mixwell.errors import LimitError
from mixwell_server.base import metrics
from mixwell_server.base.limits import MAX_RESOURCES
from mixwell_server.base.memory import HOST, memory_of
from mixwell_server.base.quotas import Quotas
from mixwell_server.resources.footprint import Footprint

_NOTHING = Footprint()
_PLACES = {"device": "device memory", "memory": "host memory", "disk": "the state folder's disk"}
_NAMED_RESOURCES = 3  # in a refusal


class Usage:
    def __init__(self, quotas: Quotas, device: torch.device, disk_bytes: int | None) -> None:
        """`disk_bytes` is the size of the state folder's disk, if there is a folder."""
        self.quotas, self._device, self._durable = quotas, device, disk_bytes is not None
        self._totals = Footprint(memory_of(device).total, memory_of(HOST).total, disk_bytes or 0)
        self._held: defaultdict[str, dict[str, Footprint]] = defaultdict(dict)  # by owner, and then by id
        self._used: dict[str, Footprint] = {}  # the sums of those
        self._lock = threading.RLock()

    def owners(self) -> list[str]:
        return list(self._used)

    def used(self, owner: str) -> Footprint:
        return self._used.get(owner, _NOTHING)

    def sum_of(self, owner: str, resource_ids: Iterable[str]) -> Footprint:
        held = self._held[owner]
        return functools.reduce(Footprint.plus, (held.get(key, _NOTHING) for key in resource_ids), _NOTHING)

    def limits(self) -> dict[str, int | None]:
        """By quota. None is no limit."""
        shared, totals = self._is_shared(), self._totals._asdict()
        return {name: getattr(self.quotas, name).limit(total, shared) for name, total in totals.items()}

    def _is_shared(self) -> bool:
        return len(self._used) > 1 or self.quotas.count_named_owners() > 1

    def fits(self, owner: str, more: Footprint) -> bool:
        return self._exceeded(owner, self._counted(more)) is None

    def require(self, owner: str, more: Footprint, what: str) -> None:
        """Refuses what would pass a quota, and counts nothing."""
        if (name := self._exceeded(owner, more := self._counted(more))) is None:
            return
        metrics.QUOTA_REFUSALS.labels(name).inc()
        with self._lock:
            sizes = [(getattr(held, name), resource_id) for resource_id, held in self._held[owner].items()]
        needed, used, limit = getattr(more, name), getattr(self.used(owner), name), self.limits()[name] or 0
        largest = [f"{key} ({_size(size)})" for size, key in heapq.nlargest(_NAMED_RESOURCES, sizes) if size]
        deleting = f"delete {_size(used + needed - limit)} or more: your largest are {', '.join(largest)}"
        raise LimitError(
            f"{what} would take {_size(needed)} of {_PLACES[name]}, and you hold {_size(used)} of your quota "
            f"of {_size(limit)}; {deleting if needed <= limit else 'use a smaller size'}. The operator can "
            f"raise --quota-{name}"
        )

    def add(self, owner: str, resource_id: str, footprint: Footprint, what: str | None = None) -> None:
        """Count a new resource. With `what`, which names it in a refusal, only if the quotas allow."""
        with self._lock:
            self._used.setdefault(owner, _NOTHING)
            if what:
                self.require(owner, footprint, what)
                if len(self._held[owner]) >= (most := MAX_RESOURCES // 2) and self._is_shared():
                    raise LimitError(f"you hold {most:,} resources, half of the server's limit; delete some")
            self._held[owner][resource_id] = _NOTHING
            self.update(owner, resource_id, footprint)

    def grow(self, owner: str, resource_id: str, more: Footprint, what: str) -> None:
        """Count what a resource is about to take, if the quotas allow. Its next `update` replaces this."""
        with self._lock:
            self.require(owner, more, what)
            self._change(owner, resource_id, self._counted(more))

    def update(self, owner: str, resource_id: str, footprint: Footprint) -> None:
        with self._lock:
            before = self._held[owner].get(resource_id, _NOTHING)
            self._change(owner, resource_id, self._counted(footprint).plus(before, -1))

    def remove(self, owner: str, resource_id: str) -> None:
        with self._lock:
            self.update(owner, resource_id, _NOTHING)
            self._held[owner].pop(resource_id, None)

    def _change(self, owner: str, resource_id: str, difference: Footprint) -> None:
        if any(difference) and resource_id in (held := self._held[owner]):  # it may have been deleted
            held[resource_id] = held[resource_id].plus(difference)
            self._used[owner] = self._used[owner].plus(difference)

    def _counted(self, footprint: Footprint) -> Footprint:
        """A CPU's device memory is host memory too, and without a state folder nothing is on the disk."""
        device, memory, disk = footprint
        return Footprint(device, memory + device * (self._device == HOST), disk * self._durable)

    def _exceeded(self, owner: str, more: Footprint) -> str | None:
        for (name, limit), used, size in zip(self.limits().items(), self.used(owner), more, strict=True):
            if size > 0 and limit is not None and used + size > limit:
                return name
        return None


def _size(count: int) -> str:
    for unit, name in (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"):
        if count >= unit:
            return f"{count / unit:,.2f} {name}"
    return f"{count:,} bytes"
