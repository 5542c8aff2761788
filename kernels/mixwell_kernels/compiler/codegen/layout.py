"""Sizes and addresses in generated code.

A number that could follow from a count of rows is read from the program's loaded values, so that other data
need no other code. What is short, or follows from the parameters' shapes, is written out.
"""

import re
from collections.abc import Callable, Collection

from mixwell_kernels.compiler.lowering.scalars import Region
from mixwell_kernels.runtime import round_up
from mixwell_kernels.runtime.loaded import LoadedWriter

_SHORT = 32
_ALIGNMENT = 4  # reals
_LATER = re.compile(r"@(\d+)@")


class Sizes:
    def __init__(self, loaded: LoadedWriter, of_parameters: Collection[int]) -> None:
        self.loaded = loaded
        self._of_parameters = of_parameters
        self._divisors: dict[int, str] = {}
        self._later: list[Callable[[], object]] = []

    def is_fixed(self, size: int) -> bool:
        return abs(size) <= _SHORT or size in self._of_parameters

    def __call__(self, size: int) -> str:
        return str(size) if self.is_fixed(size) else self.loaded.size(size)

    def quotient(self, dividend: str, divisor: int) -> str:
        """A loaded divisor becomes a product and a shift (Granlund and Montgomery 1994)."""
        if self.is_fixed(divisor):
            return f"int(u32({dividend}) / {divisor}u)"
        if divisor not in self._divisors:
            shift = 31 + (divisor - 1).bit_length()
            factor = self.loaded.size(-(-(1 << shift) // divisor) - (1 << 32))  # as an int's bits
            self._divisors[divisor] = f"u32({factor}) >> {self.loaded.size(shift)}"
        return f"int(u64(u32({dividend})) * {self._divisors[divisor]})"

    def later(self, text: Callable[[], object]) -> str:
        """Stands for text that is known only when all the code has been written."""
        self._later.append(text)
        return f"@{len(self._later) - 1}@"

    def filled_in(self, code: str) -> str:
        return _LATER.sub(lambda found: str(self._later[int(found[1])]()), code)


class Memory:
    """Gives regions their places: in `scratch`, which is quick, or if that is full, in `workspace`."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._fixed: dict[Region, bool] = {}  # whether its size is the same for all data
        self._places: dict[Region, tuple[str, str]] = {}
        self.totals = {"scratch": 0, "workspace": 0}  # reals

    @property
    def is_fixed(self) -> bool:
        return all(self._fixed.values())

    def add(self, region: Region, fixed: bool = False) -> bool:
        return self._fixed.setdefault(region, fixed or self._sizes.is_fixed(region.size))

    def pointer(self, region: Region) -> str:
        self.add(region)
        return self._sizes.later(lambda: " + ".join(self._places[region]))

    def cell(self, region: Region, address: str) -> str:
        self.add(region)
        return self._sizes.later(lambda: "[".join(self._places[region])) + f" + {address}]"

    def place(self, scratch_limit: int | None) -> None:
        """The largest regions are the ones that do not fit. Fixed ones come first, in their order of use."""
        spilled, used = set(), 0
        for region in sorted(self._fixed, key=lambda region: region.size):
            if (
                scratch_limit is not None
                and (used := used + round_up(region.size, _ALIGNMENT)) > scratch_limit
            ):
                spilled.add(region)
        loaded: set[str] = set()
        for region in sorted(self._fixed, key=lambda region: not self._fixed[region]):
            space = "workspace" if region in spilled else "scratch"
            offset = self.totals[space]
            self._places[region] = space, self._sizes.loaded.size(offset) if space in loaded else str(offset)
            self.totals[space] += round_up(region.size, _ALIGNMENT)
            if not self._fixed[region]:
                loaded.add(space)
