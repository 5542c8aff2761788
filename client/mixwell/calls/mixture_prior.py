"""The prior that makes a mixture fit variational Bayesian."""

from dataclasses import dataclass
from typing import Any

from mixwell.errors import InvalidArgumentError
from mixwell.v1 import gmm_pb2 as pb
from mixwell.wire.arguments import as_array, as_number, as_text, optional


@dataclass(frozen=True, eq=False)
class MixturePrior:
    """With it, a fit empties the components that the data do not need. The defaults are scikit-learn's.

    `weights` is "dirichlet_process" or "dirichlet_distribution", and a lower `concentration` (by default
    1 / n_components) empties more. `mean` and `covariance` are the data's by default. They are worth
    `mean_precision` (1) and `degrees_of_freedom` (the number of columns) rows.
    """

    weights: str = "dirichlet_process"
    concentration: float | None = None
    mean: Any = None
    mean_precision: float | None = None
    covariance: Any = None
    degrees_of_freedom: float | None = None


def encode_prior(name: str, prior: Any) -> pb.GmmPrior:
    if not isinstance(prior, MixturePrior):
        raise InvalidArgumentError(f"{name} is a {type(prior).__name__}; pass mx.MixturePrior(...), or None")

    def flat(part: str, value: Any) -> list[float]:
        return [] if value is None else as_array(f"the prior's {part}", value).astype(float).ravel().tolist()

    return pb.GmmPrior(
        weights=as_text("the prior's weights", prior.weights),
        concentration=optional(as_number, "the prior's concentration", prior.concentration),
        mean_precision=optional(as_number, "the prior's mean_precision", prior.mean_precision),
        degrees_of_freedom=optional(as_number, "the prior's degrees_of_freedom", prior.degrees_of_freedom),
        mean=flat("mean", prior.mean),
        covariance=flat("covariance", prior.covariance),
    )
