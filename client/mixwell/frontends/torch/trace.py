"""From a Model to its graph, and to figures that the compiled graph must reproduce."""

import contextlib
import inspect
import math
import re
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mixwell.errors import MixwellError, ModelError
from mixwell.frontends import Model
from mixwell.frontends.torch.arithmetic import Unsupported
from mixwell.frontends.torch.inputs import Promotion, data_tensors
from mixwell.frontends.torch.recorder import ReadGuard, Recorder, located, user_line
from mixwell.modeling.graph import Graph

_PROBE_SCALES = (0.001, 0.1, 1.0)
_default_dtype = threading.RLock()


@dataclass(frozen=True)
class Probe:
    positions: torch.Tensor
    values: torch.Tensor
    gradients: torch.Tensor
    tolerance: float


class _TorchOps:
    """What `Support.constrain` needs, for tensors."""

    def value(self, operand: Any) -> torch.Tensor:
        return torch.as_tensor(operand)

    def apply(self, op: str, *operands: Any) -> torch.Tensor:
        assert op == "softplus"
        return torch.logaddexp(operands[0], torch.zeros(()))

    def concat(self, pieces: list[Any], axis: int) -> torch.Tensor:
        return torch.cat(pieces, axis)


def trace(model: Model) -> tuple[Graph, Probe | None]:
    data = data_tensors(model)
    graph = Graph()
    values = {name: graph.parameter(name, support) for name, support in model.params.items()}
    dim = sum(math.prod(support.free_shape) for support in model.params.values())
    points = torch.from_numpy(np.random.default_rng(0).standard_normal((1 + len(_PROBE_SCALES), dim)))
    recorder = Recorder(graph)

    def record(function: Callable[..., Any]) -> Any:
        arguments = {name: tensor.clone() for name, tensor in _constrain(model, 0.3 * points[0])[0].items()}
        for name, tensor in arguments.items():
            recorder.memory.define(tensor, values[name])
        for name, tensor in _copies(data).items():
            arguments[name] = tensor
            if isinstance(tensor, torch.Tensor):
                recorder.memory.name(name, tensor)
                recorder.flow.add(name, tensor)
        with _explaining(data, recorder), ReadGuard(recorder), recorder:
            return _call(function, arguments)

    with _float64():
        terms = _terms(record(model.log_prob))
        with _explaining(data, recorder):
            for name, term in terms.items():
                observed = name in data or recorder.flow.origin(term) is not None
                pointwise = term.ndim > 0 or getattr(data.get(name), "ndim", None) == 0
                likelihood = observed and pointwise and name not in (*model.params, "log_prob")
                graph.term(name, recorder.value(term), likelihood)
        for name, condition in recorder.requirements.values():
            graph.require(name, condition)
        exact_gradients, tolerance = (
            not recorder.detached,
            1e-4 if recorder.rounded or recorder.factored else 1e-7,
        )
        if model.derived:
            derived = record(model.derived)
            if not isinstance(derived, Mapping) or set(derived) & set(model.params):
                raise ModelError("derived must return a dict of tensors, with names that no parameter has")
            with _explaining(data, recorder):
                for name, tensor in derived.items():
                    graph.derived(name, recorder.value(tensor))
        positions = points[1:] * torch.tensor(_PROBE_SCALES)[:, None]
        with _explaining(data, recorder):
            rows = _probe(model, data, positions)
    for warning in recorder.flow.warnings:
        graph.warn(warning)
    if not rows:
        graph.warn(
            "torch could not factor a matrix of the model at any test point, so the compiled density was not "
            "compared with the function. Add a small constant to the matrix's diagonal."
        )
        return graph, None
    positions, probed, slopes = map(torch.stack, zip(*rows, strict=True))
    return graph, Probe(positions, probed, slopes if exact_gradients else slopes * math.nan, tolerance)


def _probe(model: Model, data: dict[str, Any], positions: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """Leaves out points where torch cannot factor a matrix: at the edge, rounding decides who can."""
    rows: list[tuple[torch.Tensor, ...]] = []
    for point in positions:
        with contextlib.suppress(torch.linalg.LinAlgError):
            rows.append((point, *_evaluate(model, data, point)))
    return rows


@contextlib.contextmanager
def _float64() -> Iterator[None]:
    """Constants that the user's code makes must not round to float32. The default is process-wide."""
    with _default_dtype, torch.inference_mode(False), torch.enable_grad():
        previous = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)


@contextlib.contextmanager
def _explaining(data: dict[str, Any], recorder: Recorder) -> Iterator[None]:
    """Turns whatever the user's code raises into a refusal with its line."""
    try:
        yield
    except MixwellError:
        raise
    except Exception as error:
        if recorder.refusal:
            raise recorder.refusal from None
        place = user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        problem = str(error).partition(", but found invalid values")[0][:600]
        problem = problem if isinstance(error, Unsupported) else f"{type(error).__name__}: {problem}"
        if "out of bounds" in problem or "out of range" in problem:
            problem += ". Indices start at 0: subtract 1 from labels that start at 1"
        elif re.search("dtype|scalar type|bool tensor|can't be cast", problem):
            problem += ". Convert the integer, bool or float32 tensor with .double()"
        for name, tensor in data.items():
            if isinstance(error, ValueError) and isinstance(tensor, torch.Tensor) and tensor.isnan().any():
                problem += f". The input {name}{tensor.isnan().nonzero()[0].tolist()} is NaN: drop or fill it"
        raise located(place, problem) from error
    if recorder.refusal:
        raise recorder.refusal


def _copies(data: dict[str, Any]) -> dict[str, Any]:
    """The user's code may write to its arguments."""
    return {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in data.items()}


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Passes only the names that the function takes."""
    accepted = inspect.signature(function).parameters
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in accepted.values()):
        arguments = {name: value for name, value in arguments.items() if name in accepted}
    with Promotion():
        return function(**arguments)


def _terms(returned: Any) -> dict[str, torch.Tensor]:
    terms = dict(returned) if isinstance(returned, Mapping) else {"log_prob": returned}
    for name, term in terms.items():
        if not isinstance(term, torch.Tensor | int | float):
            raise ModelError(
                f"log_prob returned a {type(term).__name__} for {name!r}; return a tensor, or a dict of them"
            )
    return {name: torch.as_tensor(term) for name, term in terms.items()}


def _constrain(model: Model, position: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    sizes = [math.prod(support.free_shape) for support in model.params.values()]
    values, total = {}, torch.zeros(())
    for (name, support), free in zip(model.params.items(), position.split(sizes), strict=True):
        values[name], log_jacobian = support.constrain(free.reshape(support.free_shape), _TorchOps())
        total = total if log_jacobian is None else total + log_jacobian.sum()
    return values, total


def _evaluate(model: Model, data: dict[str, Any], point: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The user's own value and gradient. A failed argument check is a density of zero."""

    def log_density(position: torch.Tensor) -> torch.Tensor:
        values, log_jacobian = _constrain(model, position)
        terms = _terms(_call(model.log_prob, _copies(values | data)))
        return log_jacobian + sum(term.sum() for term in terms.values())

    unknown = torch.full_like(point, math.nan)
    try:
        # Autograd refuses some in-place writes that are sound in the graph.
        with contextlib.suppress(RuntimeError):
            total = log_density(position := point.clone().requires_grad_())
            return total.detach(), torch.autograd.grad(total, position)[0]
        return log_density(point).detach(), unknown
    except ValueError as error:
        if "PositiveDefinite" in str(error):
            raise torch.linalg.LinAlgError from None
        return torch.tensor(-math.inf), unknown
