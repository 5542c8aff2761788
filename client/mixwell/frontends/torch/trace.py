"""From a Model's functions to its graph and its probe."""

import contextlib
import functools
import inspect
import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from mixwell.errors import MixwellError, ModelError
from mixwell.frontends.torch.inputs import Promotion, data_tensors
from mixwell.frontends.torch.recorder import ReadGuard, Recorder, locate
from mixwell.modeling.graph import Graph, symbolic_graph
from mixwell.modeling.positions import Array, split
from mixwell.modeling.probe import EXACT, ROUNDED, Evaluate, Probe, make_probe, with_checked_slopes
from mixwell.modeling.refusals import FROM_ZERO, refusing
from mixwell.modeling.supports import Support
from mixwell.modeling.symbolic import SymbolicTrace

Function = Callable[..., Any]
Supports = Mapping[str, Support]
_default_dtype_lock = threading.RLock()


class _TorchOps:
    """What `Support.constrain` needs, for tensors."""

    def value(self, operand: Any) -> torch.Tensor:
        return torch.as_tensor(operand)

    def apply(self, op: str, *operands: Any) -> torch.Tensor:
        assert op == "softplus"
        return torch.logaddexp(operands[0], torch.zeros(()))

    def concat(self, pieces: list[Any], axis: int) -> torch.Tensor:
        return torch.cat(pieces, axis)


def trace(
    log_prob: Function, params: Supports, inputs: Mapping[str, Any] | None, derived: Function | None
) -> tuple[Graph, Probe | None]:
    data, random = data_tensors(inputs, log_prob, derived), np.random.default_rng(0)
    recorder = Recorder(graph := Graph())
    with _float64():
        evaluate, tolerance = _record_model(recorder, log_prob, params, data, derived, random)
        with _explaining(data, recorder):
            probe = make_probe(
                with_checked_slopes(evaluate, graph._message),
                np.zeros(_dim(params)),
                random,
                tolerance,
                retry=False,
            )
    if not probe:
        graph.warn(
            "torch could not factor a matrix of the model at any test point, so the compiled density was not "
            "compared with the function. Add a small constant to the matrix's diagonal."
        )
    return graph, probe


def symbolic_trace(
    log_prob: Function, params: Supports, inputs: Mapping[str, Any], derived: Function | None
) -> SymbolicTrace:
    """Data are recorded as parameters are, so a function that reads their values is refused."""
    data, recorder = data_tensors(inputs, log_prob, derived), Recorder(symbolic_graph())
    with _float64():
        _record_model(recorder, log_prob, params, data, derived, np.random.default_rng(0))
    return SymbolicTrace(
        recorder.graph._message, recorder.graph._data, indices=frozenset(recorder.flow.indices)
    )


def _dim(params: Supports) -> int:
    return sum(math.prod(support.free_shape) for support in params.values())


def _record_model(
    recorder: Recorder,
    log_prob: Function,
    params: Supports,
    data: dict[str, Any],
    derived: Function | None,
    random: np.random.Generator,
) -> tuple[Evaluate, float]:
    """Fills the recorder's graph. Returns the user's own density for the probe, and its tolerance."""
    graph = recorder.graph
    values = {name: graph.parameter(name, support) for name, support in params.items()}
    if graph.symbolic:
        values |= {name: graph.data(name, x) for name, x in data.items() if isinstance(x, torch.Tensor)}
    example = torch.from_numpy(0.3 * random.standard_normal(_dim(params)))  # where the functions run

    def record(function: Function) -> Any:
        arguments = _cloned(constrain(params, example)[0] | data)
        for name, tensor in arguments.items():
            if name in values:
                recorder.memory.define(tensor, values[name])
            if name in data and isinstance(tensor, torch.Tensor):
                recorder.memory.name(name, tensor)
                recorder.flow.add(name, tensor)
        with _explaining(data, recorder), ReadGuard(recorder), recorder:
            return _call(function, arguments)

    terms = _terms(record(log_prob))
    with _explaining(data, recorder):
        for name, term in terms.items():
            observed = name in data or recorder.flow.origin(term) is not None
            pointwise = term.ndim > 0 or getattr(data.get(name), "ndim", None) == 0
            likelihood = observed and pointwise and name not in (*params, "log_prob")
            graph.term(name, recorder.value(term), likelihood)
    for name, condition in recorder.requirements.values():
        graph.require(name, condition)
    # What `derived` does must not loosen the probe.
    evaluate = functools.partial(_evaluate, log_prob, params, data, recorder.detached)
    tolerance = ROUNDED if recorder.rounded or recorder.factored else EXACT
    reported = record(derived) if derived else {}
    if not isinstance(reported, Mapping) or set(reported) & set(params):
        raise ModelError("derived must return a dict of tensors, with names that no parameter has")
    with _explaining(data, recorder):
        for name, tensor in reported.items():
            graph.derived(name, recorder.value(tensor))
    for warning in dict.fromkeys(recorder.flow.warnings):  # in order, each once
        graph.warn(warning)
    return evaluate, tolerance


