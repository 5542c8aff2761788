"""The stated limits on a Stan program. docs/stan.md lists them."""

MAX_SOURCE_BYTES = 1 << 20  # with all that it includes
MAX_INCLUDES = 256
MAX_NESTING = 200  # of expressions and statements
MAX_CALL_DEPTH = 50
MAX_AXES = 6  # of a variable
MAX_ELEMENTS = 1 << 27  # of a value
MAX_STATEMENTS = 1_000_000  # that run one after another in a block
MAX_WORK = 1 << 31  # elements that a block computes on the client
