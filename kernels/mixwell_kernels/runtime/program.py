"""A program: one source file, its compile-time constants, and any generated code."""

import functools
import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mixwell_kernels.runtime.loaded import Loaded

SOURCE_ROOT = Path(__file__).resolve().parent.parent
C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "int",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.bool: "bool",
}
_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)

Constant = int | bool | torch.dtype


@dataclass(frozen=True)
class Program:
    """`source` is a path under the package. `prelude` is C++ that stands before it."""

    source: str
    constants: tuple[tuple[str, Constant], ...] = ()
    prelude: str = ""
    loaded: Loaded | None = None  # the compiled code depends on how many numbers these are, and no more

    @classmethod
    def of(cls, source: str, prelude: str = "", **constants: Constant) -> "Program":
        """A dtype constant becomes a type alias; an integer or a flag becomes a macro."""
        return cls(source, tuple(constants.items()), prelude)

    def text(self) -> str:
        """The translation unit that the compiler is given."""
        lines = ['#include "runtime/platform.cuh"']
        for name, value in self.constants:
            if isinstance(value, torch.dtype):
                lines.append(f"using {name} = {C_TYPES[value]};")
            else:
                lines.append(f"#define {name} {int(value)}")
        lines += [self.loaded.declaration()] if self.loaded else []
        return "\n".join([*lines, self.prelude, f'#include "{self.source}"', ""])

    def with_values(self, loaded: Loaded | None) -> "Program":
        return replace(self, loaded=loaded)

    def listing(self) -> str:
        """The source, with its loaded numbers, for a user to read."""
        return self.text() + (self.loaded.listing() if self.loaded else "")

    def expanded(self) -> str:
        """The translation unit followed by every file that it can include."""
        parts, seen = [self.text()], set()
        for part in parts:
            for path in _INCLUDE.findall(part):
                if path not in seen:
                    seen.add(path)
                    parts.append(read_source(path))
        return "\n".join(parts)

    def key(self, *toolchain: str) -> str:
        """A cache key that covers the source, its headers and how they are compiled."""
        return hashlib.sha256("\0".join([self.expanded(), *toolchain]).encode()).hexdigest()


@functools.cache
def read_source(path: str) -> str:
    return (SOURCE_ROOT / path).read_text()


def precision_name(dtype: torch.dtype | str) -> str:
    """As results report it."""
    return str(dtype).removeprefix("torch.")
