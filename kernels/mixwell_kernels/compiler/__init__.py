"""The model compiler: graph -> checked -> differentiated -> loops -> C++, with data folded into tables."""

from mixwell_kernels.compiler.emit import emit
from mixwell_kernels.compiler.gradient import gradients
from mixwell_kernels.compiler.graph import VIEWS, Graph, Node, ancestors
from mixwell_kernels.compiler.interpret import Interpreter
from mixwell_kernels.compiler.lower import Lowered, lower
from mixwell_kernels.compiler.model import (
    MAX_AXES,
    MAX_DIM,
    MAX_NODE_ELEMENTS,
    MAX_NODES,
    Model,
    NodeSpec,
    Term,
    check_graph_size,
    check_model,
    element_name,
)
from mixwell_kernels.compiler.pieces import MAX_STATEMENTS
from mixwell_kernels.compiler.scalars import MAX_EXPRESSIONS
from mixwell_kernels.compiler.scans import (
    MAX_CARRIES,
    MAX_FOLDED_ELEMENTS,
    MAX_NESTING,
    MAX_SERIAL_NODES,
    MAX_WORK,
)
from mixwell_kernels.compiler.schedule import Statement, instructions, schedule

__all__ = [
    "MAX_AXES",
    "MAX_CARRIES",
    "MAX_DIM",
    "MAX_EXPRESSIONS",
    "MAX_FOLDED_ELEMENTS",
    "MAX_NESTING",
    "MAX_NODES",
    "MAX_NODE_ELEMENTS",
    "MAX_SERIAL_NODES",
    "MAX_STATEMENTS",
    "MAX_WORK",
    "VIEWS",
    "Graph",
    "Interpreter",
    "Lowered",
    "Model",
    "Node",
    "NodeSpec",
    "Statement",
    "Term",
    "ancestors",
    "check_graph_size",
    "check_model",
    "element_name",
    "emit",
    "gradients",
    "instructions",
    "lower",
    "schedule",
]
