"""A library's log densities as a graph's terms."""

import math

from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.tensors import Tensor, inputs_of, lift, literal
from mixwell.v1 import graph_pb2

_DEPTH = 8  # how many nodes deep a term is searched for checks
_KEEPS_MINUS_INFINITY = ("add", "sum", "broadcast", "reshape")


def add_term(graph: Graph, name: str, term: Tensor, role: graph_pb2.TermRole) -> None:
    """PyMC and NumPyro wrap a density in `where(valid, density, -inf)`. Those checks become requirements,
    which cost nothing in the loop over rows, and let a failure be reported by name."""
    conditions: list[Value] = []
    value = _unchecked(lift(graph, term), conditions, _DEPTH)
    graph._message.terms.add(name=name, node=value.node, role=role)
    for condition in conditions:
        graph.require(f"a check on the parameters or the value of {name}", condition)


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
    conditions.append(condition)
    return _unchecked(chosen, conditions, depth - 1).broadcast(x.shape)
