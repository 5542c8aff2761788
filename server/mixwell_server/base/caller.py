"""Who made a call."""

from collections.abc import Callable
from typing import NamedTuple


class Caller(NamedTuple):
    owner: str
    is_revoked: Callable[[], bool] | None = None  # whether its token has been withdrawn since
