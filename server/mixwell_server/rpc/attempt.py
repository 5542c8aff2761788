"""One attempt at a request: its work on the pool's threads, and its end however that comes.

The work may outlive a cancelled call, and a repeat must find what it did. So the transaction is always
ended by the thread that ran the handler's last step.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from mixwell.errors import CancelledError, MixwellError
from mixwell_server.base.threads import ThreadPool
from mixwell_server.rpc.call import Call

_log = logging.getLogger("mixwell_server.rpc.attempt")


def _serialised(response: Any) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


class Attempt:
    close: Callable[[], None] | None = None  # ends a handler that works in several steps
    ended = False
    _started = _working = _detached = False
    _last: bytes | None = None

    def __init__(self, call: Call, threads: ThreadPool) -> None:
        self.call, self._threads = call, threads

    def answer(self, handler: Callable[..., Any], *arguments: Any) -> asyncio.Future[bytes]:
        """Run a handler to its response, and commit."""
        return self._run(functools.partial(self._answer, handler, *arguments))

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

    def advance(self, responses: Iterator[Any]) -> asyncio.Future[list[bytes]]:
        """Run a stream's handler to its next messages, and commit what they acknowledge."""
        return self._run(functools.partial(self._advance, map(_serialised, responses)))

    def _advance(self, responses: Iterator[bytes]) -> list[bytes]:
        call, messages = self.call, []
        call.start_message()
        for message in responses:
            messages.append(message)
            if not call.last_message_suffices:
                call.send_block(message)
                if call.record:
                    call.record.release = functools.partial(call.registry.commit, deleted=call.downloads)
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

    def _run(self, work: Callable[[], Any]) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def task() -> None:
            try:
                loop.call_soon_threadsafe(self._settle, future, work(), None)
            except Exception as error:
                self._fail(error)
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._settle, future, None, error)

        self._threads.submit(task)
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
            self._threads.submit(task)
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
