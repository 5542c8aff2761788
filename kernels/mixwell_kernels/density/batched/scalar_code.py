"""Writes a graph of scalars as straight-line C++. Only numbers and the table's own forms reach the text."""

from collections.abc import Mapping, Sequence

from mixwell_kernels.compiler import ELEMENTWISE, Node, Op, ancestors
from mixwell_kernels.runtime.loaded import LoadedWriter

HEADER = '#include "density/batched/row_math.cuh"'
_OWN_FORMS = {Op.SOFTPLUS: "flat_softplus({0})"}


def statements(
    leaves: Mapping[Node, str], roots: Sequence[Node], loaded: LoadedWriter
) -> tuple[list[str], list[str]]:
    """Lines that compute the roots as `real`s, and their names."""
    names: dict[Node, str] = {}
    lines: list[str] = []
    for node in ancestors(roots):
        if node.literal is not None:
            names[node] = loaded.number(node.literal, "real")
            continue
        if node.inputs:
            form = _OWN_FORMS.get(node.op) or ELEMENTWISE[node.op].loop_form
            form = form.format(*(names[x] for x in node.inputs))
        else:
            form = leaves[node]
        names[node] = f"v{len(lines)}"
        lines.append(f"  const real {names[node]} = {form};")
    return lines, [names[root] for root in roots]
