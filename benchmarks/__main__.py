"""The five operations and the transport, in one run."""

import warnings

from benchmarks import hmc, importance, mixtures, transport, variational
from benchmarks.timing import run_rows

warnings.simplefilter("ignore")  # runs of a fixed length do not converge
run_rows(__doc__, variational.rows, importance.rows, mixtures.iterations, hmc.rows, transport.rows)
