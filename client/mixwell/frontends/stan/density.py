"""Makes a program's graph: its parameters, its density, and the generated quantities that need no draws."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixwell.errors import ModelError
from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.blocks import Runner, declarations
from mixwell.frontends.stan.constraints import Constraint
from mixwell.frontends.stan.forms import check_forms
from mixwell.frontends.stan.machine import Addend, nan_where_failed
from mixwell.frontends.stan.slicing import CHECKS, RANDOM, Slicer
from mixwell.frontends.stan.source import Source
from mixwell.modeling.graph import MAX_NODES, Graph, Value
from mixwell.modeling.positions import Shape
from mixwell.modeling.pruning import pruned
from mixwell.modeling.tensors import Tensor, lift, shrunk
from mixwell.v1 import graph_pb2

LOG_LIK = "log_lik"
_NODES_FOR_A_QUANTITY = 2000  # a generated quantity that needs more is left to the client


class _DraftGraph(Graph):
    """It also has the nodes of the runs of loops that were given up."""

    max_nodes = 3 * MAX_NODES

    def value(self, operand: Any) -> Value:
        """An array is sent without its repeats, and a single round number becomes part of the code."""
        if not isinstance(operand, np.ndarray | np.generic) or not operand.size:
            return super().value(operand)
        core = shrunk(operand)
        return super().value(float(core.item()) if core.size == 1 else core).broadcast(operand.shape)


@dataclass(frozen=True)
class Translation:
    graph: Graph
    layout: dict[str, Shape]  # the unconstrained shape of each parameter that has coordinates
    shapes: dict[str, Shape]  # of the parameters, the transformed parameters and the graph's other variables
    observed: list[str]  # the data whose distributions are the likelihood terms
    left_to_client: list[str]  # generated quantities


def translate(source: Source, program: s.Program, data: Mapping[str, Any]) -> Translation:
    graph, layout = _DraftGraph(), {}
    runner = Runner(source, data, graph)

    def parameter(node: s.Declaration, constraint: Constraint) -> Tensor:
        free: Tensor = np.zeros(shape) if not math.prod(shape := constraint.free_shape) else None
        if free is None:
            free, layout[node.name] = graph.node("parameter", [], (), shape, name=node.name), shape
        value, log_jacobian = constraint.constrain(runner.machine, free)
        if log_jacobian is not None:
            runner.machine.add_term(node.name, log_jacobian, graph_pb2.TERM_ROLE_JACOBIAN)
        return value

    runner.declare(program["parameters"], parameter)
    if not layout:
        raise source.error(program["parameters"].at, "the program has no parameters to sample; declare one")
    runner.run(program["transformed parameters"])
    runner.run(program["model"], checked=False)
    if runner.machine.has_unchecked_forms:
        for warning in check_forms(source, program, data):
            graph.warn(warning)
    names = [x.name for name in ("parameters", "transformed parameters") for x in declarations(program[name])]
    values = {name: runner.get(name) for name in names}
    generated, left = _generated_quantities(
        source, program["generated quantities"], {**data, **values}, graph
    )
    values |= generated
    graph.max_nodes += MAX_NODES
    has_log_lik = LOG_LIK in (*values, *left)
    observed = [] if has_log_lik else _observed(runner.machine.addends, data, values)
    _add_terms(graph, runner.machine.addends, data, observed)
    for name, value in values.items():
        if value.size:
            graph.derived(name, lift(graph, value))
    if LOG_LIK in values:
        graph._message.terms.add(
            name=LOG_LIK, node=lift(graph, values[LOG_LIK]).node, role=graph_pb2.TERM_ROLE_POINTWISE
        )
    finished = pruned(graph, layout)
    if len(finished._message.nodes) > MAX_NODES:
        raise source.limit(
            program["model"].at, f"the graph passes the limit of {MAX_NODES:,} nodes; simplify its loops"
        )
    return Translation(finished, layout, {name: x.shape for name, x in values.items()}, observed, left)


def _observed(addends: list[Addend], data: Mapping[str, Any], values: Mapping[str, Tensor]) -> list[str]:
    """Terms are pointwise log-likelihoods only if every term is the distribution of a variable."""
    counts = Counter(x.name for x in addends if x.role == graph_pb2.TERM_ROLE_UNSPECIFIED)
    is_plain = all(name in values or (name in data and count == 1) for name, count in counts.items())
    return [name for name in counts if name in data] if is_plain else []


def _add_terms(graph: Graph, addends: list[Addend], data: Mapping[str, Any], observed: list[str]) -> None:
    """Priors come first, which is where the server looks first for a hierarchy."""
    for addend in sorted(addends, key=lambda x: x.name in data):
        graph.source = addend.source
        value = lift(graph, addend.value)
        role = graph_pb2.TERM_ROLE_LIKELIHOOD if addend.name in observed else addend.role
        name = s.shown(addend.name) or "target"
        graph._message.terms.add(
            name=name, node=value.reshape(n for n in value.shape if n != 1).node, role=role
        )
    graph.source = ""


def _generated_quantities(
    source: Source, block: s.Block, earlier: Mapping[str, Tensor], graph: Graph
) -> tuple[dict[str, Tensor], list[str]]:
    """The values of those that the server computes, and the names of the others."""
    slicer, values, unset = Slicer(block), {}, Runner(source, earlier, graph)
    unset.run(s.Block(block.at, list(declarations(block))), checked=False)
    variables = [x for x in declarations(block) if unset.get(x.name).size]
    left = [x.name for x in variables if x.type.base == "int" or RANDOM in slicer.needs([x.name])]
    is_checked = bool(slicer.block_for([CHECKS]).statements)
    for name in sorted((x.name for x in variables if x.name not in left), key=lambda name: name != LOG_LIK):
        if name != LOG_LIK and (is_checked or name in slicer.needs(left)):  # the client computes it anyway
            left.append(name)
            continue
        graph.max_nodes = len(graph._message.nodes) + (
            MAX_NODES if name == LOG_LIK else _NODES_FOR_A_QUANTITY
        )
        runner = Runner(source, earlier, graph)
        try:
            runner.run(slicer.block_for([name]), checked=False)
            checks = [] if name == LOG_LIK else runner.machine.addends  # loo reads log_lik as a plain term
            values[name] = nan_where_failed(runner.get(name), checks)
        except ModelError as error:
            left.append(name)
            if name == LOG_LIK:
                graph.warn(f"loo cannot use log_lik, which is computed after sampling: {error}")
    order = [x.name for x in variables]
    return {x: values[x] for x in order if x in values}, [x for x in order if x in left]
