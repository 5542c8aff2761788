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
from mixwell.gmm import GMM
from mixwell.importance import ImportanceEstimate
from mixwell.jobs import Job, JobStatus
from mixwell.targets import Gaussian, Mixture, Regression
from mixwell.vae import Elbo, Vae
from mixwell.variational import LatentDraws
from mixwell.version import __version__

__all__ = [
    "GMM",
    "CancelledError",
    "Connection",
    "Data",
    "Elbo",
    "Gaussian",
    "ImportanceEstimate",
    "InvalidArgumentError",
    "Job",
    "JobStatus",
    "LatentDraws",
    "LimitError",
    "Mixture",
    "MixwellError",
    "MixwellWarning",
    "NotFoundError",
    "PreconditionError",
    "Regression",
    "UnavailableError",
    "Vae",
    "__version__",
    "connect",
]
