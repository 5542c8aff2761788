"""The job that fits a mixture to each of many data sets."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mixwell_kernels import InputError
from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.fitting import fit_batch
from mixwell_kernels.mixture.limits import LIMITS
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.prior import Prior
from mixwell_kernels.mixture.rows import Rows, as_floats
from mixwell_kernels.runtime import Backend
from mixwell_server.jobs.work import Work
from mixwell_server.resources.gmm import GMM_STATE, GmmState, counting_rows, mixture_tensors
from mixwell_server.store.forms import JSON, TUPLE, Attributes, Nested, TensorDict, Via, fields_of

# Bytes of data times components times starts that take about a second, by whether the device is a GPU
_TURN_WORK = {True: 1 << 35, False: 1 << 28}
_USUAL_STARTS = 8
_OPTIONS = fields_of(
    FitOptions,
    n_components=TUPLE,
    covariance_types=TUPLE,
    column_names=TUPLE,
    prior=Nested(fields_of(Prior, mean=TUPLE, covariance=TUPLE)),
    init=Via(JSON, dump=lambda _: None),  # only its tensors are saved
)
_INIT = Via(TensorDict("init."), dump=lambda init: mixture_tensors(init) if init else {})


def _from_saved(options: FitOptions, init: dict[str, Any], missing: str) -> "GmmBatch":
    if init:
        mixture = Mixture(**init, covariance_type=options.covariance_types[0])
        options = dataclasses.replace(options, init=mixture)
    return GmmBatch(options, missing)


@dataclass(frozen=True)
class GmmBatch(Work[Rows, GmmState], kind=""):  # in format 1, a job that names no kind is this one
    """An entry has two slices: its rows, and their weights or None."""

    options: FitOptions
    missing: str

    form = Attributes({"options": Nested(_OPTIONS), "options.init": _INIT, "missing": JSON}, _from_saved)
    result_form = Via(Nested(GMM_STATE), key="gmm")
    unit_label = "fit_batch"

    @property
    def seed(self) -> int:
        return self.options.seed

    def first_turn_bytes(self, gpu: bool) -> int:
        """Each turn waits for its slowest fits, with most of the device idle, so small turns waste time."""
        options = self.options
        if options.tol < FitOptions.tol:  # the iterations cannot be foreseen
            return 0
        components = sum(options.n_components) * len(options.covariance_types)
        return _TURN_WORK[gpu] // (components * max(options.n_init or 0, _USUAL_STARTS))

    def prepare(self, tensors: Sequence[Any]) -> Rows:
        x, sample_weight = tensors
        return Rows.of(as_floats(x), sample_weight, self.missing)

    def prepare_adjacent(self, table: torch.Tensor, lengths: Sequence[int]) -> list[Rows] | None:
        return Rows.of_adjacent(table, lengths)

    def nbytes(self, prepared: Rows) -> int:
        return prepared.values.nbytes

    def least_result_bytes(self, shape: Sequence[int]) -> int:
        """Of the smallest candidate's parameters, for a table of this shape. One that is refused has none."""
        dim = shape[1] if len(shape) == 2 else 0
        if dim > LIMITS["gmm_columns_diagonal"]:
            return 0
        components = min(self.options.n_components)
        covariances = {"full": components * dim**2, "tied": dim**2, "diag": components * dim, "spherical": 0}
        return 8 * (components * dim + min(covariances[kind] for kind in self.options.covariance_types))

    def compute(
        self, inputs: Sequence[Rows], backend: Backend, check_cancelled: CheckCancelled
    ) -> list[GmmState | InputError]:
        return [
            fit if isinstance(fit, InputError) else GmmState.fitted(fit, self.options, self.missing)
            for fit in fit_batch(inputs, self.options, backend.device, counting_rows(check_cancelled))
        ]

    def result_bytes(self, result: GmmState) -> int:
        """Quicker than a search of all its fields, which matters for thousands of small fits."""
        return result.nbytes

    def from_worker(self, result: GmmState, path_suffix: str, device: str) -> GmmState:
        return dataclasses.replace(result, path=result.path + path_suffix, device=device)
