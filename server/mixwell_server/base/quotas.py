"""How much each owner may hold, as the --quota flags give it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mixwell.errors import InvalidArgumentError
from mixwell_server.base.settings import MAX_UNFINISHED_JOBS, Settings

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}


class SizeQuota(NamedTuple):
    """With neither a size nor a share, there is no limit."""

    size: int | None = None  # bytes
    share: float | None = None  # of all that there is
    only_if_shared: bool = False  # a server with one owner has no limit

    @classmethod
    def parse(cls, flag: str, text: str) -> "SizeQuota":
        word = text.strip().lower()
        if word in ("auto", "off"):
            return AUTO if word == "auto" else cls()
        if (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([a-z%]*)", word)) and (number := float(found[1])):
            if found[2] == "%" and number <= 100:
                return cls(share=number / 100)
            if found[2] in _UNITS:
                return cls(size=int(number * _UNITS[found[2]]))
        raise InvalidArgumentError(
            f"{flag} is {text!r}; give a size such as 512MiB or 20GiB, a share such as 25%, 'auto' or 'off'"
        )

    def limit(self, total: int, shared: bool) -> int | None:
        if self.only_if_shared and not shared:
            return None
        return int(self.share * total) if self.share and total else self.size


AUTO = SizeQuota(share=0.5, only_if_shared=True)


@dataclass(frozen=True)
class Quotas:
    device: SizeQuota = AUTO
    memory: SizeQuota = AUTO
    disk: SizeQuota = AUTO
    jobs: int = MAX_UNFINISHED_JOBS
    count_named_owners: Callable[[], int] = lambda: 0  # in the token file

    @classmethod
    def of(cls, settings: Settings, count_named_owners: Callable[[], int]) -> "Quotas":
        if settings.quota_jobs < 0:
            raise InvalidArgumentError(f"--quota-jobs is {settings.quota_jobs}; give a count of 0 or more")
        return cls(
            SizeQuota.parse("--quota-device", settings.quota_device),
            SizeQuota.parse("--quota-memory", settings.quota_memory),
            SizeQuota.parse("--quota-disk", settings.quota_disk),
            settings.quota_jobs,
            count_named_owners,
        )
