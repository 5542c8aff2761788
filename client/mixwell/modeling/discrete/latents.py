"""The elements of all discrete latents, numbered in one sequence, and the limits on sums over them."""

import math
from dataclasses import dataclass

import numpy as np

from mixwell.errors import ModelError
from mixwell.modeling.discrete.lookups import Ints
from mixwell.modeling.graph import Value

MAX_COMBINATIONS = 1 << 20  # of the values of the elements that are summed over together
MAX_TABLE = 1 << 26  # combinations times rows
MAX_WIDTH = 64  # elements in one scope, beyond which it is not followed further


@dataclass(frozen=True)
class Latent:
    name: str
    value: Value  # the "latent" node
    ids: Ints  # of its elements
    low: Ints  # each element's least value. Its k-th is low + k.
    high: Ints

    @property
    def size(self) -> int:
        """The values that each element takes in the sum. Those above its `high` have no probability."""
        return int((self.high - self.low).max(initial=0)) + 1


class Latents:
    def __init__(self) -> None:
        self.all: list[Latent] = []
        self.sizes: Ints = np.zeros(0, np.int64)  # of each element

    def copy(self) -> "Latents":
        other = Latents()
        other.all, other.sizes = list(self.all), self.sizes
        return other

    def add(self, name: str, value: Value, low: Ints, high: Ints) -> Latent:
        ids = len(self.sizes) + np.arange(value.size).reshape(value.shape)
        self.all.append(latent := Latent(name, value, ids, low, high))
        self.sizes = np.append(self.sizes, np.full(value.size, latent.size))
        return latent

    def sizes_of(self, ids: Ints) -> Ints:
        """0 where an id is -1, which stands for none."""
        return np.where(ids >= 0, self.sizes[ids], 0)

    def named(self, ids: Ints) -> str:
        return " and ".join(repr(x.name) for x in self.all if np.isin(ids, x.ids).any())

    def require_small(self, ids: Ints, sizes: Ints, rows: int, cause: str) -> None:
        """Of a table over elements of these sizes, such as `ids`. `cause` says what ties them together."""
        digits = float(np.log10(sizes).sum())
        if digits > 18 or (count := math.prod(sizes.tolist())) > MAX_COMBINATIONS or count * rows > MAX_TABLE:
            raise self.too_large(ids, sizes, rows, cause)

    def too_large(self, ids: Ints, sizes: Ints, rows: int, cause: str) -> ModelError:
        digits = float(np.log10(sizes).sum())
        count = f"about 10^{digits:.0f}" if digits > 12 else f"{math.prod(sizes.tolist()):,}"
        if len(sizes) > 1 and (sizes == sizes[0]).all():
            count = f"{sizes[0]}^{len(sizes)} ({count})"
        each = f", for each of {rows:,} rows" * (rows > 1)
        tied = f", because {cause} {len(sizes):,} of their elements together" * (len(sizes) > 1)
        return ModelError(
            f"summing out the discrete {self.named(ids)} takes {count} combinations of values{each}{tied}. "
            f"The limits are {MAX_COMBINATIONS:,} combinations, and {MAX_TABLE:,} over all rows. Let each "
            "term depend on few discrete values, narrow their ranges, or use continuous latents instead"
        )
