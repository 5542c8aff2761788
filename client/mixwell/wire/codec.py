"""Arrays to and from their wire form. The server uses this too."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError
from mixwell.v1 import tensor_pb2

CHUNK_BYTES = 1 << 20
# Tensor bytes that one message may carry inline: under gRPC's default limit of 4 MiB, with room
# for everything else.
INLINE_BYTES = 3 << 20
MAX_AXES = 16

_NUMPY_TYPES: dict[int, np.dtype[Any]] = {
    tensor_pb2.D_TYPE_FLOAT32: np.dtype("<f4"),
    tensor_pb2.D_TYPE_FLOAT64: np.dtype("<f8"),
    tensor_pb2.D_TYPE_INT32: np.dtype("<i4"),
    tensor_pb2.D_TYPE_INT64: np.dtype("<i8"),
    tensor_pb2.D_TYPE_UINT8: np.dtype("u1"),
    tensor_pb2.D_TYPE_BOOL: np.dtype("?"),
}
WIRE_TYPES: dict[np.dtype[Any], Any] = {dtype: code for code, dtype in _NUMPY_TYPES.items()}
_CHUNK_FIELD = 2


def layout(name: str, code: int, lengths: Iterable[int]) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    """The checked dtype, shape and byte count of a wire description."""
    if code not in _NUMPY_TYPES:
        raise InvalidArgumentError(f"{name} has no known dtype (code {code}); set one of DType's values")
    shape = tuple(lengths)
    if len(shape) > MAX_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**59:
        raise InvalidArgumentError(
            f"{name} has shape {shape[:MAX_AXES]}; it needs at most {MAX_AXES} axes, none of negative "
            "length, and a size that can exist"
        )
    return _NUMPY_TYPES[code], shape, math.prod(shape) * _NUMPY_TYPES[code].itemsize


def fits_inline(size: int, room: int) -> bool:
    """Tiny tensors always do: a call of their own would cost more than their bytes."""
    return size <= max(min(room, CHUNK_BYTES), 256)


def encode(array: NDArray[Any], data_id: str = "") -> tensor_pb2.Tensor:
    """Inline, or as a reference to the data resource that holds `array`."""
    message = tensor_pb2.Tensor(dtype=WIRE_TYPES[array.dtype], shape=array.shape)
    if data_id:
        message.data_id = data_id
    else:
        message.content = array.tobytes()
    return message


def decode(name: str, message: tensor_pb2.Tensor) -> NDArray[Any]:
    """A writable array from an inline tensor."""
    dtype, shape, size = layout(name, message.dtype, message.shape)
    content = message.content
    if len(content) != size:
        raise InvalidArgumentError(
            f"{name} has {len(content):,} bytes, but {dtype} of shape {shape} takes {size:,}; "
            "correct the shape, the dtype or the bytes"
        )
    if dtype.kind == "b":
        return np.frombuffer(content, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(content, dtype).reshape(shape).copy()


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The elements as bytes: a view, if `array` is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def frame_chunks(*arrays: NDArray[Any]) -> Iterator[bytes]:
    """Serialised chunk messages of the arrays' bytes, end to end.

    Framing them by hand copies each byte once, where protobuf copies thrice.
    """
    pieces, size = list[memoryview](), 0
    for array in arrays:
        rest = bytes_of(array).data
        while rest:
            pieces.append(rest[: CHUNK_BYTES - size])
            rest, size = rest[len(pieces[-1]) :], size + len(pieces[-1])
            if size == CHUNK_BYTES:
                yield b"".join((_prefix(_CHUNK_FIELD, size), *pieces))
                pieces, size = [], 0
    if size:
        yield b"".join((_prefix(_CHUNK_FIELD, size), *pieces))


def unframe_chunk(serialised: bytes) -> NDArray[np.uint8] | None:
    """A view of the bytes in a message that is one chunk and nothing else; None for any other message."""
    for offset in range(2, min(len(serialised), 6) + 1):
        if serialised[:offset] == _prefix(_CHUNK_FIELD, len(serialised) - offset):
            return np.frombuffer(serialised, np.uint8, offset=offset)
    return None


def serialise_with(message: Message, field: str, array: NDArray[Any]) -> bytes:
    """`message` with `array` inline in one of its tensor fields, framed by hand like a chunk."""
    head = _frame_head(message.DESCRIPTOR.fields_by_name[field].number, array.dtype, array.shape)
    content = array.data if array.flags.c_contiguous else bytes_of(array).data
    return b"".join((head, content, message.SerializeToString()))


@functools.lru_cache(64)
def _frame_head(field: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    size = math.prod(shape) * dtype.itemsize
    head = tensor_pb2.Tensor(dtype=WIRE_TYPES[dtype], shape=shape).SerializeToString()
    head += _prefix(tensor_pb2.Tensor.CONTENT_FIELD_NUMBER, size)
    return _prefix(field, len(head) + size) + head


def parse_with(message: Message, field: str, serialised: bytes) -> NDArray[Any] | None:
    """Parse into `message`. If `serialise_with` framed `field`, leave that out and return its array."""
    if serialised[:1] == _prefix(message.DESCRIPTOR.fields_by_name[field].number, 0)[:1]:
        start, end = _span(serialised, 0)
        # The head is a dtype of two bytes, then a packed shape.
        _, head_end = _span(serialised, start + 2)
        if serialised[head_end : head_end + 1] == _prefix(tensor_pb2.Tensor.CONTENT_FIELD_NUMBER, 0)[:1]:
            head, view = tensor_pb2.Tensor.FromString(serialised[start:head_end]), memoryview(serialised)
            message.ParseFromString(serialised[end:])
            content = view[_span(serialised, head_end)[0] : end]
            return np.frombuffer(content, _NUMPY_TYPES[head.dtype]).reshape(head.shape).copy()
    message.ParseFromString(serialised)
    return None


def _span(serialised: bytes, at: int) -> tuple[int, int]:
    """Where the contents of the length-delimited field that starts at `at` begin and end."""
    length = shift = 0
    while True:
        at += 1
        length |= (serialised[at] & 0x7F) << shift
        shift += 7
        if serialised[at] < 0x80:
            return at + 1, at + 1 + length


def _prefix(field: int, length: int) -> bytes:
    """The tag and length of a length-delimited field whose number is below 16."""
    prefix = bytearray([field << 3 | 2])
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length])
