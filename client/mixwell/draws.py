"""Draws by name, as arrays on the client."""

from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from mixwell.errors import NotFoundError
from mixwell.wire.delivery import Arrays


class UnknownVariableError(NotFoundError, KeyError):
    __str__ = Exception.__str__  # KeyError's would quote the message


class Draws(Mapping[str, NDArray[Any]]):
    """Constrained values by name, each (chain, draw, ...)."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, values: Arrays, stats: Arrays) -> None:
        self._values, self._stats = values, stats
        self.shapes = {name: value.shape[2:] for name, value in values.items()}

    @property
    def stats(self) -> Arrays:
        """The sampler's statistics, each (chain, draw)."""
        return self._stats

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self:
            raise UnknownVariableError(f"there are no draws of {name!r}; choose from {list(self)}")
        return self._values[name]

    def pooled(self) -> Arrays:
        """All chains' draws together, each (chain * draw, ...), as NumPyro's Predictive takes them."""
        return {name: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in self.items()}

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)
