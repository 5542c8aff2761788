"""Leave-one-out estimates, as the server computes them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixwell.progress import waiting
from mixwell.v1 import draws_pb2
from mixwell.wire.transport import Transport


@dataclass(frozen=True, eq=False)
class Loo:
    """How well a model predicts each observation from all the others, on the log scale.

    `pointwise` and `pareto_k` have the shape of the likelihood term. Several terms are flattened and joined,
    in the order of `terms`. A masked row has 0 in both, and is not counted.
    """

    elpd: float  # the expected log predictive density: the sum of `pointwise`
    se: float
    p_eff: float  # the effective number of parameters
    pointwise: NDArray[np.float64]
    pareto_k: NDArray[np.float64]
    warnings: list[str]
    terms: dict[str, tuple[int, ...]]  # the shape of each

    def _by_term(self) -> dict[str, NDArray[np.float64]]:
        ends = np.cumsum([math.prod(shape) for shape in self.terms.values()])
        return dict(zip(self.terms, np.split(self.pointwise.ravel(), ends[:-1]), strict=True))

    def __repr__(self) -> str:
        return (
            f"<Loo of {np.count_nonzero(self.pointwise):,} observations: elpd {self.elpd:,.2f}, "
            f"se {self.se:,.2f}, p_eff {self.p_eff:,.2f}, largest k {self.pareto_k.max():.2f}, "
            f"{len(self.warnings)} warnings>"
        )


def compute_loo(transport: Transport, draws_id: str, terms: Sequence[str], progress: bool | None) -> Loo:
    """The caller emits its warnings."""
    with waiting("Leave-one-out", progress):
        reply = transport.call(draws_pb2.ComputeLooRequest(id=draws_id, likelihoods=terms))
    shapes = {term.name: tuple(term.shape) for term in reply.likelihoods}
    shape = next(iter(shapes.values())) if len(shapes) == 1 else (-1,)
    pointwise, pareto_k = (transport.array(x).reshape(shape) for x in (reply.pointwise, reply.pareto_k))
    return Loo(reply.elpd, reply.se, reply.p_eff, pointwise, pareto_k, list(reply.warnings), shapes)


def prior_warnings(
    terms: Mapping[str, tuple[int, ...]], parameter_shapes: Collection[tuple[int, ...] | None]
) -> list[str]:
    """For a `Model`, whose priors pass for likelihoods if they read data, such as a scale."""
    doubtful = [name for name, shape in terms.items() if shape in parameter_shapes or "prior" in name.lower()]
    if not doubtful or len(doubtful) == len(terms):
        return []
    others = [name for name in terms if name not in doubtful]
    return [
        f"loo counted {', '.join(map(repr, doubtful))} among the observations, as it does every term that "
        f"reads data. If that is a prior, call loo({others}), or name the term after its parameter; if not, "
        f"call loo({list(terms)})."
    ]
