"""The stated limits on a model's graph."""

MAX_NODES = 20_000
MAX_DIM = 100_000
MAX_AXES = 8
MAX_NAME_LENGTH = 200
MAX_NODE_ELEMENTS = 1 << 28
MAX_WORK = 1 << 32  # elements computed in one evaluation
MAX_FOLDED_ELEMENTS = 1 << 30
MAX_NESTING = 3  # of scans
MAX_CARRIES = 64
MAX_SERIAL_NODES = 1 << 23  # steps times nodes in a step, over all scans
MAX_ODE_STATES = 128  # of one system
MAX_STIFF_STATES = 32
MAX_ODE_PARAMETERS = 512  # inputs of one system that parameters reach
MAX_ODE_OPERATIONS = 10_000  # in one system's flow
MAX_ODE_UNROLLED = 1 << 20  # operations in the flow of all the systems of one call
MAX_ODE_STEPS = 100_000
MAX_EXPRESSIONS = 200_000
MAX_STATEMENTS = 100_000
PREPARE_SECONDS = 60  # of processor time, in one stage
