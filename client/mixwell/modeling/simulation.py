"""What a target offers if it can be run forward: draws from its prior, and predictions at given draws."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError, PreconditionError
from mixwell.modeling.positions import Shape

Arrays = dict[str, NDArray[Any]]
NEW_GROUPS = (
    "The draws say nothing of a group or row that was not fitted: use only the fitted ones, or fit again "
    "with the new ones declared, which need no observations"
)


@dataclass(frozen=True)
class Simulated:
    """Each array has a leading axis of draws."""

    latent: Arrays
    derived: Arrays
    observed: Arrays
    ignored: list[str] = field(default_factory=list)  # parts of the density that the draws do not follow
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Fitted:
    """The draws to predict at. Only those that are needed are read, since some may be on the server."""

    draws: Mapping[str, NDArray[Any]]  # each (chain, draw, ...)
    count: int  # chains times draws
    observed: Collection[str]  # the names of the fit's likelihood terms
    read: dict[str, Shape] = field(default_factory=dict)  # the parameters that were asked for

    def parameters(self, shapes: Mapping[str, Shape]) -> Arrays:
        """Each (count, *shape)."""
        if missing := [name for name in shapes if name not in self.draws]:
            raise PreconditionError(
                f"predict needs the draws of {missing}, and the result has only {list(self.draws)}; sample "
                "again with those among variables=, or pass a target with the parameters that were fitted"
            )
        for name, shape in shapes.items():
            if (found := self.draws[name].shape[2:]) != shape:
                raise InvalidArgumentError(
                    f"target gives {name!r} the shape {shape}, but it was fitted with {found}. {NEW_GROUPS}"
                )
        self.read.update(shapes)
        return {name: self.draws[name].reshape(self.count, *shape) for name, shape in shapes.items()}


class Simulator(ABC):
    """Of one target, with its data."""

    @abstractmethod
    def prior(self, count: int, seed: int) -> Simulated: ...

    @abstractmethod
    def predict(self, fitted: Fitted, seed: int) -> Simulated:
        """One simulation at each draw. The result has no latents."""

    @abstractmethod
    def with_observations(self, sets: list[Arrays]) -> list[Any]:
        """A target for each set of values of the observed variables. All other uses of the data stay."""

    def masks(self) -> Arrays:
        """By observed variable, whether each element counts in the density. Without an entry, all do."""
        return {}

    def range_warnings(self) -> list[str]:
        """For data beyond the range that the library fixed when the model was built."""
        return []

    def parameter_coords(self) -> Mapping[str, Any]:
        """The labels along each dim that a parameter has."""
        return {}
