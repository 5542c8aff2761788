"""Checks compiled code against values that the model's own library computed."""

import math
from dataclasses import dataclass, field, replace

import torch

from mixwell_kernels.checks import check_range, check_shape
from mixwell_kernels.compiler import Model, Node, System, element_name, gradients
from mixwell_kernels.density.base import Density
from mixwell_kernels.density.eigenvector_signs import require_any_signs
from mixwell_kernels.errors import InputError

MAX_POINTS = 16
_LOOSE_TOLERANCE = 0.02
_VARIABLE_TOLERANCE = 1e-3  # a derived value may be rounded, or come from a badly conditioned matrix
_CANCELLATION_TOLERANCE = 0.25  # of a logarithm whose argument has no correct digit left
_REMEDY = (
    "The function may depend on something besides its arguments, or use a parameter's value outside "
    "tensor operations; write it with tensor operations alone"
)
_SOLVER_REMEDY = (
    "The two solvers of its differential equation may differ: tighten rtol and atol, and if the flow has "
    "short pulses, bound the length of a step. "
)
# A solver's tolerances hold for one step. Errors add up over the steps, and the likelihood magnifies them.
_SOLVER_ERROR_GROWTH = 1000
_MAX_SOLVER_TOLERANCE = 0.05


@dataclass(frozen=True)
class Probe:
    positions: torch.Tensor
    values: torch.Tensor
    gradients: torch.Tensor  # entries that are not finite are not compared
    tolerance: float
    variables: dict[str, torch.Tensor] = field(default_factory=dict)  # each (points, ...)
    loose_tolerance: float = _LOOSE_TOLERANCE  # at all points but the best

    def verify(self, density: Density, model: Model | None = None) -> None:
        """A density of many data sets needs `model`: the same one, with the probed set's data as its own."""
        target = density.target
        check_shape("the probe's positions", self.positions, "points", target.dim)
        check_range("the probe's number of points", len(self.positions), 1, MAX_POINTS)
        check_shape("the probe's values", self.values, len(self.positions))
        check_shape("the probe's gradients", self.gradients, *self.positions.shape)
        model = model or target.model
        require_any_signs(model, self.positions)
        values, slopes = (result.cpu() for result in density.evaluate(self.positions))
        probe, remedy = self, _SOLVER_REMEDY * bool(target.systems) + _REMEDY
        if target.systems:
            probe, kept = self._allowing_for_solvers(target.systems, values)
            values, slopes = values[kept], slopes[kept]
            if not values.isfinite().any() and (failed := model.failed_requirement(probe.positions)):
                remedy = f"There {failed} fails"
        marginal = probe._marginal(model)
        difference = marginal._difference(model, values, slopes)
        if difference and not marginal._library_loses_tails(model, values, slopes):
            summed = ", summed over its discrete latents," * bool(model.log_conditional)
            raise InputError(f"at a test point the model's function{summed} {difference}. {remedy}")
        probe._verify_variables(model)

    def _marginal(self, model: Model) -> "Probe":
        """A library gives log p(position, latents), at the latents that the graph draws there.

        Less log p(latents | position), that is the sum over all latents, whichever were drawn. So a wrong sum
        or a wrong conditional shows, and nothing has to be enumerated.
        """
        if not model.log_conditional:
            return self
        values, slopes = _value_and_gradient(model, model.log_conditional, self.positions)
        return replace(
            self, values=self.values - values.nan_to_num(0, 0, 0), gradients=self.gradients - slopes
        )

    def _verify_variables(self, model: Model) -> None:
        """As with the density, one point must agree closely. Most must agree roughly."""
        names, usable = model.chosen_variables(list(self.variables)), self.values.isfinite()
        if not self.variables or not usable.any():
            return
        points = self.positions.to("cpu", torch.float64)[usable]
        values = model.host.evaluate([model.variables[name] for name in names], points)
        for name, whole in zip(names, values, strict=True):
            given = self.variables[name]
            found = whole[tuple(map(slice, given.shape[: whole.ndim]))]  # a batch's graph has more rows
            check_shape(f"the probe's {name[:80]!r}", given, len(usable), *found.shape[1:])
            if not given.numel():
                continue
            wanted, found = (x.double().reshape(len(points), -1) for x in (given[usable], found))
            sizes = wanted.nan_to_num(0, 0, 0).abs()
            errors = (found - wanted).abs() / (1 + sizes + 1e-3 * sizes.amax(1, keepdim=True))
            errors = errors.nan_to_num(math.inf).where(wanted.isfinite(), 0.0)
            worst = errors.amax(1)
            if (
                worst.min() > max(self.tolerance, _VARIABLE_TOLERANCE)
                or worst.median() > self.loose_tolerance
            ):
                point, at = divmod(int(errors.argmax()), errors.shape[1])
                raise InputError(
                    f"at a test point the model's function gives {element_name(name, given.shape[1:], at)} = "
                    f"{wanted[point, at]:.12g}, but its graph gives {found[point, at]:.12g}. Write that "
                    "value another way, or leave it out of the model and compute it from the draws"
                )

    def _allowing_for_solvers(
        self, systems: list[System], values: torch.Tensor
    ) -> tuple["Probe", torch.Tensor]:
        """Also which points it keeps. Two solvers give up at different points, so those are left out."""
        error = _SOLVER_ERROR_GROWTH * max(max(x.solver.rtol, x.solver.atol) for x in systems)
        tolerance = max(self.tolerance, min(error, _MAX_SOLVER_TOLERANCE))
        kept = values.isfinite() & self.values.isfinite()
        kept |= ~kept.any()
        # Libraries miss the slope in the time at which a flow jumps.
        slopes = self.gradients * (math.nan if any(x.has_moving_breaks for x in systems) else 1)
        loose = max(self.loose_tolerance, 10 * tolerance)
        variables = {name: x[kept] if len(x) == len(kept) else x for name, x in self.variables.items()}
        return Probe(self.positions[kept], self.values[kept], slopes[kept], tolerance, variables, loose), kept

    def _library_loses_tails(self, model: Model, values: torch.Tensor, slopes: torch.Tensor) -> bool:
        """Whether the rewrite for stable tails accounts for a difference.

        The graph as the client wrote it must match the library, overflows included, and the compiled code
        must match the rewritten graph. Where the library is finite, it must still be roughly right.
        """
        if not model.as_written:
            return False
        wanted = self.values.double()
        near = (values - wanted).abs() <= _CANCELLATION_TOLERANCE * (1 + wanted.abs())
        if (wanted.isfinite() & ~near).any():
            return False
        stable = Probe(self.positions, *_interpreted(model, self.positions), self.tolerance)
        written = _interpreted(model.as_written, self.positions)
        # Slopes mean nothing where the library has overflowed.
        library = replace(self, gradients=self.gradients.where(wanted.isfinite()[:, None], math.nan))
        return not library._difference(model, *written) and not stable._difference(model, values, slopes)

    def _difference(self, model: Model, values: torch.Tensor, found: torch.Tensor) -> str | None:
        wanted, slopes = self.values.double(), self.gradients.double()
        compared = values.isfinite() | wanted.isfinite()
        value_errors = ((values - wanted).abs() / (1 + wanted.abs())).nan_to_num(math.inf)
        # Terms that cancel leave an error in proportion to the largest of them.
        sizes = slopes.nan_to_num(0, 0, 0).abs()
        slope_errors = (found - slopes).abs() / (1 + sizes + 1e-3 * sizes.amax(1, keepdim=True))
        slope_errors = torch.where(slopes.isfinite(), slope_errors.nan_to_num(math.inf) / 10, 0.0)
        # Where a model saturates, as a probit does, two libraries round differently. So one point must
        # agree closely, and the others roughly.
        exact = compared & (torch.maximum(value_errors, slope_errors.amax(1)) <= self.tolerance)
        wrong = compared & (value_errors > self.loose_tolerance if exact.any() else ~exact)
        if not wrong.any():
            return None
        point = int(wrong.nonzero()[0])
        difference = f"gives {wanted[point]:.12g}, but its graph gives {values[point]:.12g}"
        if value_errors[point] <= self.tolerance:
            at = int(slope_errors[point].argmax())
            name = model.coordinate_name(at)
            theirs, ours = slopes[point, at], found[point, at]
            difference = f"has the slope {theirs:.9g} in {name}, but its graph has {ours:.9g}"
        return difference


def _interpreted(model: Model, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    value, violations = model.log_density(), model.violations()
    values, slopes = _value_and_gradient(model, value, positions)
    (failed,) = model.host.evaluate([violations], positions.to("cpu", torch.float64))
    return values.masked_fill(failed > 0, -math.inf), slopes


def _value_and_gradient(
    model: Model, value: Node, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    nodes = [value, *gradients(value, list(model.parameters.values()), model.host)]
    values, *parts = model.host.evaluate(nodes, positions.to("cpu", torch.float64))
    return values, torch.cat([x.reshape(len(values), x[0].numel()) for x in parts], 1)
