"""Values in transit between the server and its workers."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Parcel:
    """A pickle with its tensors beside it, as arrays that Ray maps without a copy.

    Torch would pickle the whole storage of a view, and the device that it was on. An unopened parcel
    costs a worker nothing, so one that is cached there can be sent with every unit.
    """

    pickled: bytes
    arrays: list[NDArray[Any]]

    @classmethod
    def of(cls, value: Any) -> "Parcel":
        arrays: list[NDArray[Any]] = []

        class Packer(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if not isinstance(part, torch.Tensor):
                    return None
                arrays.append(part.contiguous().numpy(force=True))
                return len(arrays) - 1

        Packer(file := io.BytesIO()).dump(value)
        return cls(file.getvalue(), arrays)

    def open(self) -> Any:
        """Tensors come out as copies on the host: Ray's arrays are read-only, and may be unaligned."""
        arrays = self.arrays

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, index: int) -> torch.Tensor:
                return torch.from_numpy(np.array(arrays[index], order="C"))

        return Unpacker(io.BytesIO(self.pickled)).load()
