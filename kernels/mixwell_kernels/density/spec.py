"""A target as plain values, which can be saved and built again."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from mixwell_kernels.compiler import NodeSpec, check_model
from mixwell_kernels.density.builtin import mixture_density, regression_density
from mixwell_kernels.density.target import Density
from mixwell_kernels.errors import InputError
from mixwell_kernels.gaussians.parameters import Mixture


@dataclass(frozen=True)
class Recipe:
    kind: Literal["mixture", "regression", "graph"]
    fields: dict[str, Any]  # JSON values
    tensors: dict[str, torch.Tensor]

    @classmethod
    def of_mixture(cls, mixture: Mixture) -> "Recipe":
        tensors = {"weights": mixture.weights, "means": mixture.means, "covariances": mixture.covariances}
        return cls("mixture", {"covariance_type": mixture.covariance_type}, tensors)

    def build(self) -> Density:
        """Checks a regression or a graph; a mixture was checked when it was made."""
        if self.kind == "mixture":
            return mixture_density(Mixture(covariance_type=self.fields["covariance_type"], **self.tensors))
        if self.kind == "regression":
            return regression_density(self.tensors["x"], self.tensors["y"], **self.fields)
        specs = [
            NodeSpec(op, tuple(inputs), tuple(attributes), tuple(shape), *rest)
            for op, inputs, attributes, shape, *rest in self.fields["nodes"]
        ]
        density = Density(check_model(specs, self.tensors, self.fields["terms"], self.fields["variables"]))
        if start := self.fields.get("start"):
            density.start = np.array(start)
            if len(start) != density.dim or not np.isfinite(density.start).all():
                raise InputError(f"the graph's start must be {density.dim} finite numbers, or be left out")
        return density
