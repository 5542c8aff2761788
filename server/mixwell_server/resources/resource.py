"""What every kind of server-side state has: an id, an owner and a saved form."""

from typing import Any, ClassVar, Self

from mixwell_kernels.density.spec import TargetSpec
from mixwell_server.cluster.pool import Hardware
from mixwell_server.store.forms import Fixed, Form, Nested, Scope, TensorDict, Via, fields_of, parts_of
from mixwell_server.store.snapshot import LazyParts, Snapshot, joined

TARGET_SPEC = Via(Fixed(Nested(fields_of(TargetSpec, tensors=TensorDict("")), "target/")), key="target")


class Resource:
    """The registry sets `id`, `owner` and `create_time`. Between any two calls it may replace the object
    with one restored from its snapshot, which must behave as the saved one would have, bit for bit."""

    kind: ClassVar[str]
    form: ClassVar[Form]  # of the attributes that are saved; reading it gives the keywords of `from_saved`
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

    def interrupt(self) -> None:
        """From any thread: have the call that holds it come to its next `check_cancelled` soon."""

    def parts(self) -> LazyParts:
        return parts_of(self.form, self)

    def snapshot(self) -> Snapshot:
        return joined(part() for part in self.parts().values())

    @classmethod
    def restore(cls, snapshot: Snapshot, hardware: Hardware) -> Self:
        scope = Scope(snapshot.fields, snapshot.tensors, hardware.backend.device)
        return cls.from_saved(hardware, **cls.form.read("", scope))

    @classmethod
    def restored_bytes(cls, snapshot: Snapshot) -> int:
        """Roughly the device memory that `restore` takes."""
        return cls.uses_device * sum(tensor.nbytes for tensor in snapshot.tensors.values())
