"""How long resources stay on the device, and on the server."""

import enum
import math
import re
from dataclasses import dataclass

from mixwell.errors import InvalidArgumentError

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


class Lifetime(enum.StrEnum):
    LASTING = "lasting"  # until it is deleted, or unused for the ttl
    TEMPORARY = "temporary"  # unlisted, and gone once unused for a lease
    LEASED = "leased"  # gone once a lease passes with no use or renewal
    KEPT = "kept"  # like LASTING, but a lease that arrives late does not apply

    @property
    def needs_renewal(self) -> bool:
        return self in (Lifetime.TEMPORARY, Lifetime.LEASED)


@dataclass(frozen=True)
class Retention:
    """Seconds without use. None is for ever."""

    ttl: float | None = None
    idle: float | None = 300.0
    lease: float = 3600.0

    def span(self, lifetime: Lifetime) -> float:
        return self.lease if lifetime.needs_renewal else self.ttl or math.inf


def parse_duration(flag: str, text: str, least: float = 0.1) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd]?)", text.strip())
    if not found or (seconds := float(found[1]) * _UNITS[found[2]]) < least:
        raise InvalidArgumentError(
            f"{flag} is {text!r}; give a time of at least {least:g}s, such as 90s, 15m, 12h or 30d"
        )
    return seconds
