"""A change of variables that removes a model's funnels: its two directions, and its fit to draws.

compiler/rewrites/standardized.py has the formulas. *Inner* coordinates are the ones that a sampler moves.
"""

from typing import NamedTuple

import torch

from mixwell_kernels.compiler.rewrites.hierarchies import Hierarchy, find_hierarchies
from mixwell_kernels.compiler.rewrites.priors import Span
from mixwell_kernels.compiler.rewrites.standardized import standardize
from mixwell_kernels.density.base import LEAPFROG_COST, usual_points
from mixwell_kernels.density.choice import MAX_FUSED_DIM, choose_placement, compile_for_points
from mixwell_kernels.density.target import Target
from mixwell_kernels.runtime import Backend

_MANY_POINTS = 1 << 16  # as a block of draws has


class Effects(NamedTuple):
    """One hierarchy at some points. Each is (points, elements)."""

    scores: torch.Tensor
    prior_scales: torch.Tensor
    locations: torch.Tensor
    scales: torch.Tensor


class Standardization:
    """`tuned` vectors are float64. For each hierarchy they hold a switch, precisions and observations."""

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
        """Views of each hierarchy's switch, precisions and observations."""
        views = tuned.split(self._sizes)
        return [views[first : first + 3] for first in range(0, len(views), 3)]

    def switches(self, tuned: torch.Tensor | None) -> list[bool]:
        if tuned is None:
            return [False] * len(self.hierarchies)
        return torch.cat([switch for switch, *_ in self.parts(tuned)]).bool().tolist()

    def spans(self, tuned: torch.Tensor | None) -> list[Span]:
        """The coordinates that it changes."""
        return [x.span for x, on in zip(self.hierarchies, self.switches(tuned), strict=True) if on]

    def names(self, tuned: torch.Tensor | None) -> list[str]:
        """Of the parameters that it changes."""
        return list(dict.fromkeys(self._model.parameter_at(x.start)[0] for x in self.spans(tuned)))

    def effects(self, positions: torch.Tensor) -> list[Effects]:
        """At the user's positions."""
        nodes = [
            node for x in self.hierarchies for node in (x.prior.location, x.prior.scale, x.location, x.scale)
        ]
        values = iter(self._model.interpreter(positions.device).evaluate(nodes, positions))
        found = []
        for each in self.hierarchies:
            centre, width, location, scale = (
                next(values).reshape(len(positions), -1).nan_to_num_(x, x, x) for x in (0.0, 1.0, 0.0, 1.0)
            )
            found.append(Effects((positions[:, slice(*each.span)] - centre) / width, width, location, scale))
        return found

    def only(self, chosen: list[bool], tuned: torch.Tensor, others: torch.Tensor | None) -> torch.Tensor:
        """`tuned` for the chosen hierarchies, and `others` for the rest."""
        sizes = torch.tensor(self._sizes).view(-1, 3).sum(1)
        mask = torch.tensor(chosen).repeat_interleave(sizes).to(tuned.device)
        return torch.where(mask, tuned, 0.0 if others is None else others)

    def to_inner(self, positions: torch.Tensor, effects: list[Effects], tuned: torch.Tensor) -> torch.Tensor:
        inner = positions.clone()
        for each, at, on, (_, precision, observation) in zip(
            self.hierarchies, effects, self.switches(tuned), self.parts(tuned), strict=True
        ):
            if on:
                pull = precision * at.scales
                sharpening = pull * at.scales + 1
                mean = (observation - at.locations) * pull / sharpening
                inner[:, slice(*each.span)] = (at.scores - mean) * sharpening.sqrt()
        return inner

    def fit(
        self,
        effects: list[Effects],
        gradients: torch.Tensor,
        tuned: torch.Tensor | None,
        with_prior: bool = True,
    ) -> torch.Tensor:
        """New tuned values, all switched on. The gradients are in the inner coordinates of `tuned`.

        They are those of the whole density, or unless `with_prior`, of the likelihood alone.
        """
        fitted = []
        earlier = [None] * len(effects) if tuned is None else self.parts(tuned)
        for each, at, on, old in zip(self.hierarchies, effects, self.switches(tuned), earlier, strict=True):
            stretch = (1 + old[1] * at.scales.square()).sqrt() if old and on else at.prior_scales
            slopes = gradients[:, slice(*each.span)] * stretch + at.scores * with_prior
            fitted += [gradients.new_ones(1), *_observation(at, slopes)]
        # Both precisions must make the same change.
        return torch.cat(fitted).float().nan_to_num(0.0, 0.0, 0.0).double()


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
    weights = weights.minimum(weights.median(0).values)
    weights = weights / weights.sum(0)
    forces = forces.nan_to_num(0.0, 0.0, 0.0)
    mean, force = (weights * effects).sum(0), (weights * forces).sum(0)
    effects, forces = effects - mean, forces - force
    leverage = weights * effects
    variance = (leverage * effects).sum(0)
    precision = -(leverage * forces).sum(0) / variance
    error = (leverage * (forces + precision * effects)).square().sum(0).sqrt() / variance
    precision = precision.clamp(min=0) + error  # too high is safe: it only centres a wide effect sooner
    return precision, mean + force / precision
