"""A target that was traced from another library's model."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError, ModelError
from mixwell.export import Labels
from mixwell.modeling.graph import Graph, Shape
from mixwell.modeling.targets import Target
from mixwell.v1 import target_pb2
from mixwell.wire.arguments import as_array
from mixwell.wire.transport import Sender

Array = NDArray[np.float64]
_PROBE_SCALES = np.array([0.001, 0.1, 1.0])
_SHRINKS = (1.0, 0.03, 1e-3, 1e-6)
_WIDE_TRIES = 30
_FACTORISATIONS = ("cholesky", "inverse", "log_abs_det")  # their rounding grows with the condition number


@dataclass(frozen=True)
class Trace:
    graph: Graph
    layout: dict[str, Shape]  # the unconstrained shape of each parameter, in a position's order
    shapes: dict[str, Shape]  # the constrained shapes
    labels: Labels
    evaluate: Callable[[Array], tuple[float, Array]]  # the library's own value and gradient at a position
    single_precision: bool  # the library rounds some value to float32
    start: Array | None = None


class TracedModel(Target):
    """Traced when it is made, and again before any use at which its data have changed."""

    def __init__(self) -> None:
        self._fingerprint = b""
        self._refresh()

    @abstractmethod
    def _make_trace(self) -> Trace: ...

    @abstractmethod
    def _state(self) -> Iterable[Any]:
        """The arrays and names whose change calls for a new trace."""

    @abstractmethod
    def _positions(self, points: list[dict[str, Array]]) -> Array:
        """The library's unconstrained form of each set of constrained values."""

    @property
    def layout(self) -> dict[str, Shape]:
        """A position holds these arrays in order, each row-major, in the library's unconstrained form."""
        return dict(self._refresh().layout)

    def _refresh(self) -> Trace:
        digest = hashlib.blake2b()
        for entry in self._state():
            digest.update(_as_bytes(entry))
        if digest.digest() != self._fingerprint:
            trace = self._make_trace()
            self._probe = _probe(trace)
            self._trace, self._fingerprint = trace, digest.digest()
        return self._trace

    def _target_message(self, send: Sender) -> target_pb2.Target:
        trace = self._refresh()
        target = trace.graph._target_message(send)
        for name, array in self._probe.items():
            getattr(target.graph.probe, name).CopyFrom(send(name, array))
        factored = any(node.op in _FACTORISATIONS for node in target.graph.nodes)
        target.graph.probe.tolerance = 1e-3 if trace.single_precision else 1e-4 if factored else 1e-7
        if trace.start is not None:
            target.graph.start.extend(trace.start)
        return target

    def _labels(self) -> Labels:
        return self._trace.labels

    def _unconstrain(self, values: Mapping[str, Any]) -> Array:
        trace = self._refresh()
        if set(values) != set(trace.shapes):
            raise InvalidArgumentError(
                f"init has the names {list(values)}; it needs exactly {list(trace.shapes)}"
            )
        arrays = {name: as_array(f"init[{name!r}]", values[name]).astype(float) for name in trace.shapes}
        counts = set()
        for name, shape in trace.shapes.items():
            if shape not in (arrays[name].shape, arrays[name].shape[1:]):
                raise InvalidArgumentError(
                    f"init[{name!r}] has shape {arrays[name].shape}; it must be {shape}, or that for "
                    "each chain"
                )
            counts |= set() if arrays[name].shape == shape else {len(arrays[name])}
        if len(counts) > 1 or 0 in counts:
            raise InvalidArgumentError("init's values have different numbers of chains; give each the same")
        points = [
            {name: x if x.shape == trace.shapes[name] else x[chain] for name, x in arrays.items()}
            for chain in range(max(counts, default=1))
        ]
        with np.errstate(all="ignore"):
            positions = self._positions(points)
        for name, free in split(positions, trace.layout).items():
            if not np.isfinite(free).all():
                raise InvalidArgumentError(f"init[{name!r}] is not strictly inside its support; move it in")
        return positions if counts else positions[0]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {', '.join(self._trace.layout)}>"


def split(positions: Any, layout: Mapping[str, Shape]) -> dict[str, Any]:
    """Positions, with any leading axes, as unconstrained arrays by name."""
    parts, start = {}, 0
    for name, shape in layout.items():
        parts[name] = positions[..., start : start + math.prod(shape)].reshape(positions.shape[:-1] + shape)
        start += math.prod(shape)
    return parts


def join(parts: Iterable[Any]) -> Array:
    return np.concatenate([np.ravel(part) for part in parts], dtype=np.float64)


def _as_bytes(entry: Any) -> bytes:
    if isinstance(entry, np.ndarray) and entry.dtype != object:
        return repr((entry.shape, entry.dtype)).encode() + entry.tobytes()
    return repr(entry.tolist() if isinstance(entry, np.ndarray) else entry).encode()


def _probe(trace: Trace) -> dict[str, Array]:
    """What the server's compiled code must reproduce."""
    dim = sum(map(math.prod, trace.layout.values()))
    random = np.random.default_rng(0)
    offsets = random.standard_normal((len(_PROBE_SCALES), dim)) * _PROBE_SCALES[:, None]
    rows = []
    for offset in offsets:
        # Where the library overflows, the graph's simpler form may not, so a nearer point says more.
        # If the start itself has no density, chains begin further out, and the comparison must too.
        for step in [*(offset * share for share in _SHRINKS), *random.uniform(-2, 2, (_WIDE_TRIES, dim))]:
            position = step + (0.0 if trace.start is None else trace.start)
            position = position.astype(np.float32 if trace.single_precision else float).astype(float)
            value, gradient = trace.evaluate(position)
            if math.isfinite(value):
                break
        rows.append((position, value, gradient))
    positions, values, gradients = (np.array(column) for column in zip(*rows, strict=True))
    for name, array in (trace.labels.constant | trace.labels.observed).items():
        if not np.isfinite(values).any() and array.dtype.kind == "f" and np.isnan(array).any():
            raise ModelError(
                f"the density is not finite, and {name}{np.argwhere(np.isnan(array))[0].tolist()} is NaN; "
                "drop or fill the missing values"
            )
    return {"positions": positions, "values": values, "gradients": gradients}
