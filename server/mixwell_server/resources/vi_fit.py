"""A variational fit that lives between calls."""

import dataclasses
from typing import Self

import numpy as np
import torch

from mixwell_kernels.cancel import CheckCancelled
from mixwell_kernels.density.choice import Placement, compile_for_points
from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.runtime import backend_for
from mixwell_kernels.vi.assessment import Assessment, assess
from mixwell_kernels.vi.family import Approximation
from mixwell_kernels.vi.fit import Fit, FitState
from mixwell_kernels.vi.options import Options
from mixwell_server.base import metrics
from mixwell_server.resources.recipes import load_recipe, save_recipe
from mixwell_server.resources.resource import Resource, Snapshot

_PLAIN_FIELDS = ("seed", "team", "status", "stage", "stage_start", "quiet_steps", "path")


class ViFit(Resource):
    kind = "vi"

    def __init__(self, spec: TargetSpec, fit: Fit) -> None:
        super().__init__()
        self.spec, self.fit = spec, fit
        self._assessed: tuple[int, Assessment] | None = None

    def step(self, check_cancelled: CheckCancelled) -> None:
        self.fit.step(check_cancelled)
        metrics.VI_STEPS.inc()
        if self.fit.state.status != "running":
            metrics.VI_FITS.labels(self.fit.state.status).inc()

    def assessment(self, check_cancelled: CheckCancelled) -> Assessment:
        if self._assessed is None or self._assessed[0] != self.fit.state.steps:
            self._assessed = self.fit.state.steps, assess(self.fit, check_cancelled)
        return self._assessed[1]

    def snapshot(self) -> Snapshot:
        state = self.fit.state
        fields = {name: getattr(state, name) for name in _PLAIN_FIELDS}
        fields |= {"options": dataclasses.asdict(state.options), "warnings": list(state.warnings)}
        history = np.array(state.history, np.float64).reshape(-1, 2, state.approximation.size)
        arrays = vars(state.approximation) | {"trace": np.array(state.trace), "history": history}
        return save_recipe(
            self.spec, fields, {name: torch.from_numpy(array) for name, array in arrays.items()}
        )

    @classmethod
    def restore(cls, snapshot: Snapshot, device: torch.device) -> Self:
        spec, tensors = load_recipe(snapshot, torch.device("cpu"))
        fields, backend = snapshot.fields, backend_for(device)
        state = FitState(
            Options(**fields["options"]),
            approximation=Approximation(*(tensors[name].numpy() for name in ("means", "scales", "logits"))),
            trace=tuple(tensors["trace"].tolist()),
            warnings=list(fields["warnings"]),
            history=[(move, fall) for move, fall in tensors["history"].numpy()],
            **{name: fields[name] for name in _PLAIN_FIELDS if name in fields},
        )
        density = compile_for_points(spec.build(), backend, placement=Placement(state.path, state.team))
        return cls(spec, Fit.of(density, state))
