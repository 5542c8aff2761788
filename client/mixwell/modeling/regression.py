"""A `Regression` as a graph, which is the form that a batch takes. Alone, the server builds it."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError
from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.supports import positive, real
from mixwell.modeling.symbolic import Inputs, SymbolicTarget, SymbolicTrace
from mixwell.modeling.targets import Regression
from mixwell.v1 import target_pb2
from mixwell.wire.arguments import as_array, as_number, as_text
from mixwell.wire.transport import Sender

_FAMILIES = ("bernoulli", "poisson", "normal")
_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True, eq=False)
class RegressionGraph(SymbolicTarget):
    regression: Regression

    def _origin(self) -> Hashable:
        return Regression, self._settings()

    def _settings(self) -> tuple[str, float, float]:
        family = as_text("family", self.regression.family) or "bernoulli"
        if family not in _FAMILIES:
            raise InvalidArgumentError(f"family is {family!r}; use one of {_FAMILIES}")
        return family, self._scale("prior_scale"), self._scale("sigma_scale")

    def _scale(self, name: str) -> float:
        if not 0 < (scale := as_number(name, getattr(self.regression, name))) < math.inf:
            raise InvalidArgumentError(f"{name} is {scale}; it must be positive and finite")
        return scale

    def _inputs(self) -> Inputs:
        x = as_array("X", self.regression.X).astype(np.float64, copy=False)
        y = as_array("y", self.regression.y).astype(np.float64, copy=False)
        if x.ndim != 2 or not x.size:
            raise InvalidArgumentError(f"X has shape {x.shape}; it must be (rows, columns), and not empty")
        if y.shape != x.shape[:1]:
            raise InvalidArgumentError(
                f"y has shape {y.shape}; it must be ({len(x)},), one for each row of X"
            )
        for name, array in ("X", x), ("y", y):
            _require(np.isfinite(array), name, array, "drop or fill values that are not finite")
        if (family := self._settings()[0]) == "bernoulli":
            _require((y == 0) | (y == 1), "y", y, "the bernoulli family needs 0 or 1")
        elif family == "poisson":
            _require(
                (y >= 0) & (y == np.floor(y)), "y", y, "the poisson family needs whole numbers, at least 0"
            )
        return {"X": x, "y": y}

    def _symbolic_trace(self, inputs: Inputs) -> SymbolicTrace:
        family, prior_scale, sigma_scale = self._settings()
        graph = Graph()
        x, y = graph.data("X", inputs["X"]), graph.data("y", inputs["y"])
        beta = graph.parameter("beta", real(x.shape[1]))
        predictor = x @ beta
        if family == "bernoulli":
            likelihood = y * predictor - predictor.softplus()
        elif family == "poisson":
            likelihood = y * predictor - predictor.exp() - (y + 1).apply("lgamma")
        else:
            sigma = graph.parameter("sigma", positive())
            likelihood = _normal(y - predictor, sigma)
            graph.term("sigma", _normal(sigma, graph.value(np.array(sigma_scale))) + math.log(2))
        graph.term("beta", _normal(beta, graph.value(np.array(prior_scale))))
        graph.term("y", likelihood, likelihood=True)
        return SymbolicTrace(graph._message, graph._data)

    def _target_message(self, send: Sender) -> target_pb2.Target:
        return self.regression._target_message(send)

    def _unconstrain(self, values: Mapping[str, Any]) -> Any:
        return self.regression._unconstrain(values)


def _normal(value: Value, scale: Value) -> Value:
    standard = value / scale
    return standard * standard * -0.5 - (scale.log() + _LOG_ROOT_2PI)


def _require(valid: NDArray[np.bool_], name: str, array: NDArray[Any], remedy: str) -> None:
    if not valid.all():
        cell = np.argwhere(~valid)[0].tolist()
        raise InvalidArgumentError(f"{name}{cell} is {array[tuple(cell)]:g}; {remedy}")
