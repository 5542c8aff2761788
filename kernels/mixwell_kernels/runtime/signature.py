"""Packs a kernel's arguments by the struct that its source declares.

Reading the layout from the source means that a tensor of the wrong dtype, or a missing
argument, is an exception in Python and not a wrong number on the device.
"""

import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from mixwell_kernels.runtime.program import C_TYPES, Program

_SCALARS = {"i64": "q", "u64": "Q", "double": "d"}


_FIELD = re.compile(r"(?:const\s+)?(?:\w+::)?(\w+)\s*(\*?)\s*(?:__restrict__\s+)?(\w+)")


class Field(NamedTuple):
    type: str  # without its namespace
    pointer: bool
    name: str


def struct_fields(source: str, name: str) -> list[Field]:
    """The fields in the order of memory: those of its bases, then its own.

    They are declared one at a time, and methods may follow them. `source` has no comments.
    """
    found = re.search(rf"struct\s+{name}\s*(?::([\w\s,]+))?{{(.*?)}};", source, re.DOTALL)
    if not found:
        raise TypeError(f"no struct {name} is declared")
    fields = [field for base in re.findall(r"\w+", found[1] or "") for field in struct_fields(source, base)]
    for declaration in filter(None, map(str.strip, found[2].partition("MW_INLINE")[0].split(";"))):
        if not (found := _FIELD.fullmatch(declaration)):
            raise TypeError(f"{name}: cannot read the field `{declaration}`")
        fields.append(Field(found[1], bool(found[2]), found[3]))
    return fields


class Signature:
    """The fields of an argument struct: pointers, `i64`, `u64` and `double`, 8 bytes each.

    A pointer to a struct whose fields all have one type takes a tensor of that type, with a row for each.
    """

    def __init__(self, program: Program, kernel: str, device: torch.device) -> None:
        source = re.sub(r"//.*", "", program.expanded())
        if not (entry := re.search(rf"MW_KERNEL\(\s*{kernel}\s*,\s*(\w+)", source)):
            raise LookupError(f"{program.source} declares no kernel {kernel} with an argument struct")
        dtypes: dict[str, torch.dtype | None] = {name: dtype for dtype, name in C_TYPES.items()}
        dtypes |= {name: value for name, value in program.constants if isinstance(value, torch.dtype)}
        dtypes["void"] = None
        self._kernel, self._device = kernel, device
        self._names: list[str] = []
        self._pointers: list[tuple[int, torch.dtype | None]] = []
        layout = "="
        for index, (element, pointer, name) in enumerate(struct_fields(source, entry[1])):
            if pointer and element not in dtypes:
                types = {member.type + "*" * member.pointer for member in struct_fields(source, element)}
                element = types.pop() if len(types) == 1 else element
            if element not in (dtypes if pointer else _SCALARS):
                raise TypeError(f"{kernel}: cannot pass the field `{name}`")
            if pointer:
                self._pointers.append((index, dtypes[element]))
            layout += "Q" if pointer else _SCALARS[element]
            self._names.append(name)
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
