"""An uploaded tensor, or a result that waits to be downloaded."""

from typing import Self

import torch

from mixwell_server.resources.resource import Resource, Snapshot


class Data(Resource):
    """Never changes. It lives in host memory, and gains a device copy when a kernel first needs one."""

    kind = "data"

    def __init__(self, host: torch.Tensor, temporary: bool = False) -> None:
        super().__init__()
        self.host, self.temporary = host, temporary
        self.resident: torch.Tensor | None = None  # checked to be finite

    def snapshot(self) -> Snapshot:
        return Snapshot({"temporary": self.temporary}, {"host": self.host})

    @classmethod
    def restored_bytes(cls, snapshot: Snapshot) -> int:
        return 0

    @classmethod
    def restore(cls, snapshot: Snapshot, device: torch.device) -> Self:
        return cls(snapshot.tensors["host"], snapshot.fields["temporary"])
