"""Puts draws that the client holds on the server, for as long as it takes to compute something at them."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError, PreconditionError
from mixwell.modeling.graph import Graph
from mixwell.modeling.supports import Real
from mixwell.modeling.targets import Regression, Target, encode_target_without_probe
from mixwell.v1 import draws_pb2, target_pb2
from mixwell.wire.handles import Handle
from mixwell.wire.positions import draws_at
from mixwell.wire.transport import Transport

_SUMMARY_COLUMNS = 50_000  # in one call, which is within the limit on a model's coordinates


class MissingParametersError(PreconditionError):
    """The draws at hand do not fix a position."""


class GivenDraws(Handle):
    """Draws of `target` at constrained `values`, each (chain, draw, ...). Extra values are ignored."""

    def __init__(self, transport: Transport, target: Target, values: Mapping[str, NDArray[Any]]) -> None:
        with transport.sending() as send:
            message, _ = encode_target_without_probe("target", target, send)
            parameters = _parameter_names(target, message)
            positions = send("positions", _positions(target, parameters, values))
            reply = transport.call(draws_pb2.CreateDrawsRequest(target=message, positions=positions))
        super().__init__(transport, reply.resource.id, one_shot=True)
        self.derived = [value.name for value in reply.variables if value.name not in parameters]


@contextlib.contextmanager
def given_draws(
    transport: Transport, target: Target, values: Mapping[str, NDArray[Any]]
) -> Iterator[GivenDraws]:
    draws = GivenDraws(transport, target, values)
    try:
        yield draws
    finally:
        assert draws._finalizer
        draws._finalizer()


def summary_of(transport: Transport, values: NDArray[Any], columns: int) -> NDArray[np.float64]:
    """The server's summary of draws (chain, draw, ...). An element with no real, finite draws has a row of NaN."""
    flat = values.reshape(*values.shape[:2], math.prod(values.shape[2:]))
    table = np.full((flat.shape[2], columns), np.nan)
    usable = np.flatnonzero(np.isfinite(flat).all((0, 1)) & (flat.dtype.kind != "c"))
    for first in range(0, len(usable), _SUMMARY_COLUMNS):
        chosen, graph = usable[first : first + _SUMMARY_COLUMNS], Graph()
        graph.parameter("values", Real(chosen.shape))
        with (
            transport.sending() as send,
            draws_at(transport, send, graph._target_message(send), flat[..., chosen]) as draws_id,
        ):
            table[chosen] = transport.array(transport.call(draws_pb2.GetDrawsRequest(id=draws_id)).summary)
    return table


def _parameter_names(target: Target, message: target_pb2.Target) -> list[str]:
    if message.HasField("graph"):
        return [node.name for node in message.graph.nodes if node.op == "parameter"]
    if isinstance(target, Regression):
        return ["beta", "sigma"] if target.family == "normal" else ["beta"]
    return ["x"]


def _positions(target: Target, parameters: list[str], values: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """Unconstrained, (chain, draw, dim)."""
    if missing := [name for name in parameters if name not in values]:
        raise MissingParametersError(
            f"this needs the draws of every parameter of the target, and the result has none of {missing}; "
            "sample again with those among variables=, or pass a target with the same parameters"
        )
    sizes = values[parameters[0]].shape[:2]
    pooled = {name: values[name].reshape(math.prod(sizes), *values[name].shape[2:]) for name in parameters}
    try:
        positions = np.asarray(target._unconstrain(pooled))
    except InvalidArgumentError as error:
        cause = str(error).partition(";")[0].replace("init[", "draws[")
        raise InvalidArgumentError(
            f"the draws do not fit the target: {cause}. Its parameters need the shapes and supports that "
            'were sampled; if float32 has rounded a draw onto a bound, sample with precision="float64"'
        ) from None
    return positions.reshape(*sizes, positions.shape[-1])
