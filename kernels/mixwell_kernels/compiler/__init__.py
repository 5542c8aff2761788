"""The model compiler: from a client's graph to the C++ of its log density and gradient.

    Check          graph/check.py        order, shapes, sizes and indices
    Simplify       graph/nodes.py        merges equal nodes, and moves broadcasts outwards
    Split scans    graph/recurrence.py   leaves only the cycles through the carries in a loop
    Rewrite        rewrites/             stable tails, closed forms for matrices, repeated terms, tolerances
    Differentiate  graph/gradient.py     reverse mode, from graph to graph
    Lower          lowering/             each element as a scalar expression
    Schedule       codegen/schedule.py   orders the expressions into loops, each as far out as it can go
    Emit           codegen/emit.py       C++, and tables of the data that it reads

The stages find each operation's rules in one table, which ops/ fills. graph/interpret.py evaluates the same
graph with torch. Imports run one way: codegen and rewrites, ops, lowering, graph.
"""

from mixwell_kernels.compiler.codegen.emit import Source, emit
from mixwell_kernels.compiler.codegen.schedule import Statement, instructions, schedule
from mixwell_kernels.compiler.graph.check import NodeSpec, check_graph_size, check_model
from mixwell_kernels.compiler.graph.gradient import gradients
from mixwell_kernels.compiler.graph.interpret import Interpreter
from mixwell_kernels.compiler.graph.model import Model, Term, element_name
from mixwell_kernels.compiler.graph.nodes import OPERATIONS, Graph, Node, ancestors
from mixwell_kernels.compiler.graph.op import VIEWS, Op
from mixwell_kernels.compiler.graph.system import System, systems_in
from mixwell_kernels.compiler.lowering.lower import Lowered, lower
from mixwell_kernels.compiler.ops.elementwise import ELEMENTWISE
from mixwell_kernels.compiler.ops.ode import prepare_solver
from mixwell_kernels.compiler.rewrites import rewritten
from mixwell_kernels.compiler.rewrites.tails import with_stable_tails
