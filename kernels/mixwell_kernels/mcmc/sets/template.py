"""A model that many data sets share, ready to be compiled once for all."""

from collections.abc import Collection, Mapping

import torch

from mixwell_kernels.compiler import Interpreter, Node
from mixwell_kernels.compiler.graph.check import wrong_indices
from mixwell_kernels.compiler.graph.interpret import DependsOnSetError
from mixwell_kernels.density.fused.density import FusedDensity, choose_team
from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.density.spread import spread_of
from mixwell_kernels.density.standardization import Standardization
from mixwell_kernels.density.target import Target
from mixwell_kernels.mcmc.sampler import Sampler
from mixwell_kernels.runtime import Backend

# Past these, one data set's chains keep a device busy, or need more than this warm-up does.
MAX_DIM = 512
MAX_INSTRUCTIONS = 1 << 21  # of a gradient
MAX_CHAINS = 64  # of one data set
_USUAL_CHAINS = 2048  # in a launch. The team decides the bits, so it must not follow their true number.


class Template:
    def __init__(
        self, spec: TargetSpec, per_set: Collection[str], sampler: Sampler, backend: Backend
    ) -> None:
        self.target, self.backend = spec.build(per_set), backend
        self.nodes = {name: self.target.model.data[name] for name in per_set}
        self.standardization = Standardization.of(self.target) if sampler.standardizes else None
        self.inner = self.standardization.inner if self.standardization else self.target
        self.team = 1
        # Without the first data set's start, on which the others must not depend.
        spans = [each.span for each in self.standardization.hierarchies] if self.standardization else []
        self.spread = spread_of(Target(self.target.model)).standard_in(spans)

    @classmethod
    def of(
        cls, spec: TargetSpec, per_set: Collection[str], sampler: Sampler, backend: Backend
    ) -> "Template | None":
        """None if each data set must be compiled and sampled by itself. Its code is all generated here, so
        threads can share the result."""
        try:
            template = cls(spec, per_set, sampler, backend)
            if template.target.dim > MAX_DIM or template.inner.instructions(1) > MAX_INSTRUCTIONS:
                return None
            template.team = choose_team(template.inner, _USUAL_CHAINS, backend, sampler.step_cost)
            for dtype in torch.float32, torch.float64:
                FusedDensity(template.inner, backend, template.team, dtype)
        except DependsOnSetError:
            return None
        return template

    def has_right_indices(self, data: Mapping[Node, torch.Tensor]) -> torch.Tensor:
        """For each data set. Nothing may read by an index before this has passed it."""
        right = torch.ones(len(next(iter(data.values()))), dtype=torch.bool)
        for node, size in self.target.model.set_indices:  # in order, since one may read by an earlier one
            if right.any():
                passed = Interpreter(torch.device("cpu"), {x: values[right] for x, values in data.items()})
                try:
                    right[right.clone()] = ~wrong_indices(passed.fold_each(node), size).flatten(1).any(1)
                except (IndexError, RuntimeError):  # in a scan; the data sets' own checks will say which
                    right[:] = False
        return right
