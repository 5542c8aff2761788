"""The base of targets that are traced from another library's model, with that library's own transforms."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mixwell.errors import ModelError
from mixwell.export import Labels
from mixwell.modeling import probe
from mixwell.modeling.afterwards import NOTHING_AFTERWARDS, Afterwards
from mixwell.modeling.conditions import and_parts, conjunction, conjuncts
from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.observations import Observations, fails_on_data
from mixwell.modeling.positions import Array, Shape, from_init
from mixwell.modeling.symbolic import OwnCheck, SymbolicTarget, SymbolicTrace
from mixwell.modeling.targets import PendingProbe
from mixwell.modeling.tensors import Tensor, inputs_of, lift, literal, reads
from mixwell.progress import waiting
from mixwell.v1 import draws_pb2, graph_pb2, target_pb2
from mixwell.wire.positions import draws_at
from mixwell.wire.transport import Sender, Transport

_FACTORISATIONS = (
    "cholesky",
    "inverse",
    "log_abs_det",
    "eigenvalues",
    "orthogonal_factor",
    "matrix_exp",
    "discrete_lyapunov",
)
_NAMED_ARRAYS = 5
_DEPTH = 8  # how many nodes deep a term is searched for checks
_KEEPS_MINUS_INFINITY = ("add", "sum", "broadcast", "reshape")


@dataclass(frozen=True)
class Trace:
    graph: Graph
    layout: dict[str, Shape]  # the unconstrained shape of each parameter, in a position's order
    shapes: dict[str, Shape]  # the constrained shapes
    labels: Labels
    evaluate: probe.Evaluate
    single_precision: bool  # the library rounds some value to float32
    start: Array | None = None
    probe_can_wait: bool = (
        True  # `evaluate` runs none of the user's code, and reads only copies of their data
    )
    summed: Sequence[str] = ()  # the discrete latents that `evaluate` takes after a position
    afterwards: Afterwards = NOTHING_AFTERWARDS


class _LateProbe:
    """Made at the first call. With discrete latents it needs a server, which draws them at each position."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._made: list[probe.Probe | None] = []

    def __call__(self, transport: Transport | None = None) -> probe.Probe | None:
        if not self._made and (transport or not self._trace.summed):
            self._made.append(_probe_of(self._trace, transport))
        return self._made[0] if self._made else None


