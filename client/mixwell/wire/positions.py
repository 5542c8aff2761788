"""Asks the server what a graph gives at positions that the client holds."""

import contextlib
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from mixwell.v1 import draws_pb2, target_pb2
from mixwell.wire.transport import Sender, Transport


@contextlib.contextmanager
def draws_at(
    transport: Transport, send: Sender, target: target_pb2.Target, positions: NDArray[Any]
) -> Iterator[str]:
    """The id of draws that last as long as the block. `positions` are (chain, draw, dim)."""
    request = draws_pb2.CreateDrawsRequest(target=target, positions=send("positions", positions))
    draws_id = transport.call(request).resource.id
    try:
        yield draws_id
    finally:
        transport.release(draws_id)
