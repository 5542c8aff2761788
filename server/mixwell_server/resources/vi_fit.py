"""A variational fit that lives between calls."""

from typing import ClassVar, Self

import numpy as np
import torch

from mixwell_kernels.density.choice import Placement, compile_for_points
from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.vi.assessment import Assessment, assess
from mixwell_kernels.vi.evaluator import Evaluator
from mixwell_kernels.vi.family import Approximation
from mixwell_kernels.vi.fit import Fit, FitState
from mixwell_kernels.vi.options import Options
from mixwell_server.base import metrics
from mixwell_server.cluster.pool import Hardware
from mixwell_server.resources.footprint import Footprint, target_footprint, tensor_bytes
from mixwell_server.resources.resource import TARGET_SPEC, Resource
from mixwell_server.store.forms import COPIED_TENSOR, LIST, Nested, Via, fields_of

_ARRAY = Via(COPIED_TENSOR, lambda array: torch.from_numpy(np.array(array, np.float64)), torch.Tensor.numpy)
_STATE = fields_of(
    FitState,
    options=Nested(fields_of(Options)),
    approximation=fields_of(Approximation, _ARRAY),
    trace=Via(_ARRAY, load=lambda elbos: tuple(elbos.tolist())),
    warnings=LIST,
    history=Via(_ARRAY, load=lambda pairs: [(move, fall) for move, fall in pairs]),
)


class ViFit(Resource):
    kind = "vi"
    form: ClassVar = {"spec": TARGET_SPEC, "fit.state": _STATE}

    def __init__(self, spec: TargetSpec, fit: Fit) -> None:
        self.spec, self.fit = spec, fit
        self._assessed: tuple[int, Assessment] | None = None

    def footprint(self) -> Footprint:
        own = Footprint.on_host(tensor_bytes(self.fit.state.approximation))
        return own.plus(target_footprint(self.spec, self.fit.target, compiled=True))

    def step(self, check_cancelled: CheckCancelled) -> None:
        self.fit.step(check_cancelled)
        metrics.VI_STEPS.inc()
        if self.fit.state.status != "running":
            metrics.VI_FITS.labels(self.fit.state.status).inc()

    def assessment(self, check_cancelled: CheckCancelled) -> Assessment:
        if self._assessed is None or self._assessed[0] != self.fit.state.steps:
            self._assessed = self.fit.state.steps, assess(self.fit, check_cancelled)
        return self._assessed[1]

    @classmethod
    def from_saved(cls, hardware: Hardware, spec: TargetSpec, state: FitState) -> Self:
        placement = Placement(state.path, state.team)
        density = compile_for_points(spec.build(), hardware.backend, placement=placement)
        return cls(spec, Fit(Evaluator(density), state))
