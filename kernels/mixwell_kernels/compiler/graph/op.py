"""The names of graph operations. Their values are the strings on the wire and in saved state."""

from enum import StrEnum, auto


class Op(StrEnum):
    # Leaves
    PARAMETER = auto()
    DATA = auto()
    CONSTANT = auto()
    TUNED = auto()
    # Elementwise
    ADD = auto()
    MUL = auto()
    NEG = auto()
    SUB = auto()
    DIV = auto()
    RECIPROCAL = auto()
    POW = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    LOG1P = auto()
    EXPM1 = auto()
    SIN = auto()
    COS = auto()
    ATAN = auto()
    TANH = auto()
    ABS = auto()
    SIGMOID = auto()
    SOFTPLUS = auto()
    LGAMMA = auto()
    DIGAMMA = auto()
    TRIGAMMA = auto()
    ERF = auto()
    ERFC = auto()
    ERFCX = auto()
    LOG_NDTR = auto()
    LOG_NDTR_SLOPE = auto()
    ERFINV = auto()
    NDTRI = auto()
    I0E = auto()
    I1E = auto()
    GAMMAINC = auto()
    GAMMAINCC = auto()
    GAMMAINC_SLOPE = auto()
    BETAINC = auto()
    BETAINC_SLOPE_A = auto()
    BETAINC_SLOPE_B = auto()
    FLOOR = auto()
    STOP_GRADIENT = auto()
    PRECISE = auto()
    SIGN = auto()
    XLOGY = auto()
    LOGADDEXP = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    WITHIN_ROUNDING = auto()
    EQUAL = auto()
    LOGICAL_AND = auto()
    LOGICAL_OR = auto()
    LOGICAL_NOT = auto()
    WHERE = auto()
    SELECT = auto()
    # Views
    BROADCAST = auto()
    RESHAPE = auto()
    TRANSPOSE = auto()
    SLICE = auto()
    # Indexing
    CONCAT = auto()
    GATHER = auto()
    SCATTER = auto()
    # Drawing what was summed out
    UNIFORM = auto()
    PICK = auto()
    # Reductions
    SUM = auto()
    REDUCE_MAX = auto()
    LOGSUMEXP = auto()
    # Running sums
    CUMSUM = auto()
    LINEAR_RECURRENCE = auto()
    # Matrices
    MATMUL = auto()
    STORED = auto()
    CHOLESKY = auto()
    TRIANGULAR_SOLVE = auto()
    INVERSE = auto()
    LOG_ABS_DET = auto()
    DET_SIGN = auto()
    TRIANGULAR_INVERSE = auto()
    # Functions of matrices
    EIGENVALUES = auto()
    EIGENVECTORS = auto()
    ORTHOGONAL_FACTOR = auto()
    MATRIX_EXP = auto()
    MATRIX_EXP_SLOPE = auto()
    DISCRETE_LYAPUNOV = auto()
    # Positive definite matrices
    CHOLESKY_INVERSE = auto()
    CHOLESKY_LOG_DET = auto()
    CHOLESKY_SOLVE = auto()
    MAHALANOBIS = auto()
    # Scans
    ARGUMENT = auto()
    RECURRENCE = auto()
    HISTORY = auto()
    # Differential equations
    ODE = "ode_values"  # a client's `ode` becomes this; see check_scans.py
    ODE_SLOPES = auto()


LEAVES = frozenset([Op.PARAMETER, Op.DATA, Op.CONSTANT, Op.TUNED])
VIEWS = frozenset([Op.BROADCAST, Op.RESHAPE, Op.TRANSPOSE, Op.SLICE])  # they only renumber elements
CHOICES = frozenset({Op.WHERE, Op.SELECT})  # between two values, by a condition
