"""One attempt at a request: its work on the pool's threads, and its end however that comes.

The work may outlive a cancelled call, and a repeat must find what it did. So the transaction is always
ended by the thread that ran the handler's last step.
"""

import asyncio
import contextlib
import functools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mixwell.errors import CancelledError, InvalidArgumentError, MixwellError
from mixwell.wire.retries import RESUME
from mixwell_server.base.logs import Context
from mixwell_server.base.threads import ThreadPool
from mixwell_server.calls.ledger import ANSWER
from mixwell_server.rpc.call import Call, already_applied

_POLL_SECONDS = 0.01
_threads = ThreadPool()
_log = logging.getLogger("mixwell_server.rpc.attempt")


def _serialised(response: Any) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


class Attempt:
    close: Callable[[], None] | None = None  # ends a handler that works in several steps
    ended = False
    _started = _working = _detached = False
    _last: bytes | None = None

    def __init__(self, call: Call) -> None:
        self.call = call

    async def claim(self, method: str, serialised: bytes, context: Context) -> list[bytes] | None:
        """Decide what a request that has an id gets: a first attempt, a resumed one, or the earlier answer.

        Returns earlier messages to send again. If there is still work to do, sets `call.record`.
        """
        if not (call := self.call).request_id:
            return None
        ledger, fingerprint = call.core.ledger, zlib.crc32(serialised, zlib.crc32(method.encode()))
        record, new = ledger.open(call.owner, call.request_id, fingerprint)
        received = None if new else received_before(context)
        while not new and (record.running or not record.took_effect):
            # The caller has given the earlier attempt up, although its connection may still look alive here.
            if received is not None and record.interrupt:
                record.interrupt()
            await asyncio.sleep(_POLL_SECONDS)
            record, new = ledger.open(call.owner, call.request_id, fingerprint)
        if new:
            call.record = record
            return None
        if (answer := ledger.message(record, ANSWER)) is not None:
            return [answer]
        if received is None:
            raise already_applied(call)
        missed = [ledger.message(record, number) for number in range(received, record.blocks)]
        if None in missed or (record.progress is None and not (record.finished and record.blocks)):
            raise already_applied(call)
        if record.progress is not None:
            record.running, call.record = True, record
            call.resumed = call.progress = record.progress
        return [message for message in missed if message is not None]

    def answer(self, handler: Callable[..., Any], *arguments: Any) -> asyncio.Future[bytes]:
        """Run a handler to its response, and commit."""
        return self._run(self._answer, handler, *arguments)

    def answer_here(self, handler: Callable[..., Any], *arguments: Any) -> bytes:
        """The same on this thread, for work that is shorter than handing it to another."""
        try:
            return self._answer(handler, *arguments)
        except Exception as error:
            self._fail(error)
            raise

    def _answer(self, handler: Callable[..., Any], *arguments: Any) -> bytes:
        answer = _serialised(handler(*arguments))
        self.call.finish(answer)
        self._end()
        return answer

    def advance(self, responses: Iterator[Any]) -> asyncio.Future[Iterable[bytes]]:
        """Run a stream's handler to its next messages, and commit what they acknowledge."""
        return self._run(self._advance, responses)

    def _advance(self, responses: Iterator[Any]) -> Iterable[bytes]:
        call, messages = self.call, []
        call.take_back_slice()
        call.start_message()
        for response in responses:
            if isinstance(response, Iterator):
                return response
            messages.append(message := _serialised(response))
            if not call.last_message_suffices:
                call.send_block(message)
                if call.record:
                    call.record.release = functools.partial(call.registry.commit, deleted=call.downloads)
                call.give_up_slice()
                return messages
            self._last = message
            # One that follows a change is probably the last, and must not leave before the last commit.
            if call.holding or not call.unsaved or len(messages) > 1:
                return messages
        call.finish(self._last)
        self._end()
        return messages

    def allow_interruption(self) -> None:
        """Let a repeat of the request end this attempt, which may be waiting for a dead connection."""
        if self.call.record and (task := asyncio.current_task()):
            self.call.record.interrupt = task.cancel

    def detach(self) -> None:
        """The event loop is done with the call."""
        self._detached = True
        if self.ended:
            return
        self.call.stop()
        if not self._started:
            self._end()
        elif not self._working:
            self._abandon()

    def _run(self, work: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def task() -> None:
            try:
                loop.call_soon_threadsafe(self._settle, future, work(*arguments), None)
            except Exception as error:
                self._fail(error)
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._settle, future, None, error)

        _threads.submit(task)
        self._started = self._working = True
        return future

    def _settle(self, future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
        self._working = False
        if self._detached and not self.ended:
            self._abandon()
        if future.cancelled():
            return
        if error:
            future.set_exception(error)
        else:
            future.set_result(result)

    def _abandon(self) -> None:
        task = functools.partial(self._fail, CancelledError())
        try:
            _threads.submit(task)
        except MemoryError:
            task()

    def _fail(self, error: Exception) -> None:
        if self.ended:
            return
        call = self.call
        try:
            if self.close:
                self.close()
            call.fail(error)
            if not call.record:  # no repeat can ask for them
                with contextlib.suppress(MixwellError):
                    call.registry.commit(deleted=call.downloads)
        except Exception as second:
            if not call.core.faults.is_fatal(second):
                _log.error("a failed call could not be wound up", exc_info=second)
        self._end()

    def _end(self) -> None:
        self.ended, close, self.close = True, self.close, None
        if close:
            close()
        self.call.end()


def received_before(context: Context) -> int | None:
    """The messages that a reconnecting caller already has; None unless it asks to resume."""
    for name, value in context.invocation_metadata() or ():
        if name == RESUME and isinstance(value, str):
            if not (value.isdecimal() and len(value) < 19):
                raise InvalidArgumentError(f"{RESUME} is {value[:40]!r}; give the count of messages received")
            return int(value)
    return None
