"""One call, as its handler sees it: the caller's resources, tensors in and out, and cancellation."""

import numpy as np
import torch
from google.protobuf.message import Message

from mixwell.errors import InvalidArgumentError
from mixwell.v1 import resources_pb2, tensor_pb2
from mixwell.wire import codec
from mixwell_kernels.checks import check_finite
from mixwell_server.base.memory import HOST, require_memory
from mixwell_server.calls.core import Core
from mixwell_server.calls.transaction import Transaction
from mixwell_server.resources.data import Data
from mixwell_server.resources.registry import Slot
from mixwell_server.resources.resource import Resource


class Call(Transaction):
    request_id = ""
    # A streaming handler whose earlier messages are more than progress clears this.
    last_message_suffices = True
    received = 0  # messages of this stream that the caller had before it reconnected

    def __init__(self, core: Core, owner: str) -> None:
        super().__init__(core, owner)
        self.backend, self.device = core.backend, core.backend.device
        self.parked: list[Slot] = []  # this message's tensors that wait to be downloaded
        self._room = codec.INLINE_BYTES

    def host_tensor(self, name: str, message: tensor_pb2.Tensor) -> torch.Tensor:
        """A request's tensor as it was sent, on the CPU, unchecked. It may be shared: do not write to it."""
        if message.data_id:
            return self.get(Data, message.data_id).host
        if not message.dtype and not message.shape and not message.content:
            raise InvalidArgumentError(f"{name} is missing; send a tensor for it")
        return torch.from_numpy(codec.decode(name, message))

    def tensor(self, name: str, message: tensor_pb2.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A request's tensor on the device, checked to be finite. It may be shared: do not write to it.

        Without `dtype`, floats keep their precision and everything else becomes float64.
        """
        data = self.get(Data, message.data_id) if message.data_id else Data(self.host_tensor(name, message))
        host = data.host
        dtype = dtype or (host.dtype if host.is_floating_point() else torch.float64)
        resident = data.resident
        if resident is None or resident.dtype != dtype:
            if self.device != HOST or dtype != host.dtype:
                require_memory(self.device, host.numel() * dtype.itemsize, name)
            resident = host.to(self.device, dtype)
            # A small tensor is quicker to check where it came from than to wait for the device.
            check_finite(name, resident if message.data_id else host.to(dtype))
            data.resident = resident
        return resident

    def encode(self, tensor: torch.Tensor) -> tensor_pb2.Tensor:
        """A response's tensor: inline while the message has room, else held for download."""
        if self._takes_inline(tensor):
            return codec.encode(tensor.numpy(force=True))
        require_memory(HOST, tensor.nbytes, "the result")
        # NumPy asks for huge pages, which makes a large first write several times quicker.
        host = torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)
        held = self.add(Data(host.copy_(tensor.detach()), temporary=True))
        self.parked.append(self.find(Data, held.id))
        return codec.encode(host.numpy(), held.id)

    def serialise_with(self, response: Message, field: str, tensor: torch.Tensor) -> bytes:
        """`response` with one more tensor, whose bytes are copied once and not three times."""
        if not self._takes_inline(tensor):
            getattr(response, field).CopyFrom(self.encode(tensor))
            return response.SerializeToString()
        return codec.serialise_with(response, field, tensor.numpy(force=True))

    def _takes_inline(self, tensor: torch.Tensor) -> bool:
        fits = codec.fits_inline(tensor.nbytes, self._room)
        self._room -= tensor.nbytes * fits
        return fits

    def start_message(self) -> None:
        """Each message of a stream has its own room for inline tensors."""
        self._room, self.parked = codec.INLINE_BYTES, []

    @property
    def device_name(self) -> str:
        return f"{self.device} ({self.backend.name})"

    def execution(
        self, precision: torch.dtype | str, path: str = "fused", device: str = ""
    ) -> tensor_pb2.Execution:
        """`device` is for work that did not run on the server's own."""
        name = str(precision).removeprefix("torch.")
        return tensor_pb2.Execution(device=device or self.device_name, precision=name, path=path)


def describe(resource: Resource | Slot) -> resources_pb2.Resource:
    return resources_pb2.Resource(
        id=resource.id, kind=resource.kind, owner=resource.owner, create_time=resource.create_time
    )
