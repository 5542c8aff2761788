"""Passes that give a model a quicker or a more accurate graph, with the same values."""

from weakref import WeakKeyDictionary

from mixwell_kernels.compiler.graph.deadline import with_deadline
from mixwell_kernels.compiler.graph.model import Model
from mixwell_kernels.compiler.graph.nodes import Node
from mixwell_kernels.compiler.rewrites.closed_forms import with_closed_forms
from mixwell_kernels.compiler.rewrites.repeats import with_repeats_counted
from mixwell_kernels.compiler.rewrites.tolerances import with_tolerances_scaled

_rewritten: WeakKeyDictionary[Model, tuple[Node, list[Node]]] = WeakKeyDictionary()


@with_deadline
def rewritten(model: Model) -> tuple[Node, list[Node]]:
    """The log density and the required conditions, as both paths compile them."""
    if model not in _rewritten:
        fold, conditions = model.host.fold, [term.node for term in model.terms if term.role == "requirement"]
        density = with_closed_forms(with_repeats_counted(model.log_density(), fold), fold)
        _rewritten[model] = density, with_tolerances_scaled(conditions, fold)
    return _rewritten[model]
