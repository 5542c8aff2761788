"""A model's value and gradient as scalar expressions."""

from dataclasses import dataclass

from mixwell_kernels.compiler.graph.deadline import with_deadline
from mixwell_kernels.compiler.graph.gradient import gradients
from mixwell_kernels.compiler.graph.model import Model
from mixwell_kernels.compiler.graph.nodes import Node
from mixwell_kernels.compiler.lowering.elements import Lowering, Requests
from mixwell_kernels.compiler.lowering.scalars import Expr, Kind, Region


@dataclass(frozen=True)
class Lowered:
    model: Model
    value: Expr
    violations: Expr
    stored_gradient: Expr
    position: Region
    gradient: Region


@with_deadline
def lower(model: Model, density: Node, conditions: list[Node]) -> Lowered:
    lowering, region = Lowering(model.graph.dim, model.host.fold), Region(model.graph.dim)

    def requests() -> Requests[Lowered]:
        parameters = list(model.parameters.values())
        value = yield density, ()
        violations = yield model.violations(conditions), ()
        outputs = zip(gradients(density, parameters, model.host), (x.offset for x in parameters), strict=True)
        stored = yield from _stored(lowering, list(outputs), region)
        return Lowered(model, value, violations, stored, lowering.position, region)

    return lowering.run(requests())


@with_deadline
def lower_in_place(
    model: Model, size: int, value: Node, violations: Node, outputs: list[tuple[Node, int]]
) -> Lowered:
    """Parameters are read from `size` reals of scratch memory, and each output goes to its offset there."""
    lowering = Lowering(size, model.host.fold)

    def requests() -> Requests[Lowered]:
        total, failures, region = (yield value, ()), (yield violations, ()), lowering.position
        return Lowered(
            model, total, failures, (yield from _stored(lowering, outputs, region)), region, region
        )

    return lowering.run(requests())


def _stored(lowering: Lowering, outputs: list[tuple[Node, int]], region: Region) -> Requests[Expr]:
    stores = []
    for node, offset in outputs:
        stores += yield from lowering.stores(node, region, offset)
    return lowering.scalars.make(Kind.BUFFER, stores, region=region)
