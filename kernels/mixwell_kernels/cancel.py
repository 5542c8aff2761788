"""How a caller stops long work."""

from collections.abc import Callable

CheckCancelled = Callable[[], None]  # called between launches; it raises once the caller has cancelled


def never_cancelled() -> None:
    pass
