"""PyTensor's own value and gradient of a model's density, for the probe."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.gradient import NullTypeGradError
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from scipy.linalg import LinAlgWarning

from mixwell.frontends.pymc.contexts import explaining, in_python
from mixwell.frontends.pymc.operations import core_op
from mixwell.modeling.positions import Array, Shape, join, split
from mixwell.modeling.probe import Point

compile_function = functools.partial(pytensor.function, on_unused_input="ignore", allow_input_downcast=True)
_LAST = 100  # a position among PyTensor's rewrites


class Reference:
    """Compiled at the first call. It keeps copies of the constants, so the model may change before then."""

    def __init__(self, graph: FunctionGraph, terms: int, parameters: int) -> None:
        """The first `terms` outputs make up the density.

        The inputs are the parameters, then any discrete latents, and then the data.
        """
        self._graph, self._terms, self._parameters = graph, terms, parameters
        self._reporters: dict[tuple[int, ...], Callable[..., Any]] = {}
        arrays = [x for x in graph.variables if isinstance(x, pt.TensorConstant) and x.ndim]
        self._copies = [(x, pt.TensorConstant(x.type, x.data.copy())) for x in arrays if x.data.size > 1]

    def needs_user_code(self) -> bool:
        kinds = {type(op) for op in _operations(self._graph.apply_nodes)}
        foreign = any(not kind.__module__.startswith(("pytensor", "pymc")) for kind in kinds)
        return foreign or any(kind.__name__ == "FromFunctionOp" for kind in kinds)

    def constants_have_changed(self) -> bool:
        """A constant may be the user's own array, changed in place."""
        return any(_differ(x.data, copy.data) for x, copy in self._copies)

    def __call__(
        self,
        layout: dict[str, Shape],
        data: list[Any],
        deterministics: Mapping[str, int],
        position: Array,
        *latents: Array,
    ) -> Point:
        """`deterministics` has the place of each among the outputs."""
        inputs, variables = [*split(position, layout).values(), *latents, *data], {}
        # Such a warning would be about our own test points.
        quietly = warnings.catch_warnings(action="ignore", category=LinAlgWarning)
        with in_python(), quietly, explaining("the model"):
            value, *gradients = self._compiled(*inputs)
            if places := tuple(deterministics.values()):
                if places not in self._reporters:
                    self._reporters[places] = self._function([self._graph.outputs[x] for x in places])
                with contextlib.suppress(
                    Exception
                ):  # as where a matrix has no factor; nothing is compared then
                    variables = dict(
                        zip(deterministics, map(np.array, self._reporters[places](*inputs)), strict=True)
                    )
        return Point(float(value), join(gradients), variables)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        total = functools.reduce(pt.add, (term.sum() for term in self._graph.outputs[: self._terms]))
        free = self._graph.inputs[: self._parameters]
        try:
            slopes = pytensor.grad(total, free, disconnected_inputs="ignore")
        except (NotImplementedError, NullTypeGradError):
            slopes = [pt.full_like(x, np.nan) for x in free]
        return self._function([total, *slopes])

    def _function(self, outputs: list[Any]) -> Callable[..., Any]:
        free, shared = self._graph.inputs[: self._parameters], self._graph.inputs[self._parameters :]
        data = [x.type() for x in shared]
        givens = [*zip(shared, data, strict=True), *self._copies]
        mode = Mode("py", RewriteDatabaseQuery(["fast_compile", "stabilize"]))
        mode = mode.register((in2out(_in_pairs, _allowing_one_row), _LAST))
        return compile_function([*free, *data], outputs, mode, givens=givens)


def _differ(array: Any, copy: Any) -> bool:
    return bool((array != copy).nnz) if hasattr(array, "tocoo") else array.tobytes() != copy.tobytes()


@node_rewriter([pt.add, pt.mul])
def _in_pairs(_: FunctionGraph, node: Any) -> list[Any] | None:
    """PyTensor leaves a sum or product of two arrays to NumPy, but loops in Python over one of more."""
    (result,) = node.outputs
    if len(node.inputs) < 3 or not result.ndim:
        return None
    return [functools.reduce(node.op, [x.astype(result.dtype) for x in node.inputs])]


@node_rewriter(None)
def _allowing_one_row(_: FunctionGraph, node: Any) -> list[Any] | None:
    """In Python, PyTensor takes the gradient of a gather of one row for a forbidden broadcast."""
    if type(node.op).__name__ != "AdvancedIncSubtensor1":
        return None
    kind: Any = type(node.op)
    unchecked = _unchecked(kind)(set_instead_of_inc=node.op.set_instead_of_inc)
    return [unchecked(*node.inputs)]


@functools.cache
def _unchecked(kind: type) -> Any:
    namespace = {"_check_runtime_broadcasting": lambda *_: None, "__module__": kind.__module__}
    return type(kind)(f"Unchecked{kind.__name__}", (kind,), namespace)


def _operations(nodes: Iterable[Any]) -> Iterator[Any]:
    """Those of inner graphs too."""
    for node in nodes:
        yield (op := core_op(node))
        if (inner := getattr(op, "fgraph", None)) is not None:
            yield from _operations(inner.apply_nodes)
