"""The rules of every operation, in files by family. Importing this package fills the table, `OPERATIONS`.

To add an operation, give it a member of `Op`, a line in docs/graph.md, and one of these:
- an entry in elementwise.py, whose test follows from the entry;
- a subclass of `TensorOperation`, and a case in tests/kernels/compiler/test_rules.py.
"""

from mixwell_kernels.compiler.ops import (
    drawing,
    elementwise,
    indexing,
    matrices,
    matrix_functions,
    ode,
    positive_definite,
    products,
    reductions,
    running,
    scans,
    views,
)
