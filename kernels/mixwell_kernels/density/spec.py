"""A target as plain values, which can be saved and built again."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from mixwell_kernels.compiler import NodeSpec, check_model, with_stable_tails
from mixwell_kernels.density.builtin import mixture_target, regression_target
from mixwell_kernels.density.target import Target
from mixwell_kernels.errors import InputError
from mixwell_kernels.gaussians.parameters import Mixture


@dataclass(frozen=True)
class TargetSpec:
    kind: Literal["mixture", "regression", "graph"]
    fields: dict[str, Any]  # JSON values
    tensors: dict[str, torch.Tensor]

    @classmethod
    def of_mixture(cls, mixture: Mixture) -> "TargetSpec":
        tensors = {"weights": mixture.weights, "means": mixture.means, "covariances": mixture.covariances}
        return cls("mixture", {"covariance_type": mixture.covariance_type}, tensors)

    def build(self, per_set: Collection[str] = ()) -> Target:
        """Checks a regression or a graph; a mixture was checked when it was made. See `check_model`."""
        if self.kind == "mixture":
            return mixture_target(Mixture(covariance_type=self.fields["covariance_type"], **self.tensors))
        if self.kind == "regression":
            return regression_target(self.tensors["x"], self.tensors["y"], **self.fields)
        specs = [
            NodeSpec(op, tuple(inputs), tuple(attributes), tuple(shape), *rest)
            for op, inputs, attributes, shape, *rest in self.fields["nodes"]
        ]
        model = check_model(specs, self.tensors, self.fields["terms"], self.fields["variables"], per_set)
        target = Target(with_stable_tails(model))
        if start := self.fields.get("start"):
            target.start = np.array(start)
            if len(start) != target.dim or not np.isfinite(target.start).all():
                raise InputError(f"the graph's start must be {target.dim} finite numbers, or be left out")
        return target
