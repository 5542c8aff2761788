"""A page of a job's mixtures as columns, which costs far less than a message for each."""

from typing import Any

import torch

from mixwell.v1 import jobs_pb2 as pb
from mixwell.wire import codec
from mixwell_server.resources.gmm import GmmState
from mixwell_server.rpc.call import Call

_FIGURES = "log_likelihood", "bic", "converged", "iterations", "starts"
_FIGURE_BYTES = 40


class GmmColumns:
    """All fits come from one job, so those of one width have the same settings and seed."""

    def __init__(self) -> None:
        self._alike: dict[tuple[Any, ...], dict[int, GmmState]] = {}

    def add(self, entry: int, state: GmmState) -> int:
        """Returns the bytes that it adds, or 0 if the fit needs a message of its own."""
        mixture, report = state.mixture, state.report
        if not report or state.warnings or report.counts or len(report.candidates) != 1:
            return 0
        size = state.nbytes + _FIGURE_BYTES
        if size > codec.CHUNK_BYTES or report.candidates[0].collapsed:
            return 0
        key = mixture.means.shape, mixture.covariance_type, state.precision, state.path, state.device
        self._alike.setdefault(key, {})[entry] = state
        return size

    def encode(self, call: Call, page: pb.ListJobResultsResponse) -> None:
        for fits in self._alike.values():
            states = list(fits.values())
            first, reports = states[0], [state.report for state in states if state.report]
            message = page.gmm_columns.add(
                entries=fits,
                settings=vars(first.settings) | {"rows_seen": 0},
                execution=call.execution(first.precision, first.path, first.device),
                seed=reports[0].seed,
                floors=codec.encode(torch.stack([state.floors for state in states]).numpy()),
                rows_seen=[state.settings.rows_seen for state in states],
                **{name: [getattr(report, name) for report in reports] for name in _FIGURES},
            )
            message.parameters.covariance_type = first.mixture.covariance_type
            for name in "weights", "means", "covariances":
                stacked = torch.stack([getattr(state.mixture, name) for state in states])
                getattr(message.parameters, name).CopyFrom(codec.encode(stacked.numpy()))
