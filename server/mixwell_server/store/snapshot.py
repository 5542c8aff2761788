"""A resource's saved state, in parts. Each is a safetensors file, with tensors by number and names in "json".

Only one part is ever rewritten, so a step does not write the model's data again, nor a job its earlier
results. Every release opens the formats before it: tests/server/format_1 is such a state folder.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

FORMAT_VERSION = 1
CHANGING = "state"  # the name of the part that is written again at each change


@dataclass(frozen=True)
class Snapshot:
    """JSON values, and tensors on the CPU that later calls do not change."""

    fields: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    format_version: int = FORMAT_VERSION


LazyParts = dict[str, Callable[[], Snapshot]]  # by name; a part that is on the disk already is never built


def joined(parts: Iterable[Snapshot]) -> Snapshot:
    fields, tensors, version = {}, {}, FORMAT_VERSION
    for part in parts:
        fields.update(part.fields)
        tensors.update(part.tensors)
        version = min(version, part.format_version)
    return Snapshot(fields, tensors, version)


def write_snapshot(path: Path, snapshot: Snapshot, row: Sequence[Any] = ()) -> int:
    """Returns a checksum, once the file's contents are on the disk.

    The header repeats the checksum and the resource's `row`, so that a lost index can be rebuilt.
    """
    text = json.dumps([snapshot.format_version, snapshot.fields, list(snapshot.tensors)]).encode()
    arrays = {
        str(number): np.asarray(tensor.numpy(force=True), order="C")
        for number, tensor in enumerate(snapshot.tensors.values())
    }
    arrays["json"] = np.frombuffer(text, np.uint8)
    checksum = _checksum(arrays)
    label = json.dumps([list(row), checksum])
    safetensors.numpy.save_file(arrays, path, {f"{zlib.crc32(label.encode())}": label} if row else None)
    sync(path)
    return checksum


def read_label(path: Path) -> tuple[list[Any], int] | None:
    """The row and the checksum in a file's header, if they are there and whole."""
    with contextlib.suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        for check, label in (file.metadata() or {}).items():
            if check == f"{zlib.crc32(label.encode())}":
                row, checksum = json.loads(label)
                return row, checksum
    return None


def read_snapshot(path: Path, checksum: int) -> Snapshot:
    # Mapped and then copied by torch: the NumPy reader holds the GIL for the whole file.
    mapped = safetensors.torch.load_file(path)
    if _checksum({name: tensor.numpy() for name, tensor in mapped.items()}) != checksum:
        raise ValueError("its checksum is wrong")
    version, fields, names = json.loads(mapped["json"].numpy().tobytes())
    return Snapshot(fields, {name: mapped[str(number)].clone() for number, name in enumerate(names)}, version)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(arrays: dict[str, NDArray[Any]]) -> int:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum
