"""DataService."""

from collections.abc import Iterator

import numpy as np
import torch

from mixwell.errors import InvalidArgumentError, LimitError
from mixwell.v1 import data_pb2 as pb
from mixwell.wire import codec
from mixwell_kernels.checks import check_range
from mixwell_kernels.runtime.host_memory import reserve
from mixwell_server.base.limits import MAX_TENSOR_BYTES
from mixwell_server.base.memory import HOST, require_memory
from mixwell_server.resources.footprint import Footprint
from mixwell_server.resources.resource import Data
from mixwell_server.rpc.call import Call, describe


class Upload:
    """A cancelled upload looks like a normal end of stream, so only the byte count tells them apart."""

    def __init__(self, call: Call, array: np.ndarray, temporary: bool) -> None:
        self._call, self._array, self._temporary = call, array, temporary
        self._content, self._filled = codec.bytes_of(array), 0
        reserve(self, array.nbytes)

    def receive(self, serialised: bytes) -> None:
        chunk = codec.unframe_chunk(serialised)
        if chunk is None:
            message = pb.UploadDataRequest.FromString(serialised)
            if message.HasField("header"):
                raise InvalidArgumentError("the upload has a second header; send only chunks after the first")
            chunk = np.frombuffer(message.chunk, np.uint8)
        start, self._filled = self._filled, self._filled + len(chunk)
        if self._filled > len(self._content):
            raise self._mismatch()
        self._content[start : self._filled] = chunk != 0 if self._array.dtype == bool else chunk
        reserve(self, len(self._content) - self._filled)

    def close(self) -> None:
        reserve(self, 0)

    def finish(self) -> pb.UploadDataResponse:
        if self._filled != len(self._content):
            raise self._mismatch()
        data = self._call.add(Data(torch.from_numpy(self._array), self._temporary))
        return pb.UploadDataResponse(data=_describe(data))

    def _mismatch(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"the upload sent {self._filled:,} bytes, but {self._array.dtype} of shape {self._array.shape} "
            f"takes {len(self._content):,}; nothing was kept, so send it again"
        )


def upload_data(call: Call, first: pb.UploadDataRequest) -> Upload:
    if not first.HasField("header"):
        raise InvalidArgumentError("the upload has no header; send one as the first message")
    dtype, shape, size = codec.layout("the upload", first.header.dtype, first.header.shape)
    if size > MAX_TENSOR_BYTES:
        raise LimitError(f"the upload has {size:,} bytes, past the limit of {MAX_TENSOR_BYTES:,}; split it")
    require_memory(HOST, size, "the upload")
    call.require_quota(Footprint.on_host(size), "the upload")
    return Upload(call, np.empty(shape, dtype), first.header.temporary)


def download_data(call: Call, request: pb.DownloadDataRequest) -> Iterator[Iterator[bytes]]:
    content = codec.bytes_of(call.get(Data, request.id).host.numpy())
    check_range("offset", request.offset, 0, len(content))
    yield codec.frame_chunks(content[request.offset :])


def get_data(call: Call, request: pb.GetDataRequest) -> pb.GetDataResponse:
    return pb.GetDataResponse(data=_describe(call.get(Data, request.id)))


def _describe(data: Data) -> pb.Data:
    array = data.host.numpy()
    return pb.Data(resource=describe(data), dtype=codec.WIRE_TYPES[array.dtype], shape=array.shape)
