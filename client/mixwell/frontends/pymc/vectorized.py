"""Rewrites a random graph so that one call makes many independent draws, along a new first axis.

PyTensor's `vectorize_graph` would make one draw of a variable whose parameters do not vary, and share it.
"""

from collections.abc import Mapping
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import io_toposort
from pytensor.scalar.math import Softplus
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type_other import NoneTypeT


def vectorized(outputs: list[Any], given: Mapping[Any, Any], count: Any) -> tuple[list[Any], list[Any]]:
    """The new outputs, and the generators that they take as inputs: one for each random operation.

    `given` replaces variables by ones with the new axis, of length `count`. A graph that cannot be
    rewritten, such as one with a random loop, raises.
    """
    generators: list[Any] = []
    results = _rewritten(outputs, dict(given), count, generators)
    return [_with_axis(old, new, count) for old, new in zip(outputs, results, strict=True)], generators


def _rewritten(outputs: list[Any], known: dict[Any, Any], count: Any, generators: list[Any]) -> list[Any]:
    for node in io_toposort(list(known), outputs):
        inputs = [known.get(x, x) for x in node.inputs]
        for old, new in zip(node.outputs, _node_outputs(node, inputs, count, generators), strict=True):
            known.setdefault(old, new)
    return [known.get(x, x) for x in outputs]


def _node_outputs(node: Any, inputs: list[Any], count: Any, generators: list[Any]) -> list[Any]:
    op = node.op
    if isinstance(op, RandomVariable):
        generators.append(generator := inputs[0].type())
        return _many_draws(node, [generator, *inputs[1:]], count)
    if isinstance(op, OpFromGraph):
        return _rewritten(
            op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)), count, generators
        )
    if any(isinstance(x.type, RandomType) for x in inputs):
        raise NotImplementedError(f"{op} draws random numbers")
    if not any(map(_varies, node.inputs, inputs)):
        return node.clone_with_new_inputs(inputs, strict=False).outputs
    if isinstance(op, Shape):  # all draws have one shape
        return [
            pt.as_tensor([inputs[0].shape[1 + axis] for axis in range(node.inputs[0].ndim)], dtype="int64")
        ]
    if isinstance(op, Shape_i):
        return [inputs[0].shape[1 + op.i]]
    if isinstance(getattr(op, "scalar_op", None), Softplus):  # PyTensor would loop over it in Python
        return [pt.maximum(inputs[0], 0) + pt.log1p(pt.exp(-abs(inputs[0])))]
    changed = {old: new for old, new in zip(node.inputs, inputs, strict=True) if new is not old}
    return vectorize_graph(node.outputs, changed)


def _many_draws(node: Any, inputs: list[Any], count: Any) -> list[Any]:
    op, (generator, size, *given) = node.op, inputs
    if _varies(node.inputs[1], size):
        raise NotImplementedError("a size is random")
    axes = op.batch_ndim(node)
    parameters = []
    for old, new, core in zip(node.inputs[2:], given, op.ndims_params, strict=True):
        new = new if _varies(old, new) else new[None]
        parameters.append(pt.expand_dims(new, tuple(range(1, 1 + axes + core - old.ndim))))
    if isinstance(size.type, NoneTypeT):
        shapes = [tuple(x.shape)[1 : 1 + axes] for x in parameters]
        lengths = [_broadcast_length([shape[axis] for shape in shapes]) for axis in range(axes)]
    else:
        lengths = [size[axis] for axis in range(axes)]
    return op.make_node(generator, pt.as_tensor([count, *lengths]), *parameters).outputs


def _broadcast_length(lengths: list[Any]) -> Any:
    length = lengths[0]
    for other in lengths[1:]:
        length = pt.switch(pt.eq(other, 1), length, other)
    return length


def _varies(old: Any, new: Any) -> bool:
    return bool(getattr(new.type, "ndim", 0) > getattr(old.type, "ndim", 0))


def _with_axis(old: Any, new: Any, count: Any) -> Any:
    return pt.broadcast_to(new, (count, *tuple(new.shape)[_varies(old, new) :]))
