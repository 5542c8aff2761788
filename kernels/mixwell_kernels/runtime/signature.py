"""Packs a kernel's arguments by the struct that its source declares.

Reading the layout from the source means that a tensor of the wrong dtype, or a missing
argument, is an exception in Python and not a wrong number on the device.
"""

import re
import struct
from collections.abc import Mapping
from typing import Any

import torch

from mixwell_kernels.runtime.program import C_TYPES, Program

_SCALARS = {"i64": "q", "u64": "Q", "double": "d"}
_FIELD = re.compile(r"(?:const\s+)?(\w+)\s*(\*?)\s*(?:__restrict__\s+)?(\w+)")


def _declarations(source: str, name: str) -> list[str]:
    """A struct's fields in the order of memory: those of its bases, then its own."""
    found = re.search(rf"struct\s+{name}\s*(?::([\w\s,]+))?{{(.*?)}};", source, re.DOTALL)
    if not found:
        raise LookupError(f"the source declares no struct {name}")
    bases, body = found.groups("")
    inherited = [field for base in re.findall(r"\w+", bases) for field in _declarations(source, base)]
    return inherited + [field.strip() for field in body.split(";") if field.strip()]


class Signature:
    """The fields of an argument struct: pointers, `i64`, `u64` and `double`, 8 bytes each."""

    def __init__(self, program: Program, kernel: str, device: torch.device) -> None:
        source = re.sub(r"//.*", "", program.expanded())
        entry = re.search(rf"MW_KERNEL\(\s*{kernel}\s*,\s*(\w+)", source)
        if not entry:
            raise LookupError(f"{program.source} declares no kernel {kernel} with an argument struct")
        dtypes: dict[str, torch.dtype | None] = {name: dtype for dtype, name in C_TYPES.items()}
        dtypes |= {name: value for name, value in program.constants if isinstance(value, torch.dtype)}
        dtypes["void"] = None
        self._kernel, self._device = kernel, device
        self._names: list[str] = []
        self._pointers: list[tuple[int, torch.dtype | None]] = []
        layout = "="
        for declaration in _declarations(source, entry[1]):
            field = _FIELD.fullmatch(declaration)
            if not field or field[1] not in (dtypes if field[2] else _SCALARS):
                raise TypeError(f"{kernel}: cannot pass the field `{declaration}`")
            if field[2]:
                self._pointers.append((len(self._names), dtypes[field[1]]))
            layout += "Q" if field[2] else _SCALARS[field[1]]
            self._names.append(field[3])
        self._struct = struct.Struct(layout)

    def pack(self, arguments: Mapping[str, Any]) -> bytes:
        """Pointers take a contiguous tensor on the kernel's device, or None for null."""
        if len(arguments) != len(self._names):
            raise TypeError(f"{self._kernel}: missing or unknown {sorted({*self._names} ^ {*arguments})}")
        values = [arguments[name] for name in self._names]
        for index, dtype in self._pointers:
            tensor = values[index]
            if tensor is None:
                values[index] = 0
            elif dtype in (tensor.dtype, None) and tensor.device == self._device and tensor.is_contiguous():
                values[index] = tensor.data_ptr()
            else:
                raise TypeError(
                    f"{self._kernel}: {self._names[index]} must be a contiguous {dtype} tensor on "
                    f"{self._device}, not {tensor.dtype} on {tensor.device} with strides {tensor.stride()}"
                )
        return self._struct.pack(*values)
