"""Finds what a graph's outputs need, and copies a graph without the rest."""

from collections.abc import Collection, Container, Iterable

from mixwell.modeling.graph import Graph, Value


def value_at(graph: Graph, number: int) -> Value:
    return Value(graph, number, tuple(graph._message.nodes[number].shape))


def ancestors(graph: Graph, roots: Iterable[int], known: Container[int] = ()) -> list[int]:
    """The numbers of the roots and of all that they read, in order. It stops short of the `known` nodes."""
    nodes, found = graph._message.nodes, {root for root in roots if root not in known}
    pending = list(found)
    while pending:
        fresh = {x for x in nodes[pending.pop()].inputs if x not in found and x not in known}
        found |= fresh
        pending += fresh
    return sorted(found)


def names_read(x: Value) -> set[str]:
    """Of the parameters and the discrete latents on which it depends."""
    nodes = (x.graph._message.nodes[number] for number in ancestors(x.graph, [x.node]))
    return {node.name for node in nodes if node.op in ("parameter", "latent")}


def pruned(graph: Graph, parameters: Collection[str]) -> Graph:
    """A finished graph, with these parameters and the nodes that the terms and the variables need."""
    old, copy = graph._message, Graph()
    roots = [number for number, x in enumerate(old.nodes) if x.op == "parameter" and x.name in parameters]
    kept = ancestors(graph, roots + [x.node for outputs in (old.terms, old.variables) for x in outputs])
    renumbered, new = {number: place for place, number in enumerate(kept)}, copy._message
    for number in kept:
        new.nodes.append(node := old.nodes[number])
        new.nodes[-1].inputs[:] = [renumbered[x] for x in node.inputs]
        if node.op == "data":
            copy._data[node.name] = graph._data[node.name]
    for term in old.terms:
        new.terms.add(name=term.name, node=renumbered[term.node], role=term.role)
    for variable in old.variables:
        new.variables.add(name=variable.name, node=renumbered[variable.node])
    new.warnings.extend(old.warnings)
    return copy
