"""Numbers that a program gets when it is loaded, so that one compile serves many sets of data.

On a GPU they lie in constant memory, where an instruction reads them as cheaply as a literal.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

SYMBOL = "mw_loaded"  # see platform.cuh
_MAX_ENTRIES = 2000  # of each kind; constant memory has 64 kB. Further ones are written into the code.


@dataclass(frozen=True)
class Loaded:
    sizes: tuple[int, ...] = ()
    numbers: tuple[float, ...] = ()

    def content(self) -> bytes:
        """The struct that `declaration` declares."""
        with np.errstate(over="ignore"):
            doubles = np.array([*self.numbers, 0.0])
            parts = doubles, doubles.astype(np.float32), np.array([*self.sizes, 0], np.int32)
        return b"".join(part.tobytes() for part in parts)

    def declaration(self) -> str:
        numbers, sizes = len(self.numbers) + 1, len(self.sizes) + 1
        return f"MW_LOADED({numbers}, {sizes})"

    def listing(self) -> str:
        """For a reader of the source."""
        return f"// mw_loaded.sizes: {list(self.sizes)}\n// number<T>(k): {list(self.numbers)}\n"


class LoadedWriter:
    """Gives the C++ that reads a number, and collects the numbers."""

    def __init__(self) -> None:
        self._sizes: list[int | Callable[[], int]] = []
        self._numbers: dict[float, int] = {}

    def size(self, size: int | Callable[[], int]) -> str:
        """A function is called at the end. Equal sizes are not merged: other data would tell them apart."""
        if len(self._sizes) >= _MAX_ENTRIES and isinstance(size, int):
            return str(size)
        self._sizes.append(size)
        return f"mw_loaded.sizes[{len(self._sizes) - 1}]"

    def number(self, value: float, kind: str) -> str:
        """Small multiples of a quarter are part of a formula, and stay in the code."""
        if math.isnan(value):
            return f"mw::not_a_number<{kind}>()"
        if math.isinf(value):
            return f"({'-' * (value < 0)}mw::infinity<{kind}>())"
        full = len(self._numbers) >= _MAX_ENTRIES and value not in self._numbers
        if full or (abs(value) <= 4 and 4 * value % 1 == 0):
            return f"{kind}({value!r})"
        return f"number<{kind}>({self._numbers.setdefault(value, len(self._numbers))})"

    def finish(self) -> Loaded:
        return Loaded(tuple(size() if callable(size) else size for size in self._sizes), tuple(self._numbers))
