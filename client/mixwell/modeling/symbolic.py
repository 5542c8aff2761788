"""What a batch needs of a target: a graph in which the user's data are named nodes, never looked at.

An ordinary trace computes whatever depends on data alone, so it holds for one data set only.
"""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from mixwell.export import Labels
from mixwell.modeling.positions import Array
from mixwell.modeling.probe import Probe
from mixwell.modeling.targets import Target
from mixwell.v1 import graph_pb2

# By name. A NumPy array is data. Anything else, such as a number of groups, is a setting, which may
# decide the graph's structure.
Inputs = Mapping[str, Any]


@dataclass(frozen=True)
class SymbolicTrace:
    message: graph_pb2.Graph  # without its data
    arrays: Mapping[str, NDArray[Any]]  # of its data nodes. Those that are named as inputs are placeholders.
    # For a library that names axes: the labels of a data set, where they follow from its inputs alone.
    labels: Callable[[Inputs], Labels] | None = None
    # Inputs that serve as indices. If one is negative, only the ordinary trace can warn of it.
    indices: frozenset[str] = frozenset()


@dataclass(frozen=True)
class OwnCheck:
    """From the ordinary trace of one data set."""

    get_probe: Callable[[], Probe | None] | None  # None if there is no library to ask
    data_are_valid: bool = True  # False if the data alone fail one of the library's checks


class SymbolicTarget(Target):
    """A target that can share its graph with others of the same origin."""

    @abstractmethod
    def _origin(self) -> Hashable:
        """Equal for targets that differ only in their inputs."""

    @abstractmethod
    def _inputs(self) -> Inputs:
        """Cheap, and may refuse the data. Always the same names in the same order."""

    @abstractmethod
    def _symbolic_trace(self, inputs: Inputs) -> SymbolicTrace:
        """Of arrays with these shapes and dtypes. Raises a MixwellError if the model needs their values."""

    def _own_check(self) -> OwnCheck:
        """Raises a MixwellError if the library refuses this target's data."""
        return OwnCheck(None)

    def _start(self) -> Array | None:
        """The position around which chains start, if the library has one."""
        return None

    def _may_branch_on_lengths(self, given_as_number: bool) -> bool:
        """Whether traces at two row counts say nothing of the counts between them.

        `given_as_number` is whether a setting holds the row count.
        """
        return False

    def _is_outdated(self) -> bool:
        """Whether its data have changed since it was last traced."""
        return False

    def _note_shared(self, trace: SymbolicTrace) -> None:
        """Called when a batch finds that `trace` has this target's structure."""
