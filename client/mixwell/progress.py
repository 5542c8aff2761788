"""Shows which phase of a long call is running, and the time that it has left, in terminals and notebooks."""

import contextlib
import contextvars
import html
import math
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

Update = Callable[[int, str], None]  # how much is done, and a note

_DELAY_SECONDS = 0.5
_TICK_SECONDS = 0.1
_RATE_SECONDS = 10.0  # warm-up gets quicker as it goes, so older updates say little about the time left
_BAR_COLUMNS = 24
_in_phase = contextvars.ContextVar("in_phase", default=False)


@contextlib.contextmanager
def progress_bar(label: str, total: int | None, show: bool | None, brief: bool = False) -> Iterator[Update]:
    """With `show` None, draws only where somebody is watching, and a phase that is usually `brief` only once
    it has lasted half a second. `total` is None if it is unknown. A phase within another draws nothing."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    notebook = hasattr(shell, "kernel")
    watched = notebook or (sys.stderr is not None and sys.stderr.isatty())
    shown = (watched if show is None else show) and total != 0 and not _in_phase.get()
    token = _in_phase.set(True)
    try:
        if not shown:
            yield lambda done, note: None
            return
        screen = _Notebook() if notebook else _Terminal()
        with _Ticker(Phase(label, total), screen, _DELAY_SECONDS if brief and show is None else 0) as ticker:
            yield ticker.update
    finally:
        _in_phase.reset(token)


def waiting(label: str, show: bool | None = None) -> contextlib.AbstractContextManager[Update]:
    """A phase of unknown length, such as `with waiting("Tracing"):`. A short one is not shown."""
    return progress_bar(label, None, show, brief=True)


class Phase:
    """How far a phase has come. Times are those of `time.monotonic`."""

    def __init__(self, label: str, total: int | None) -> None:
        self.label, self.total = label, total
        self.done, self.note = 0, ""
        self.began = time.monotonic()
        self._updates: deque[tuple[float, int]] = deque()

    def update(self, done: int, note: str, now: float) -> None:
        if done < self.done:  # a retry has gone back
            self._updates.clear()
        if done != self.done or not self._updates:
            self._updates.append((now, done))
        while len(self._updates) > 2 and now - self._updates[1][0] > _RATE_SECONDS:
            self._updates.popleft()
        self.done, self.note = done, note

    def seconds_left(self, now: float) -> float | None:
        """None if there is no rate yet, or the estimate has run out."""
        if not self.total or self.done >= self.total or len(self._updates) < 2:
            return None
        (earlier, done_earlier), (latest, _) = self._updates[0], self._updates[-1]
        left = (self.total - self.done) * (latest - earlier) / (self.done - done_earlier) - (now - latest)
        return left if left > 0 else None

    def text(self, now: float) -> str:
        count = f"{self.done:,}/{self.total:,}" if self.total else ""
        left = self.seconds_left(now)
        times = _clock(now - self.began) + ("" if left is None else f", {_clock(math.ceil(left))} left")
        return "  ".join(filter(None, (count, times, self.note)))


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


class _Terminal:
    """One line, drawn over itself. A file or a pipe gets only its last form."""

    def __init__(self) -> None:
        self._stream, self._line = sys.stderr, ""
        self._full, self._empty = "━─" if "utf" in str(self._stream.encoding).lower() else "#-"

    def draw(self, phase: Phase, text: str) -> None:
        bar = ""
        if phase.total:
            bar = (self._full * (_BAR_COLUMNS * phase.done // phase.total)).ljust(_BAR_COLUMNS, self._empty)
        line = " ".join(filter(None, (f"{phase.label:9}", bar, text)))
        if self._stream.isatty():
            self._write("\r" + line.ljust(len(self._line))[: shutil.get_terminal_size().columns - 1])
        self._line = line

    def close(self) -> None:
        if self._line:
            self._write("\n" if self._stream.isatty() else f"{self._line}\n")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a terminal that has gone must not end the work
            self._stream.write(text)
            self._stream.flush()


class _Notebook:
    def __init__(self) -> None:
        self._area: Any = None

    def draw(self, phase: Phase, text: str) -> None:
        if self._area is None:
            display = sys.modules["IPython"].display.display
            self._area = display({"text/plain": phase.label}, raw=True, display_id=True)
        bar = f'<progress value="{phase.done}" max="{phase.total}"></progress> ' if phase.total else ""
        rich = f"{phase.label} {bar}{html.escape(text)}"
        self._area.update({"text/html": rich, "text/plain": f"{phase.label} {text}"}, raw=True)

    def close(self) -> None:
        pass


class _Ticker:
    """Draws from a thread of its own, so that the clock runs while the caller waits or computes."""

    def __init__(self, phase: Phase, screen: _Terminal | _Notebook, delay: float) -> None:
        self._phase, self._screen, self._delay = phase, screen, delay
        self._drawn = ""
        self._lock, self._ended = threading.Lock(), threading.Event()

    def __enter__(self) -> "_Ticker":
        context = contextvars.copy_context()  # by which a notebook knows the cell
        threading.Thread(target=context.run, args=(self._tick,), name="mixwell-progress", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        with self._lock:
            self._draw()
            self._screen.close()

    def update(self, done: int, note: str) -> None:
        with self._lock:
            self._phase.update(done, note, time.monotonic())

    def _tick(self) -> None:
        while not self._ended.wait(_TICK_SECONDS):
            with self._lock:
                if not self._ended.is_set():
                    self._draw()

    def _draw(self) -> None:
        now = time.monotonic()
        if now - self._phase.began >= self._delay and (text := self._phase.text(now)) != self._drawn:
            self._screen.draw(self._phase, text)
            self._drawn = text
