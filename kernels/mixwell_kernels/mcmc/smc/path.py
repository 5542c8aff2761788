"""The densities between a normal reference and the posterior."""

import dataclasses
import itertools
import math

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.compiler.rewrites.hierarchies import find_hierarchies
from mixwell_kernels.compiler.rewrites.tempered import find_prior, tempered
from mixwell_kernels.density.spread import Spread, spread_of
from mixwell_kernels.density.standardization import Standardization
from mixwell_kernels.density.target import Target

WIDE_SCALE = 10.0  # of the reference, at least, where there is no prior
# This share of the reference's precision stays beside the prior, and fades as the likelihood comes in.
# Without it, a vague prior would reach values at which nothing can be computed.
_CONFINEMENT = 1e-4


class TemperedPath:
    """A point of the path is a vector of *weights*: the tuned values that rewrites/tempered.py adds.

    The log density is linear in them. The path is straight from the reference to the prior, and from there to
    the posterior. Hierarchies are standardized all along, since a hierarchical prior is a funnel.
    """

    def __init__(self, target: Target) -> None:
        model, spread = target.model, spread_of(target)
        prior = find_prior(model, torch.from_numpy(spread.centres), torch.from_numpy(spread.scales))
        sizes = [node.size for node in model.parameters.values()]
        has_prior = np.repeat([name in prior.parameters for name in model.parameters], sizes)
        found = target.analysed(find_hierarchies)
        hierarchies = [x for x in found if x.prior.term in prior.terms or has_prior[slice(*x.span)].all()]
        # A funnel in the likelihood grows with its weight, and stays as it is written until that has begun.
        self.in_likelihood = torch.tensor([each.prior.term not in prior.terms for each in hierarchies])
        self.standardization = Standardization(target, hierarchies) if hierarchies else None
        inner = self.standardization.inner.model if self.standardization else model
        is_free = np.zeros_like(has_prior)  # of the reference, once the prior is in
        for start, stop in (each.span for each in hierarchies):
            has_prior[start:stop] = is_free[start:stop] = True
        spans = [each.span for each in hierarchies if each.prior.term in prior.terms]
        self.spread = _widened(spread, has_prior)  # in the user's coordinates
        reference = self.spread.standard_in(spans)
        self.centres, self.scales = torch.from_numpy(reference.centres), torch.from_numpy(reference.scales)
        in_prior = [term in prior.terms for term in model.terms] + [True] * len(hierarchies)
        self.target = Target(tempered(inner, in_prior, self.centres))

        precisions = self.scales**-2
        kept = torch.from_numpy(np.where(has_prior, _CONFINEMENT * ~is_free, 1.0))
        corners = [(0, 0, precisions), (1, 0, precisions * kept), (1, 1, precisions * 0)]
        points = [torch.cat([torch.tensor(pair).double(), precision]) for *pair, precision in corners]
        self.reference, self.posterior = points[0], points[-1]
        self.legs = list(itertools.pairwise(points))[not prior.terms :]

    @property
    def log_reference_mass(self) -> float:
        return float((self.scales * math.sqrt(2 * math.pi)).log().sum())


def _widened(spread: Spread, has_prior: NDArray[np.bool_]) -> Spread:
    """Where no prior states a scale, it covers the model's landmarks."""
    low, high = spread.centres.copy(), spread.centres.copy()
    for (start, stop), rows in spread.landmarks:
        low[start:stop], high[start:stop] = (
            np.minimum(low[start:stop], rows.min(0)),
            np.maximum(high[start:stop], rows.max(0)),
        )
    widths = np.maximum((high - low) / 2, np.where(has_prior, spread.scales, WIDE_SCALE))
    centres = np.where(spread.is_stated, spread.centres, (low + high) / 2)
    scales = np.where(spread.is_stated, spread.scales, widths)
    return dataclasses.replace(spread, centres=centres, scales=scales)
