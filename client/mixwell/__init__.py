"""Mixwell's client: MCMC, Gaussian mixtures and variational inference on a GPU server."""

from mixwell.connection import Connection, connect
from mixwell.data import Data
from mixwell.errors import (
    CancelledError,
    InvalidArgumentError,
    LimitError,
    MixwellError,
    MixwellWarning,
    NotFoundError,
    PreconditionError,
    UnavailableError,
)
from mixwell.targets import Gaussian, Mixture, Regression
from mixwell.version import __version__

__all__ = [
    "CancelledError",
    "Connection",
    "Data",
    "Gaussian",
    "InvalidArgumentError",
    "LimitError",
    "Mixture",
    "MixwellError",
    "MixwellWarning",
    "NotFoundError",
    "PreconditionError",
    "Regression",
    "UnavailableError",
    "__version__",
    "connect",
]