class TracedModel(SymbolicTarget):
    """Traced when it is made, and again before any use at which a digest of its data has changed.

    One that `with_data` made, or that was unpickled, is first traced when it is used.
    """

    _OF_ONE_TRACE: tuple[str, ...] = ("_trace", "_get_probe", "_digest")  # left out of copies and pickles
    _digest = b""  # of the data that were last traced; empty before the first trace

    def __init__(self) -> None:
        self._refresh()

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key not in self._OF_ONE_TRACE}

    def _untraced_copy(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(self.__getstate__())
        return other

    @abstractmethod
    def _make_trace(self) -> Trace: ...

    @abstractmethod
    def _state(self) -> Iterable[Any]:
        """The arrays and names whose change calls for a new trace."""

    @abstractmethod
    def _free_values(self, values: dict[str, Array]) -> Mapping[str, Array]:
        """The library's unconstrained form of every parameter, from constrained values of some or all.

        All have a leading axis of chains.
        """

    def _named_arguments(self) -> dict[str, Array]:
        """The user's arrays that the labels leave out, for messages."""
        return {}

    @property
    def layout(self) -> dict[str, Shape]:
        """A position holds these arrays in order, each row-major, in the library's unconstrained form."""
        return dict(self._refresh().layout)

    def _refresh(self) -> Trace:
        if self._current_digest() != self._digest:
            with waiting("Tracing"):
                trace = self._trace_or_name_nan()
            get_probe = _LateProbe(trace)
            if not trace.probe_can_wait:
                get_probe()
            labels = trace.labels
            _refuse_missing_values(labels.constant | labels.observed, get_probe)
            if any(x.ndim and _has_nan(x) for x in trace.graph._data.values()):  # an unused NaN does no harm
                _refuse_missing_values(self._named_arguments(), get_probe)
            self._trace, self._get_probe, self._digest = trace, get_probe, self._current_digest()
        return self._trace

    def _current_digest(self) -> bytes:
        digest = hashlib.blake2b()
        for entry in self._state():
            digest.update(_as_bytes(entry))
        return digest.digest()

    def _trace_or_name_nan(self) -> Trace:
        try:
            return self._make_trace()
        except ModelError as error:
            # A library's own check names the distribution's parameter, and not the array that spoiled it.
            if "got invalid" not in str(error) or not (missing := _missing(self._named_arguments())):
                raise
            raise ModelError(f"{error}\nThe argument {missing}; drop or fill missing values") from error

    def _target_message(self, send: Sender) -> target_pb2.Target:
        target, pending = self._message_without_probe(send)
        return probe.with_probe(target, pending(send))

    def _message_without_probe(self, send: Sender) -> tuple[target_pb2.Target, PendingProbe]:
        trace, get_probe = self._refresh(), self._get_probe
        target = trace.graph._target_message(send)
        if trace.start is not None:
            target.graph.start.extend(trace.start)
        return target, lambda send: probe.encode_probe(get_probe(send.transport), send)

    def _labels(self) -> Labels:
        return (self._trace if self._digest else self._refresh()).labels

    def _afterwards(self) -> Afterwards:
        return self._trace.afterwards if self._digest else NOTHING_AFTERWARDS

    def _is_outdated(self) -> bool:
        return bool(self._digest) and self._digest != self._current_digest()

    def _note_shared(self, trace: SymbolicTrace) -> None:
        if self._is_outdated():
            self._digest = b""  # its labels are those of earlier data

    def _own_check(self) -> OwnCheck:
        graph = self._refresh().graph
        return OwnCheck(self._get_probe, not fails_on_data(graph))

    def _unconstrain(self, values: Mapping[str, Any]) -> Array:
        return from_init(values, self._refresh().shapes, self._free_values)

    def __repr__(self) -> str:
        if not self._digest:
            return f"<{type(self).__name__}, not yet traced>"
        return f"<{type(self).__name__} of {', '.join(self._trace.layout)}>"


def _as_bytes(entry: Any) -> bytes:
    if isinstance(entry, np.ndarray) and entry.dtype != object:
        return repr((entry.shape, entry.dtype)).encode() + entry.tobytes()
    return repr(entry.tolist() if isinstance(entry, np.ndarray) else entry).encode()


def _probe_of(trace: Trace, transport: Transport | None) -> probe.Probe | None:
    factored = any(node.op in _FACTORISATIONS for node in trace.graph._message.nodes)
    tolerance = probe.ROUNDED if factored else probe.EXACT
    tolerance = probe.SINGLE_PRECISION if trace.single_precision else tolerance
    start = np.zeros(sum(map(math.prod, trace.layout.values()))) if trace.start is None else trace.start

    def draw(positions: Array) -> list[Array]:
        if not trace.summed or transport is None:
            return []
        with transport.sending() as send:
            message = trace.graph._target_message(send)
            with draws_at(transport, send, message, positions[None]) as draws_id:
                reply = transport.call(draws_pb2.ReadDrawsRequest(id=draws_id, variables=trace.summed))
                return [x[0].astype(np.int64) for x in transport.arrays(reply.variables).values()]

    evaluate = probe.with_checked_slopes(trace.evaluate, trace.graph._message)
    return probe.make_probe(evaluate, start, np.random.default_rng(0), tolerance, draw=draw)


def _has_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def _missing(arrays: Mapping[str, Array]) -> str | None:
    """A clause that names the first NaN of each array, since any of them may be the cause."""
    cells = [f"{name}{np.argwhere(np.isnan(x))[0].tolist()}" for name, x in arrays.items() if _has_nan(x)]
    return ", as is ".join([f"{cells[0]} is NaN", *cells[1:_NAMED_ARRAYS]]) if cells else None


def _refuse_missing_values(arrays: Mapping[str, Array], get_probe: Callable[[], probe.Probe | None]) -> None:
    """If they leave the model no density at any point. Only data that hold NaN need the probe this early."""
    if (missing := _missing(arrays)) and (made := get_probe()) and not np.isfinite(made.values).any():
        raise ModelError(f"the density is not finite, and {missing}; drop or fill the missing values")


def add_term(
    graph: Graph, name: str, term: Tensor, role: graph_pb2.TermRole, observed: Observations | None = None
) -> None:
    """PyMC and NumPyro wrap a density in `where(valid, density, -inf)`. Those checks become requirements,
    which cost nothing in the loop over rows, and let a failure be reported by name."""
    conditions: list[Value] = []
    value = _unchecked(lift(graph, term), conditions, _DEPTH)
    graph._message.terms.add(name=name, node=value.node, role=role)
    for condition in conditions:
        failed = observed and observed.failed_check(condition)
        graph.require(failed or f"a check on the parameters or the value of {name}", condition)


def _unchecked(x: Value, conditions: list[Value], depth: int) -> Value:
    node = x.graph.definition(x)
    if not depth or not x.size or node.op not in ("where", *_KEEPS_MINUS_INFINITY):
        return x
    inputs = inputs_of(x)
    if node.op != "where":
        inputs = [_unchecked(source, conditions, depth - 1) for source in inputs]
        return x.graph.node(node.op, inputs, node.attributes, x.shape)
    condition, chosen, otherwise = inputs
    if literal(chosen) == -math.inf:
        condition, chosen = condition.apply("logical_not"), otherwise
    elif literal(otherwise) != -math.inf:
        return x
    # Such a check rules out values of discrete latents, and guards the density there.
    chosen_by_latents: list[Value] = []
    for part in and_parts(condition) if reads(condition, "latent") else [condition]:
        stays = reads(part, "latent") and (part.size > 1 or sum(each.size for each in conjuncts(part)) == 1)
        (chosen_by_latents if stays else conditions).append(part)
    value = _unchecked(chosen, conditions, depth - 1)
    if chosen_by_latents:
        value = conjunction(chosen_by_latents).where(value, -math.inf)
    return value.broadcast(x.shape)
