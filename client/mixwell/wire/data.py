"""Arrays that stay on the server."""

from typing import Any

from numpy.typing import NDArray

from mixwell.v1 import data_pb2
from mixwell.wire import codec
from mixwell.wire.arguments import as_array, as_text
from mixwell.wire.handles import Calls, Handle
from mixwell.wire.transport import Transport, Uploaded


class Data(Handle, Uploaded):
    """An uploaded array. Pass it wherever an array is accepted."""

    def __init__(self, transport: Transport, message: data_pb2.Data) -> None:
        super().__init__(transport, message.resource.id)
        self.dtype, self.shape, self.nbytes = codec.layout("data", message.dtype, message.shape)
        self.columns: list[Any] = []  # a data frame's, known only to the handle that uploaded it

    def download(self) -> NDArray[Any]:
        return self._transport.download(self.id, codec.WIRE_TYPES[self.dtype], self.shape)


class DataCalls(Calls):
    def upload(self, X: Any) -> Data:
        """Send an array once, to use it in many calls. It stays until it is deleted."""
        data = Data(self._transport, self._transport.upload(as_array("X", X), temporary=False))
        data.columns = list(getattr(X, "columns", ()))
        return data

    def data(self, id: str) -> Data:
        """An earlier upload, by its id."""
        return Data(self._transport, self._transport.call(data_pb2.GetDataRequest(id=as_text("id", id))).data)
