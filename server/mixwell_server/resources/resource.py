"""What every kind of server-side state has (an id, an owner and a saved form), and plain data."""

from collections import deque
from operator import attrgetter
from typing import Any, ClassVar, Self

import torch

from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.mixture.step import Stepper
from mixwell_server.cluster.pool import Hardware
from mixwell_server.resources.footprint import Footprint, tensor_bytes
from mixwell_server.store import forms
from mixwell_server.store.forms import Attributes, Fixed, Form, Nested, TensorDict, Via, fields_of
from mixwell_server.store.snapshot import LazyParts, Snapshot, joined

TARGET_SPEC = Via(Fixed(Nested(fields_of(TargetSpec, tensors=TensorDict("")), "target/")), key="target")


class Resource:
    """The registry sets `id`, `owner` and `create_time`. Between any two calls it may replace the object
    with one restored from its snapshot, which must behave as the saved one would have, bit for bit."""

    kind: ClassVar[str]
    form: ClassVar[dict[str, Form]]  # of the attributes that are saved, which `from_saved` gets as keywords
    uses_device: ClassVar[bool] = True  # whether it may hold device memory between calls
    id: str
    owner: str
    create_time: float
    temporary = False
    deleted = False

    @classmethod
    def from_saved(cls, hardware: Hardware, *args: Any, **saved: Any) -> Self:
        """Override it to rebuild what is not saved, such as compiled code."""
        return cls(**saved)

    @property
    def busy(self) -> bool:
        """Whether it works in the background. It then stays in memory, and does not expire."""
        return False

    def footprint(self) -> Footprint:
        """Asked at every commit, so it should be quick."""
        size = sum(tensor_bytes(attrgetter(path)(self)) for path in self.form)
        return Footprint.on_device(size) if self.uses_device else Footprint.on_host(size)

    @classmethod
    def stored_footprint(cls, size: int) -> Footprint:
        """An estimate from the size of its files, until it has been read back."""
        return Footprint.on_device(size) if cls.uses_device else Footprint.on_host(size)

    def interrupt(self) -> None:
        """From any thread: have the call that holds it come to its next `check_cancelled` soon."""

    def parts(self) -> LazyParts:
        return forms.parts_of(Attributes(self.form), self)

    def snapshot(self) -> Snapshot:
        return joined(part() for part in self.parts().values())

    @classmethod
    def restore(cls, snapshot: Snapshot, hardware: Hardware) -> Self:
        scope = forms.Scope(snapshot.fields, snapshot.tensors, hardware.backend.device)
        return cls.from_saved(hardware, **Attributes(cls.form).read("", scope))

    @classmethod
    def restored_bytes(cls, snapshot: Snapshot) -> int:
        """Roughly the device memory that `restore` takes."""
        return cls.uses_device * sum(tensor.nbytes for tensor in snapshot.tensors.values())


class Data(Resource):
    """An uploaded tensor, or a result that waits to be downloaded. It never changes. It lives in host memory,
    and gains a device copy when a kernel first needs one."""

    kind = "data"
    form: ClassVar = {"host": forms.HOST_TENSOR, "temporary": forms.JSON}

    def __init__(self, host: torch.Tensor, temporary: bool = False) -> None:
        self.host, self.temporary = host, temporary
        self.resident = None

    @property
    def resident(self) -> torch.Tensor | None:
        """The device copy, checked to be finite."""
        return self._resident

    @resident.setter
    def resident(self, copy: torch.Tensor | None) -> None:
        self._resident = copy
        self.steppers: deque[Stepper] = deque(maxlen=1)  # of this copy; a call takes it out to use it

    def footprint(self) -> Footprint:
        copied = 0 if self.resident is self.host else tensor_bytes(self.resident)
        copied += sum(stepper.nbytes for stepper in self.steppers.copy())
        return Footprint.on_host(tensor_bytes(self.host))._replace(device=copied)

    @classmethod
    def stored_footprint(cls, size: int) -> Footprint:
        return Footprint.on_host(size)

    @classmethod
    def restored_bytes(cls, snapshot: Snapshot) -> int:
        return 0
