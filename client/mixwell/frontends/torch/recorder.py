"""Watches torch run, and records each operation that depends on a parameter.

Stock tracers freeze a value without a word when Python reads it. Here every such read is refused,
and the refusal stands even if the user's code catches it.
"""

# ruff: noqa: SIM905 (lists of names read better as words)

import itertools
import os
import sys
import traceback
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from mixwell.errors import MixwellError
from mixwell.frontends.torch import arithmetic, rearranging
from mixwell.frontends.torch.inputs import DataFlow
from mixwell.frontends.torch.memory import Memory
from mixwell.frontends.torch.rearranging import get_item, is_scalar_index, set_item
from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.refusals import Frames, Place, Unsupported, user_line

_TORCH = os.path.dirname(torch.__file__) + os.sep
_SHAPE_ONLY = "zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full".split()
_BRANCH = "uses a parameter's value to choose a branch; compute both sides and choose with torch.where"
_NUMBER = (
    "takes a Python number from a parameter; keep it a tensor, with torch's functions in place of math's"
)
_ARRAY = "takes a parameter out of torch; use torch's functions in place of NumPy's"
_READS = {
    "__bool__": _BRANCH,
    **dict.fromkeys(["is_nonzero", "equal", "allclose", "__contains__"], _BRANCH),
    **dict.fromkeys(["item", "tolist", "__float__", "__int__", "__index__", "__complex__"], _NUMBER),
    **dict.fromkeys(["numpy", "__array__", "__dlpack__", "__reduce_ex__", "apply_", "map_"], _ARRAY),
}
_UNKNOWN = "it is not among the supported operations; write it with those in docs/models.md"
_IN_SCAN = " (in a scan's step, so are the carry and the entries of xs)"
_IN_FLOW = " (in a flow, the time and the state count as parameters)"
_BUILDERS = {"tensor", "as_tensor", "asarray", "new_tensor"}


def locate(frames: Frames) -> Place:
    return user_line(frames, (_TORCH,))


def here() -> Place:
    """The user's line that is running."""
    return locate((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))


def _called_from(module: ModuleType) -> bool:
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 4)
    return any(frame.f_globals is vars(module) for frame, _ in frames)


class Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.memory = Memory(graph)
        self.flow = DataFlow()
        self.refusal: MixwellError | None = None
        self.requirements: dict[int, tuple[str, Value]] = {}  # each name and condition, by its node
        self.rounded = False  # some value passed through less than float64
        self.factored = False  # a matrix was factored, which magnifies rounding by its condition number
        self.open_scans = 0
        self.open_flows = 0  # of differential equations
        self.detached = False  # autograd will not see every dependence

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first call imports torch._dynamo, which takes seconds

    @property
    def indices_vary(self) -> bool:
        """Whether an index may be a value of the graph."""
        return bool(self.open_scans or self.open_flows) or self.graph.symbolic

    def refuse(self, problem: str) -> NoReturn:
        note = _IN_FLOW if self.open_flows else _IN_SCAN if self.open_scans else ""
        self.refusal = self.refusal or here().error(problem + note)
        raise self.refusal

    def value(self, operand: Any) -> Value:
        if not isinstance(operand, torch.Tensor):
            return self.graph.value(operand)
        if self.memory.is_unusable(operand):
            raise Unsupported("it uses indices that depend on a parameter; choose with torch.where instead")
        if operand.is_complex() or operand.layout != torch.strided:
            raise Unsupported("use dense, real tensors")
        return self.memory.read(operand)

    def stand_in(self, example: torch.Tensor, value: Value) -> torch.Tensor:
        """A new tensor that stands for `value`, filled with the example's numbers."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            tensor = example.expand(value.shape).clone(memory_format=torch.contiguous_format)
            self.memory.define(tensor, value)
            self.flow.follow([example], [tensor])
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            if torch.Tag.nondeterministic_seeded in func.tags:
                self.refuse(f"draws random numbers ({name}); pass them in as data, or draw them afterwards")
            operands = tree_leaves((args, kwargs))
            only_relabels = torch.Tag.inplace_view in func.tags and name[:-1] in rearranging.RULES
            if name in _SHAPE_ONLY or only_relabels:
                return func(*args, **kwargs)
            constants = [operand for operand in operands if not self.memory.varies(operand)]
            if len(constants) == len(operands):
                result = func(*args, **kwargs)
            else:
                result = self._record_or_refuse(func, name, args, kwargs)
                self.flow.note_indices(name, operands)
                self.flow.inspect(self.graph.source, name, constants, result)
            self.flow.follow(operands, tree_leaves(result))
            return result

    def _record_or_refuse(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "_local_scalar_dense":
            self.refuse(_NUMBER)
        self.graph.source = here().name
        self.detached |= name == "detach" or not torch.is_grad_enabled()
        try:
            return self._record(func, name, args, kwargs)
        except Unsupported as remedy:
            self.refuse(f"cannot compile torch's `{name}` here: {remedy}")
        except MixwellError as error:
            self.refusal = self.refusal or error
            raise

    def _record(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "_is_all_true":
            self._require(self.value(args[0]))
            return torch.ones((), dtype=torch.bool)
        if name == "_linalg_check_errors":
            return None  # the density is zero where a factorisation fails
        self.factored |= name in arithmetic.LINEAR_ALGEBRA
        in_place = name.endswith("_")
        written = args[0] if in_place else kwargs.get("out")
        if func.is_view and not (self.memory.is_known_view(args[0]) and name in rearranging.RULES):
            result = func(*args, **kwargs)  # read from the storage's buffer, if it is ever used
            if any(leaf.dtype != args[0].dtype for leaf in tree_leaves(result)):
                raise Unsupported("convert with .to(dtype)")
            return result
        settings = {key: setting for key, setting in kwargs.items() if key != "out"}
        if in_place:
            # Run it on a copy first: torch's own errors come first, and the rule sees the old contents.
            result = func(args[0].clone(), *args[1:], **kwargs)
        elif func._schema.is_mutable:
            if not isinstance(written, torch.Tensor):
                raise Unsupported("use the form that returns its result")
            result = func(*args, **settings, out=written.clone())
        else:
            result = func(*args, **kwargs)
        results = tree_leaves(result)
        if not all(isinstance(tensor, torch.Tensor) for tensor in results):
            self.refuse(_BRANCH)
        if any(tensor.is_complex() for tensor in results):
            raise Unsupported("use real tensors")
        if not any(tensor.numel() for tensor in results) and torch.Tag.dynamic_output_shape not in func.tags:
            return func(*args, **kwargs)
        values = self._values(name.removesuffix("_"), args, settings, result)
        if written is not None:
            result = func(*args, **kwargs)
            results = [written]
        values = values if isinstance(values, tuple | list) else [values]
        for tensor, value in zip(results, values, strict=True):
            if value is None:
                self.memory.mark_unusable(tensor)
                continue
            self.rounded |= tensor.is_floating_point() and tensor.dtype != torch.float64
            value = value.reshape(tensor.shape) if value.size == tensor.numel() else value
            (self.memory.define if written is None else self.memory.write)(tensor, value)
        return result

    def _values(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if name in rearranging.RULES:
            call = rearranging.Call(
                self.graph, self.memory, self.value, result, self.indices_vary, bool(self.open_flows)
            )
            return rearranging.RULES[name](call, *args, **kwargs)
        logical = isinstance(result, torch.Tensor) and result.dtype == torch.bool
        rule = arithmetic.RULES.get("logical_or" if logical and name == "add" else name)
        rule = rule or (arithmetic.BITWISE.get(name) if logical else None)
        if rule is None:
            raise Unsupported(_UNKNOWN)

        def converted(operand: Any) -> Any:
            return self.value(operand) if isinstance(operand, torch.Tensor) else operand

        return rule(*map(converted, args), **{key: converted(setting) for key, setting in kwargs.items()})

    def _require(self, condition: Value) -> None:
        """A distribution's argument check becomes part of the support."""
        node = self.graph.definition(condition)
        # x == x only rules out NaN, which the density shows by itself.
        if not (node.op == "equal" and node.inputs[0] == node.inputs[1]):
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            owners = (frame.f_locals.get("self") for frame in frames)
            owner = next((o for o in owners if isinstance(o, torch.distributions.Distribution)), None)
            name = f"the check of {type(owner).__name__}'s arguments" if owner else "a check of the data"
            self.requirements.setdefault(condition.node, (name, condition))


class ReadGuard(TorchFunctionMode):
    """Refuses the ways to read a tensor that bypass the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, varies = kwargs or {}, getattr(func, "__name__", ""), self._recorder.memory.varies
        if name in ("__repr__", "__format__"):
            with _disable_current_modes():
                return func(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and self._recorder.indices_vary:
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(varies(x) and is_scalar_index(x) for x in key):
                return (get_item if name == "__getitem__" else set_item)(args[0], key, *args[2:])
        if name == "one_hot" and self._recorder.indices_vary and any(map(varies, args)):
            return self._one_hot(*args, **kwargs)
        if name in _READS and any(map(varies, args)):
            # torch's check of a covariance branches on its symmetry, which parameters' values do not change.
            if name == "__bool__" and _called_from(torch.distributions.constraints):
                with _disable_current_modes():
                    return func(*args)
            if name == "__bool__" and _called_from(torch.distributions.geometric):
                return bool(args[0]._is_all_true())  # its one branch is a check of its argument
            self._recorder.refuse(_READS[name])
        if name in _BUILDERS:
            listed = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
            if any(map(varies, tree_leaves(listed))):
                self._recorder.refuse("makes a tensor from a list of parameters; build it with torch.stack")
        return func(*args, **kwargs)

    def _one_hot(self, labels: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
        """torch's own reads the labels as Python numbers."""
        if num_classes < 0:
            self._recorder.refuse("takes the number of classes from the labels; give one_hot num_classes")
        if self._recorder.graph.symbolic:  # torch's own refuses a label that is out of range
            ((labels >= 0) & (labels < num_classes))._is_all_true()
        return (labels[..., None] == torch.arange(num_classes)).long()
