"""Mixwell's client: MCMC, Gaussian mixtures and variational inference on a GPU server."""

import importlib
from typing import TYPE_CHECKING

from mixwell import moved  # noqa: F401 (registers the module names of earlier releases)
from mixwell.calibration import Calibration
from mixwell.calls.chains import Chains, Step
from mixwell.calls.gmm import GMM
from mixwell.calls.importance import ImportanceEstimate, WeightedEstimates
from mixwell.calls.jobs import Job, JobStatus
from mixwell.calls.latent_draws import LatentDraws
from mixwell.calls.mixture_prior import MixturePrior
from mixwell.calls.samplers import HMC, NUTS, SMC, AdaptiveNUTS
from mixwell.calls.vae import Vae
from mixwell.calls.vae_results import Elbo, VaeFit
from mixwell.calls.vi import ViFit
from mixwell.comparison import compare
from mixwell.connection import Connection, connect
from mixwell.draws import Draws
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
from mixwell.frontends import Model, from_numpyro, from_pymc, from_stan, ode, scan
from mixwell.loading import load
from mixwell.loo import Loo
from mixwell.modeling.graph import Graph
from mixwell.modeling.supports import (
    corr_cholesky,
    interval,
    ordered,
    positive,
    positive_ordered,
    real,
    simplex,
)
from mixwell.modeling.targets import Gaussian, Mixture, Regression
from mixwell.posterior import Posterior
from mixwell.prediction import Simulation
from mixwell.version import __version__
from mixwell.wire.channel import Tls
from mixwell.wire.data import Data

if TYPE_CHECKING:
    from mixwell.bayesian_estimator import BayesianGaussianMixture
    from mixwell.estimator import GaussianMixture

_ESTIMATORS = {
    "GaussianMixture": "mixwell.estimator",
    "BayesianGaussianMixture": "mixwell.bayesian_estimator",
}

__all__ = [
    "GMM",
    "HMC",
    "NUTS",
    "SMC",
    "AdaptiveNUTS",
    "BayesianGaussianMixture",
    "Calibration",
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
    "Loo",
    "Mixture",
    "MixturePrior",
    "MixwellError",
    "MixwellWarning",
    "Model",
    "ModelError",
    "NotFoundError",
    "Posterior",
    "PreconditionError",
    "Regression",
    "Simulation",
    "Step",
    "Tls",
    "UnauthenticatedError",
    "UnavailableError",
    "Vae",
    "VaeFit",
    "ViFit",
    "WeightedEstimates",
    "__version__",
    "compare",
    "connect",
    "corr_cholesky",
    "from_numpyro",
    "from_pymc",
    "from_stan",
    "interval",
    "load",
    "ode",
    "ordered",
    "positive",
    "positive_ordered",
    "real",
    "scan",
    "simplex",
]


def __getattr__(name: str) -> object:
    """scikit-learn is optional and slow to import, so an estimator loads at its first use."""
    if name not in _ESTIMATORS:
        raise AttributeError(f"module 'mixwell' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_ESTIMATORS[name]), name)
    except ImportError as error:
        message = f"{name} needs scikit-learn 1.6+; run `pip install -U scikit-learn` ({error})"

        def unavailable(*arguments: object, **options: object) -> None:
            raise PreconditionError(message)

        return unavailable
