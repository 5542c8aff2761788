"""What the client adds to a model's draws once they are sampled, with the model's own library."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.modeling.simulation import Arrays

# (the draws that it needs, their number, a seed) -> new values. Each has one leading axis of draws.
Simulate = Callable[[Arrays, int, int], Arrays]


class Warned(Arrays):
    """New values that come with warnings."""

    def __init__(self, values: Arrays, warnings: Sequence[str]) -> None:
        super().__init__(values)
        self.warnings = list(warnings)


def drawn_afterwards(
    parents: Mapping[str, Collection[str]], discrete: Collection[str], anchors: Iterable[str]
) -> set[str]:
    """The latents on which no anchor depends, and which are discrete or depend on one that is.

    `parents` has the latents that each part of the density reads, with every latent after its parents.
    Anchors are the parts that a forward run would ignore: observations, factors, and improper priors.
    """
    needed, pending = set[str](), list(anchors)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += parents[name]
    after_discrete = set(discrete)
    while fresh := {
        x for x in parents if x not in after_discrete and after_discrete.intersection(parents[x])
    }:
        after_discrete |= fresh
    return after_discrete - needed


@dataclass(frozen=True)
class Afterwards:
    integers: frozenset[str] = frozenset()  # discrete latents, which the server sends as floats
    names: Sequence[str] = ()  # of the values that the server does not have
    needs: Sequence[str] = ()  # the server's variables from which they follow
    simulate: Simulate | None = field(default=None, repr=False)

    def for_server(self, variables: Sequence[str]) -> list[str]:
        """What it must keep, if the user asks for these variables. None stands for all, on both sides."""
        others = [name for name in variables if name not in self.names]
        return others if len(others) == len(variables) else list(dict.fromkeys([*others, *self.needs]))

    def only(self, variables: Sequence[str]) -> "Afterwards":
        return replace(self, names=[x for x in self.names if x in variables]) if variables else self

    def typed(self, values: Arrays) -> Arrays:
        return {name: x.astype(np.int32) if name in self.integers else x for name, x in values.items()}

    def values(self, draws: Arrays, sizes: tuple[int, int], entropy: Iterable[NDArray[Any]]) -> Warned:
        """At `draws`, which hold its needs. All are (chain, draw, ...). `entropy` decides the seed."""
        if not self.names or self.simulate is None:
            return Warned({}, [])
        digest = hashlib.blake2b(b"".join(x.tobytes() for x in entropy), digest_size=8).digest()
        count = sizes[0] * sizes[1]
        given = {name: draws[name].reshape(count, *draws[name].shape[2:]) for name in self.needs}
        made = self.simulate(given, count, int.from_bytes(digest))
        values = {name: made[name].reshape(*sizes, *made[name].shape[1:]) for name in self.names}
        return Warned(values, made.warnings if isinstance(made, Warned) else [])


NOTHING_AFTERWARDS = Afterwards()


def as_reported(deterministic: NDArray[Any]) -> NDArray[Any]:
    """The server reports truth values and whole numbers as floats, and so does the client."""
    return deterministic.astype(np.float64) if deterministic.dtype.kind in "biu" else deterministic
