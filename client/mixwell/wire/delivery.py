"""Receives draws in the background, straight into the arrays that the user will get."""

import contextlib
import math
import mmap
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import UnavailableError
from mixwell.v1 import draws_pb2 as pb
from mixwell.wire import codec
from mixwell.wire.free_memory import free_bytes
from mixwell.wire.transport import Transport

WHOLE_BYTES = 1 << 30  # draws up to this size arrive with the result
_SMALL_BYTES = 64 << 20  # up to this size they do so however little memory is free
_MEMORY_SHARE = 0.25  # of the free memory, the most that larger ones may take
STREAMS = 3  # while one copies a chunk into place, or waits for its next block, the others receive
Arrays = dict[str, NDArray[Any]]
Bytes = NDArray[np.uint8]


def arrives_whole(layout: pb.DrawsLayout, on_demand: bool = False) -> bool:
    """Whether draws come with their result. Otherwise they stay on the server until they are read, as those
    that it computes on demand always do. `on_demand` counts them too."""
    arrays = (*(x for x in layout.variables if on_demand or not x.on_demand), *layout.statistics)
    size = layout.chains * layout.draws * sum(codec.layout(x.name, x.dtype, x.shape)[2] for x in arrays)
    return size <= WHOLE_BYTES and (size <= _SMALL_BYTES or size <= _MEMORY_SHARE * free_bytes())


class Delivery:
    """Some of the arrays of a layout, by default all that come with a result. They are whole once `wait` has
    returned True."""

    def __init__(
        self,
        transport: Transport,
        draws_id: str,
        layout: pb.DrawsLayout,
        variables: Collection[str] | None = None,
        statistics: bool = True,
    ) -> None:
        self.layout, self._transport, self._id = layout, transport, draws_id
        variables = {x.name for x in layout.variables if not x.on_demand} if variables is None else variables
        self.values = self._allocate(x for x in layout.variables if x.name in variables)
        self.statistics = self._allocate(layout.statistics if statistics else ())
        self._arrays = [x for x in (*self.values.values(), *self.statistics.values()) if x.size]
        self.size = sum(array.nbytes for array in self._arrays)
        self.blocks = math.ceil(layout.draws / layout.block_draws) if self.size else 0
        self._streams = min(STREAMS, self.blocks)
        self._received = [0] * self._streams  # bytes
        self._threads: list[threading.Thread] = []
        self._pages_touched = threading.Barrier(max(1, self._streams))
        self._calls: list[Any] = []
        self._errors: list[Exception] = []
        self._cancelled = False

    def _allocate(self, arrays: Iterable[pb.DrawsArray]) -> Arrays:
        found = {}
        for array in arrays:
            shape = self.layout.chains, self.layout.draws, *array.shape
            found[array.name] = np.empty(shape, codec.layout(array.name, array.dtype, array.shape)[0])
        return found

    @property
    def received(self) -> int:
        return sum(self._received)

    def start(self) -> None:
        """Does nothing the second time."""
        for stream in range(len(self._threads), self._streams):
            thread = threading.Thread(target=self._run, args=(stream,), name="mixwell-delivery", daemon=True)
            thread.start()
            self._threads.append(thread)

    def wait(self, seconds: float) -> bool:
        """False if there is more to come. Raises the first error that a stream met."""
        self.start()
        for thread in self._threads:
            thread.join(seconds)
            if self._errors:
                raise self._errors[0]
            if thread.is_alive():
                return False
        return True

    def cancel(self) -> None:
        self._cancelled = True
        self._pages_touched.abort()
        for call in self._calls.copy():
            call.cancel()

    def _watch(self, call: Any) -> None:
        self._calls.append(call)
        if self._cancelled:
            call.cancel()

    def _run(self, stream: int) -> None:
        try:
            if self._streams > 1:
                self._touch_pages(stream)
            self._receive(stream)
        except Exception as error:
            self._errors.append(error.with_traceback(None))  # its frames would keep the arrays alive
            self.cancel()

    def _touch_pages(self, stream: int) -> None:
        """Take the page faults while the first draws are made. Every block has a part in every chain's row,
        so streams that were left to it would all fault the same huge pages."""
        for array in self._arrays:
            np.array_split(codec.bytes_of(array), self._streams)[stream][:: mmap.PAGESIZE] = 0
        self._pages_touched.wait()

    def _receive(self, stream: int) -> None:
        request = pb.FollowDrawsRequest(
            id=self._id,
            draws=self.layout.draws,
            variables=self.values,
            statistics=bool(self.statistics),
            precision=next((array.dtype.name for array in self.values.values()), ""),
            first_block=stream,
            block_stride=self._streams,
        )
        places = self._places(stream)
        place, filled = next(places, None), 0
        with contextlib.closing(self._transport.chunks(request, self._watch)) as chunks:
            for chunk in chunks:
                self._received[stream] += len(chunk)
                while len(chunk):
                    if place is None:
                        raise UnavailableError(f"the server sent more of {self._id} than its layout has")
                    taken = min(len(chunk), place.size - filled)
                    copy_into_rows(place, filled, chunk[:taken])
                    chunk, filled = chunk[taken:], filled + taken
                    if filled == place.size:
                        place, filled = next(places, None), 0
        if place is not None:
            raise UnavailableError(f"the download of {self._id} ended early; read the draws again")

    def _places(self, stream: int) -> Iterator[Bytes]:
        """Where a stream's bytes go, in order. Each place has a row for each chain."""
        chains, draws, length = self.layout.chains, self.layout.draws, self.layout.block_draws
        rows = [codec.bytes_of(array).reshape(chains, -1) for array in self._arrays]
        for first in range(stream * length, draws, self._streams * length):
            for array in rows:
                draw_bytes = array.shape[1] // draws
                yield array[:, first * draw_bytes : (first + length) * draw_bytes]


class EarlyDelivery:
    """The delivery of draws that are still being made, if they are to come with their result."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.delivery: Delivery | None = None

    def begin(self, draws_id: str, layout: pb.DrawsLayout) -> None:
        """Gives up any earlier one. A single block is not ready until the end, so it waits for `start`."""
        self.cancel()
        if arrives_whole(layout):
            with contextlib.suppress(MemoryError):
                self.delivery = Delivery(self._transport, draws_id, layout)
        if self.delivery and self.delivery.blocks > 1:
            self.delivery.start()

    def start(self) -> None:
        if self.delivery:
            self.delivery.start()

    def cancel(self) -> None:
        if self.delivery:
            self.delivery.cancel()
        self.delivery = None


def copy_into_rows(rows: Bytes, start: int, chunk: Bytes) -> None:
    """Like `rows.flat[start : start + len(chunk)] = chunk`, in at most three quick copies."""
    width = rows.shape[1]
    row, column = divmod(start, width)
    if column:
        head, chunk = chunk[: width - column], chunk[width - column :]
        rows[row, column : column + len(head)] = head
        row += 1
    whole, rest = divmod(len(chunk), width)
    rows[row : row + whole] = chunk[: whole * width].reshape(whole, width)
    if rest:
        rows[row + whole, :rest] = chunk[-rest:]
