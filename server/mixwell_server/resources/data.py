"""An uploaded tensor, or a result that waits to be downloaded."""

import torch

from mixwell_server.resources.resource import Resource
from mixwell_server.store.forms import HOST_TENSOR, JSON, Attributes
from mixwell_server.store.snapshot import Snapshot


class Data(Resource):
    """Never changes. It lives in host memory, and gains a device copy when a kernel first needs one."""

    kind = "data"
    form = Attributes({"host": HOST_TENSOR, "temporary": JSON})

    def __init__(self, host: torch.Tensor, temporary: bool = False) -> None:
        self.host, self.temporary = host, temporary
        self.resident: torch.Tensor | None = None  # the device copy, checked to be finite

    @classmethod
    def restored_bytes(cls, snapshot: Snapshot) -> int:
        return 0