@contextlib.contextmanager
def _float64() -> Iterator[None]:
    """Constants that the user's code makes must not round to float32. The default is process-wide."""
    with _default_dtype_lock, torch.inference_mode(False), torch.enable_grad():
        previous = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(previous)


@contextlib.contextmanager
def _explaining(data: dict[str, Any], recorder: Recorder) -> Iterator[None]:
    """The recorder's refusal stands, whether the user's code caught it or raised something else."""
    try:
        with refusing(locate, functools.partial(_explain, data)):
            yield
    except MixwellError:
        if not recorder.refusal:
            raise
    if recorder.refusal:
        raise recorder.refusal


def _explain(data: dict[str, Any], error: Exception) -> str:
    problem = str(error).partition(", but found invalid values")[0][:600]
    if "out of bounds" in problem or "out of range" in problem:
        problem += f". {FROM_ZERO}"
    elif re.search("dtype|scalar type|bool tensor|can't be cast", problem):
        problem += ". Convert the integer, bool or float32 tensor with .double()"
    for name, tensor in data.items():
        if isinstance(error, ValueError) and isinstance(tensor, torch.Tensor) and tensor.isnan().any():
            problem += f". The input {name}{tensor.isnan().nonzero()[0].tolist()} is NaN: drop or fill it"
    return problem


def _cloned(data: dict[str, Any]) -> dict[str, Any]:
    """The user's code may write to its arguments."""
    return {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in data.items()}


def _call(function: Function, arguments: dict[str, Any]) -> Any:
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


def constrain(params: Supports, position: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Each parameter's value, and the log Jacobian."""
    values, total = {}, torch.zeros(())
    for name, free in split(position, {name: x.free_shape for name, x in params.items()}).items():
        values[name], log_jacobian = params[name].constrain(free, _TorchOps())
        total = total if log_jacobian is None else total + log_jacobian.sum()
    return values, total


def _evaluate(
    log_prob: Function, params: Supports, data: dict[str, Any], detached: bool, point: Array
) -> Point | None:
    """The user's own value and gradient. A failed argument check is a density of zero.

    Leaves out a point where torch cannot factor a matrix: near the boundary, rounding decides who can.
    """

    def log_density(position: torch.Tensor) -> torch.Tensor:
        values, log_jacobian = constrain(params, position)
        terms = _terms(_call(log_prob, _cloned(values | data)))
        return log_jacobian + sum(term.sum() for term in terms.values())

    unknown = np.full_like(point, math.nan)
    try:
        # Autograd refuses some in-place writes that are sound in the graph.
        with contextlib.suppress(RuntimeError):
            total = log_density(position := torch.tensor(point, requires_grad=True))
            return Point(
                total.item(), unknown if detached else torch.autograd.grad(total, position)[0].numpy()
            )
        return Point(log_density(torch.tensor(point)).item(), unknown)
    except torch.linalg.LinAlgError:
        return None
    except ValueError as error:
        return None if "PositiveDefinite" in str(error) else Point(-math.inf, unknown)
