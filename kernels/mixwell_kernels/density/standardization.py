"""A change of variables that removes a model's funnels: its two directions, and its fit to draws.

compiler/rewrites/standardized.py has the formulas. *Inner* coordinates are the ones that a sampler moves.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from mixwell_kernels.compiler import Node
from mixwell_kernels.compiler.rewrites.hierarchies import Hierarchy, find_hierarchies
from mixwell_kernels.compiler.rewrites.priors import Span
from mixwell_kernels.compiler.rewrites.standardized import standardize
from mixwell_kernels.density.base import LEAPFROG_COST, usual_points
from mixwell_kernels.density.choice import MAX_FUSED_DIM, choose_placement, compile_for_points
from mixwell_kernels.density.target import Target
from mixwell_kernels.runtime import Backend

Evaluate = Callable[[Sequence[Node], torch.Tensor], list[torch.Tensor]]  # nodes, at positions
_MANY_POINTS = 1 << 16  # as a block of draws has


class Effects(NamedTuple):
    """One hierarchy at some points. Each is (..., points, elements)."""

    scores: torch.Tensor
    prior_locations: torch.Tensor
    prior_scales: torch.Tensor
    locations: torch.Tensor
    scales: torch.Tensor


class Standardization:
    """`tuned` vectors are float64. For each hierarchy they hold a switch, precisions and observations.

    Positions are (..., points, dim) and tuned values (..., size), where any leading axis is of data sets.
    """

    def __init__(self, target: Target, hierarchies: list[Hierarchy]) -> None:
        self._model, self.hierarchies = target.model, hierarchies
        rewritten = standardize(target.model, hierarchies)
        self.inner, self.mapping = Target(rewritten.model), Target(rewritten.mapping)
        self.inner.start = target.start
        self._sizes = [node.size for node in rewritten.model.tuned]
        self.size = sum(self._sizes)

    @classmethod
    def of(cls, target: Target) -> "Standardization | None":
        hierarchies = target.analysed(find_hierarchies)
        return cls(target, hierarchies) if hierarchies else None

    def non_centred(self) -> torch.Tensor:
        """The tuned values that suit the prior."""
        tuned = torch.zeros(self.size, dtype=torch.float64)
        for switch, *_ in self.parts(tuned):
            switch.fill_(1)
        return tuned

    def parts(self, tuned: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
        """Views of each hierarchy's switch, precisions and observations, with an axis for the points."""
        views = tuned[..., None, :].split(self._sizes, -1)
        return [views[first : first + 3] for first in range(0, len(views), 3)]

    def spans(self, tuned: torch.Tensor | None) -> list[Span]:
        """The coordinates that it changes, in one data set."""
        switches = (
            [] if tuned is None else torch.cat([switch[0] for switch, *_ in self.parts(tuned)]).tolist()
        )
        return [each.span for each, on in zip(self.hierarchies, switches, strict=False) if on]

    def names(self, tuned: torch.Tensor | None) -> list[str]:
        """Of the parameters that it changes."""
        return list(dict.fromkeys(self._model.parameter_at(x.start)[0] for x in self.spans(tuned)))

    def effects(
        self, positions: torch.Tensor, evaluate: Evaluate | None = None, chosen: slice = slice(None)
    ) -> list[Effects]:
        """At the user's positions. Without `evaluate`, they are (points, dim), with the model's own data."""
        hierarchies, found = self.hierarchies[chosen], []
        nodes = [node for x in hierarchies for node in (x.prior.location, x.prior.scale, x.location, x.scale)]
        values = iter((evaluate or self._model.interpreter(positions.device).evaluate)(nodes, positions))
        for each in hierarchies:
            centre, width, location, scale = (
                next(values).reshape(*positions.shape[:-1], -1).nan_to_num_(x, x, x)
                for x in (0.0, 1.0, 0.0, 1.0)
            )
            width = width.where(width != 0, 1.0)
            found.append(
                Effects((positions[..., slice(*each.span)] - centre) / width, centre, width, location, scale)
            )
        return found

    def only(self, chosen: torch.Tensor, tuned: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        """`tuned` for the hierarchies that are chosen, along the last axis, and `others` for the rest."""
        owners = np.repeat(np.arange(len(self._sizes)) // 3, self._sizes)
        return tuned.where(chosen[..., owners], others)

    def to_inner(self, positions: torch.Tensor, effects: list[Effects], tuned: torch.Tensor) -> torch.Tensor:
        inner = positions.clone()
        for each, at, (switch, *observed) in zip(self.hierarchies, effects, self.parts(tuned), strict=True):
            (mean, sharpening), own = _conditional(at, *observed), inner[..., slice(*each.span)]
            own.copy_(((at.scores - mean) * sharpening).where(switch != 0, own))
        return inner

    def to_user(
        self, inner: torch.Tensor, tuned: torch.Tensor, evaluate: Evaluate
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As `UserCoordinates`, but interpreted, for many data sets."""
        positions, log_jacobians = inner.clone(), torch.zeros_like(inner[..., 0])
        for number, (switch, *observed) in enumerate(self.parts(tuned)):
            each = self.hierarchies[number]
            (at,) = self.effects(positions, evaluate, slice(number, number + 1))
            (mean, sharpening), own = _conditional(at, *observed), positions[..., slice(*each.span)]
            changed = at.prior_locations + at.prior_scales * (mean + own / sharpening)
            if coupling := each.coupling:  # the locations were those of `own`, and are linear in the block
                (coefficients,), shape = evaluate([coupling.coefficients], positions), each.prior.block.shape
                damping, moves = (x.reshape(-1, *shape) for x in (sharpening**-2, changed - own))
                coefficients = coefficients.reshape(-1, *coupling.coefficients.shape)
                changed = own + coupling.solve(coefficients, damping, moves).view_as(own)
            own.copy_(changed.where(switch != 0, own))
            log_jacobians += (at.prior_scales / sharpening).abs().log().where(switch != 0, 0.0).sum(-1)
        return positions, log_jacobians

    def fit(
        self, effects: list[Effects], gradients: torch.Tensor, tuned: torch.Tensor, with_prior: bool = True
    ) -> torch.Tensor:
        """New tuned values, all switched on. The gradients are in the inner coordinates of `tuned`.

        They are those of the whole density, or unless `with_prior`, of the likelihood alone.
        """
        fitted = []
        for each, at, (switch, *observed) in zip(self.hierarchies, effects, self.parts(tuned), strict=True):
            stretch = _conditional(at, *observed)[1].where(switch != 0, at.prior_scales)
            slopes = gradients[..., slice(*each.span)] * stretch + at.scores * with_prior
            fitted += [torch.ones_like(switch), *_observation(at, slopes)]
        # Both precisions must make the same change.
        return torch.cat(fitted, -1)[..., 0, :].float().nan_to_num(0.0, 0.0, 0.0).double()


def _conditional(
    at: Effects, precision: torch.Tensor, observation: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean of a standard score given its parents, and the reciprocal of its standard deviation."""
    pull = precision * at.scales
    sharpening = pull * at.scales + 1
    return (observation - at.locations) * pull / sharpening, sharpening.sqrt()


class UserCoordinates:
    """Maps inner points to the user's. It is compiled, so that bits do not depend on how many go at once."""

    def __init__(self, standardization: Standardization, backend: Backend) -> None:
        mapping = standardization.mapping
        path = "fused" if mapping.dim <= MAX_FUSED_DIM else None
        placement = choose_placement(
            mapping, _MANY_POINTS if path else usual_points(backend), backend, LEAPFROG_COST, path
        )
        self._density = compile_for_points(mapping, backend, placement=placement)

    def prepare(self) -> None:
        """Start compiling."""
        self._density.prepare(self._density.evaluate_kernel)

    def __call__(self, inner: torch.Tensor, tuned: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Of points shaped (..., dim). Also the log Jacobians of the change."""
        self._density.tune(tuned)
        log_jacobians, points = self._density.evaluate(inner.reshape(-1, inner.shape[-1]))
        return points.to(inner.dtype).view(inner.shape), log_jacobians.view(inner.shape[:-1])


def _observation(at: Effects, slopes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each element, the precision c and the value y. `slopes` are in the standard scores.

    They lack the prior's part. The slope in an effect e would be c (y - e), so this is a regression. It is
    exact for a normal likelihood however badly the draws have mixed.
    """
    effects, forces = at.locations + at.scales * at.scores, slopes / at.scales
    # Where the scale is small, the prior's part is large, and so is any error in taking it out.
    weights = at.scales.square()
    weights = weights.minimum(weights.median(-2, keepdim=True).values)
    weights = weights / weights.sum(-2, keepdim=True)
    forces = forces.nan_to_num(0.0, 0.0, 0.0)
    mean, force = (weights * effects).sum(-2, keepdim=True), (weights * forces).sum(-2, keepdim=True)
    effects, forces = effects - mean, forces - force
    leverage = weights * effects
    variance = (leverage * effects).sum(-2, keepdim=True)
    precision = -(leverage * forces).sum(-2, keepdim=True) / variance
    error = (leverage * (forces + precision * effects)).square().sum(-2, keepdim=True).sqrt() / variance
    precision = precision.clamp(min=0) + error  # too high is safe: it only centres a wide effect sooner
    return precision, mean + force / precision
