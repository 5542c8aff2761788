"""Mixwell's client: MCMC, Gaussian mixtures and variational inference on a GPU server."""

from typing import TYPE_CHECKING

from mixwell.chains import HMC, NUTS, Chains, Step
from mixwell.channel import Tls
from mixwell.connection import Connection, connect
from mixwell.data import Data
from mixwell.errors import (
    CancelledError,
    DataLossError,
    InvalidArgumentError,
    LimitError,
    MixwellError,
    MixwellWarning,
    ModelError,
    NotFoundError,
    PreconditionError,
    UnauthenticatedError,
    UnavailableError,
)
from mixwell.gmm import GMM
from mixwell.graph import Graph
from mixwell.importance import ImportanceEstimate, WeightedEstimates
from mixwell.jobs import Job, JobStatus
from mixwell.model import Model, from_numpyro, from_pymc, scan
from mixwell.posterior import Draws, Posterior
from mixwell.supports import corr_cholesky, interval, ordered, positive, positive_ordered, real, simplex
from mixwell.targets import Gaussian, Mixture, Regression
from mixwell.vae import Vae
from mixwell.vae_results import Elbo, VaeFit
from mixwell.variational import LatentDraws
from mixwell.version import __version__
from mixwell.vi import ViFit

if TYPE_CHECKING:
    from mixwell.estimator import GaussianMixture

__all__ = [
    "GMM",
    "HMC",
    "NUTS",
    "CancelledError",
    "Chains",
    "Connection",
    "Data",
    "DataLossError",
    "Draws",
    "Elbo",
    "Gaussian",
    "GaussianMixture",
    "Graph",
    "ImportanceEstimate",
    "InvalidArgumentError",
    "Job",
    "JobStatus",
    "LatentDraws",
    "LimitError",
    "Mixture",
    "MixwellError",
    "MixwellWarning",
    "Model",
    "ModelError",
    "NotFoundError",
    "Posterior",
    "PreconditionError",
    "Regression",
    "Step",
    "Tls",
    "UnauthenticatedError",
    "UnavailableError",
    "Vae",
    "VaeFit",
    "ViFit",
    "WeightedEstimates",
    "__version__",
    "connect",
    "corr_cholesky",
    "from_numpyro",
    "from_pymc",
    "interval",
    "ordered",
    "positive",
    "positive_ordered",
    "real",
    "scan",
    "simplex",
]


def __getattr__(name: str) -> object:
    """scikit-learn is optional and slow to import, so the estimator loads at its first use."""
    if name != "GaussianMixture":
        raise AttributeError(f"module 'mixwell' has no attribute {name!r}")
    try:
        from mixwell.estimator import GaussianMixture
    except ImportError as error:
        message = f"GaussianMixture needs scikit-learn 1.6+; run `pip install -U scikit-learn` ({error})"

        def unavailable(*arguments: object, **options: object) -> None:
            raise PreconditionError(message)

        return unavailable
    return GaussianMixture
