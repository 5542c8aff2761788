"""Lets float32 pass a library's check that two values are equal up to float64 rounding.

NumPyro requires, for one, that the rows of a correlation factor have lengths within 1e-14 of 1.
"""

from mixwell_kernels.compiler.graph.nodes import Fold, Node, ancestors
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.graph.recurrence import substituted

_ROUNDING = 1e-12  # a tolerance below this can be meant for nothing else


def with_tolerances_scaled(conditions: list[Node], fold: Fold) -> list[Node]:
    replacements = {}
    for node in ancestors(conditions):
        if node.op is Op.LESS_EQUAL and node.inputs[0].op is Op.ABS:
            error, tolerance = node.inputs
            if not tolerance.varies and tolerance.core.size == 1 and 0 < fold(tolerance.core) < _ROUNDING:
                replacements[node] = error.apply(Op.WITHIN_ROUNDING, tolerance)
    return substituted(conditions, replacements) if replacements else conditions
