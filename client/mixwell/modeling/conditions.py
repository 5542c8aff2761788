"""Takes apart the checks that libraries wrap around a density, as `where(valid, density, -inf)`."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from mixwell.modeling.graph import Value
from mixwell.modeling.reductions import reduce
from mixwell.modeling.tensors import inputs_of, literal, reads


def _op(x: Value) -> str:
    return x.graph.definition(x).op


def and_parts(condition: Value) -> list[Value]:
    """Conditions that broadcast to its shape, and that all hold just where it does."""
    op = _op(condition)
    if op in ("logical_and", "broadcast") or (op == "reshape" and condition.size == 1):
        inputs = [x for x in inputs_of(condition) if x.ndim <= condition.ndim]
        return [part for x in inputs for part in and_parts(x)] or [condition]
    return [condition]


def conjunction(conditions: Sequence[Value]) -> Value:
    return functools.reduce(lambda x, y: x.apply("logical_and", y), conditions)


def reduced_by_all(condition: Value) -> tuple[Value, list[int]] | None:
    """x and the axes, if it is `reduce("all", x, axes)`."""
    if _op(condition) != "logical_not" or _op(total := inputs_of(condition)[0]) != "sum":
        return None
    (failures,) = inputs_of(total)
    if _op(failures) != "logical_not":
        return None
    return inputs_of(failures)[0], list(total.graph.definition(total).attributes)


def conjuncts(condition: Value) -> list[Value]:
    """Conditions of any shapes, which all hold everywhere just if it does."""
    if reduced := reduced_by_all(condition):
        return conjuncts(reduced[0])
    if condition.size and _op(condition) in ("logical_and", "broadcast", "reshape", "concat"):
        inputs = inputs_of(condition)
        parts = [part for x in inputs for part in conjuncts(x)]
        is_view = _op(condition) != "logical_and" and len(parts) == 1 and parts[0].node == inputs[0].node
        return [condition] if is_view else parts
    return [condition]


def checked_by_element(x: Value) -> Value:
    """PyMC fails every element of a density if a parameter is invalid in one. With discrete latents, that ties
    all rows together. So a check that reads them is made for each element, which fails the same sum."""
    if _op(x) != "where":
        return x
    condition, valid, otherwise = inputs_of(x)
    if literal(otherwise) != -math.inf or not reads(condition, "latent"):
        return x
    parts = []
    for part in and_parts(condition):
        is_shared = part.size == 1 and reads(part, "latent")
        parts += [_fitted(each, x.shape) for each in conjuncts(part)] if is_shared else [part]
    return conjunction(parts).where(valid, otherwise).broadcast(x.shape)


def _fitted(condition: Value, shape: tuple[int, ...]) -> Value:
    """Further axes are those of one element's parameters, such as the classes of a categorical."""
    if reads(condition, "latent"):
        condition = reduce("all", condition, list(range(len(shape), condition.ndim)))
        if np.all([n in (1, m) for n, m in zip(condition.shape[::-1], shape[::-1], strict=False)]):
            return condition
    return reduce("all", condition, list(range(condition.ndim)))


def log_indicator(condition: Value) -> Value:
    """0 where it holds and -inf elsewhere, as a sum over the conditions of which it is made."""
    op, inputs = _op(condition), inputs_of(condition)
    if reduced := reduced_by_all(condition):
        return log_indicator(reduced[0]).sum(reduced[1])
    if op == "logical_and":
        return log_indicator(inputs[0]) + log_indicator(inputs[1])
    if op in ("broadcast", "reshape"):
        return condition.graph.node(op, [log_indicator(inputs[0])], condition.shape, condition.shape)
    return condition.where(0.0, -math.inf)
