"""The stated limits on mixtures."""

MAX_COMPONENTS = 1024
MAX_DENSE_DIM = 256
MAX_DIAGONAL_DIM = 1024
MAX_DIM_PLUS_COMPONENTS = 1536  # a few rows and their responsibilities must fit in shared memory
MAX_COVARIANCE_ENTRIES = 1 << 22
MAX_MISSING_PER_ROW = 100
MAX_STARTS = 4096
MAX_ITERATIONS = 1_000_000
MAX_CANDIDATES = 256
MAX_DRAWS = 1 << 32

LIMITS = {
    "gmm_components": MAX_COMPONENTS,
    "gmm_columns_full": MAX_DENSE_DIM,
    "gmm_columns_diagonal": MAX_DIAGONAL_DIM,
    "gmm_columns_plus_components": MAX_DIM_PLUS_COMPONENTS,
    "gmm_covariance_entries": MAX_COVARIANCE_ENTRIES,
    "gmm_missing_cells_per_row": MAX_MISSING_PER_ROW,
    "gmm_starts": MAX_STARTS,
    "gmm_iterations": MAX_ITERATIONS,
    "gmm_candidates": MAX_CANDIDATES,
    "gmm_draws": MAX_DRAWS,
}
