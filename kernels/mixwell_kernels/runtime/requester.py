"""Whom a thread works for, so that memory and compilers can be shared between calls and between owners."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol


class Requester(Protocol):
    """A call, or a turn of a job."""

    owner: str

    def raise_if_stopped(self) -> None: ...


# A thread that does part of the work must be started in a copy of the context.
current_requester: ContextVar[Requester | None] = ContextVar("requester", default=None)


@contextlib.contextmanager
def working_for(requester: Requester) -> Iterator[None]:
    token = current_requester.set(requester)
    try:
        yield
    finally:
        current_requester.reset(token)
