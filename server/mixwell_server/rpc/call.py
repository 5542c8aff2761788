"""One call, as its handler sees it: the caller's resources, tensors in and out, and cancellation.

Large tensors travel as data resources, in chunks, so that the calls which use them can stay unary.
"""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from google.protobuf.message import Message

from mixwell.errors import InvalidArgumentError, MixwellError, error_for
from mixwell.v1 import resources_pb2
from mixwell.v1 import tensor_pb2 as pb
from mixwell.wire import codec
from mixwell_kernels.checks import check_finite
from mixwell_kernels.density.precision import PRECISIONS
from mixwell_kernels.runtime import precision_name
from mixwell_server.base.memory import HOST, require_memory
from mixwell_server.calls.core import Core
from mixwell_server.calls.transaction import Transaction
from mixwell_server.resources.footprint import Footprint
from mixwell_server.resources.registry import Handle
from mixwell_server.resources.resource import Data, Resource

BRIEF_SECONDS = 0.002  # a repeat of a call that took less may run on the event loop
_PROGRESS_SECONDS = 0.1


class Call(Transaction):
    request_id = ""
    # A streaming handler whose earlier messages are more than progress clears this.
    last_message_suffices = True
    received = 0  # messages of this stream that the caller had before it reconnected

    def __init__(self, core: Core, owner: str) -> None:
        super().__init__(core, owner)
        self.backend, self.cluster = core.hardware.backend, core.hardware.cluster
        self.device = self.backend.device
        self.downloads: list[Handle] = []  # this message's tensors that wait to be downloaded
        self._room = codec.INLINE_BYTES
        self._last_report = time.monotonic()

    def host_tensor(self, name: str, message: pb.Tensor) -> torch.Tensor:
        """A request's tensor as it was sent, on the CPU, unchecked. It may be shared: do not write to it."""
        if message.data_id:
            return self.get(Data, message.data_id).host
        if not message.dtype and not message.shape and not message.content:
            raise InvalidArgumentError(f"{name} is missing; send a tensor for it")
        return torch.from_numpy(codec.decode(name, message))

    def tensor(self, name: str, message: pb.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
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
            if message.data_id:
                self.keep_on_device(data, resident)
        return resident

    def keep_on_device(self, data: Data, copy: torch.Tensor) -> None:
        """For later calls, if the owner's quota has room for it."""
        if copy is data.host or self.registry.usage.fits(self.owner, Footprint(device=copy.nbytes)):
            data.resident = copy
            self.registry.measure(data)

    def encode(self, tensor: torch.Tensor) -> pb.Tensor:
        """A response's tensor: inline while the message has room, else held for download."""
        if self._takes_inline(tensor):
            return codec.encode(tensor.numpy(force=True))
        require_memory(HOST, tensor.nbytes, "the result")
        if not self.downloads:
            self.registry.require_download_room(self.owner)
        # NumPy asks for huge pages, which makes a large first write several times quicker.
        host = torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)
        held = self.add(Data(host.copy_(tensor.detach()), temporary=True), is_download=True)
        self.downloads.append(self.find(Data, held.id))
        return codec.encode(host.numpy(), held.id)

    def require_result_memory(self, size: int, what: str, remedy: str) -> None:
        """For a result that is made on the device, and then copied by `encode`."""
        if self.device == HOST:
            require_memory(HOST, 2 * size, what, remedy)
        else:
            for place in self.device, HOST:
                require_memory(place, size, what, remedy)

    def encode_named(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> list[pb.NamedTensor]:
        return [pb.NamedTensor(name=name, tensor=self.encode(tensor)) for name, tensor in tensors]

    def serialise_with(self, response: Message, field: str, tensor: torch.Tensor) -> bytes:
        """`response` with one more tensor, whose bytes are copied once and not three times."""
        if not self._takes_inline(tensor):
            getattr(response, field).CopyFrom(self.encode(tensor))
            return response.SerializeToString()
        return codec.serialise_with(response, field, tensor.numpy(force=True))

    def optional_tensor(self, name: str, message: Any) -> torch.Tensor | None:
        """The `host_tensor` in a message's field of this name, if that is set."""
        return self.host_tensor(name, getattr(message, name)) if message.HasField(name) else None

    def encode_fields(self, source: Any, *names: str) -> dict[str, Any]:
        """Attributes of `source`, as a response's fields of the same names. None is left unset."""
        return {name: self.encode(x) for name in names if (x := getattr(source, name)) is not None}

    def _takes_inline(self, tensor: torch.Tensor) -> bool:
        fits = codec.fits_inline(tensor.nbytes, self._room)
        self._room -= tensor.nbytes * fits
        return fits

    def start_message(self) -> None:
        """Each message of a stream has its own room for inline tensors."""
        self._room, self.downloads = codec.INLINE_BYTES, []

    def report_due(self) -> bool:
        """True a few times a second, for a stream that reports its progress."""
        if due := (now := time.monotonic()) - self._last_report > _PROGRESS_SECONDS:
            self._last_report = now
        return due

    def execution(self, dtype: torch.dtype | str, path: str = "fused", device: str = "") -> pb.Execution:
        """`device` is for work that did not run on the server's own."""
        device = device or self.core.hardware.device_name
        return pb.Execution(device=device, precision=precision_name(dtype), path=path)


def describe(held: Resource | Handle) -> resources_pb2.Resource:
    return resources_pb2.Resource(id=held.id, kind=held.kind, owner=held.owner, create_time=held.create_time)


def set_fields(message: Any, *names: str) -> dict[str, Any]:
    """Those of these optional fields that the caller has set."""
    return {name: getattr(message, name) for name in names if message.HasField(name)}


def decode_precision(precision: str) -> torch.dtype | None:
    """None leaves the choice to the server."""
    if precision and precision not in PRECISIONS:
        raise InvalidArgumentError(f'precision is {precision[:80]!r}; use "auto", "float32" or "float64"')
    return PRECISIONS.get(precision)


def already_applied(call: Call) -> MixwellError:
    cause = f"request {call.request_id!r} already took effect, wholly or in part, and its answer is not held"
    return error_for("ABORTED", f"{cause}; get the resource to see its state")
