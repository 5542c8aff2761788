"""Importance sampling."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.arguments import as_count, as_seed, as_text
from mixwell.errors import InvalidArgumentError, emit
from mixwell.handles import Calls
from mixwell.targets import Target, encode_target
from mixwell.v1 import importance_pb2


@dataclass(frozen=True, eq=False)
class ImportanceEstimate:
    """Self-normalised estimates. `seed` is None where the samples were given."""

    mean: NDArray[np.float64]
    ess: float
    log_evidence: float
    n: int
    seed: int | None
    warnings: list[str]
    device: str
    precision: str
    path: str


class ImportanceCalls(Calls):
    def importance(
        self,
        target: Target,
        proposal: Target,
        samples: Any = None,
        n: int | None = None,
        *,
        seed: int | None = None,
        precision: str = "auto",
    ) -> ImportanceEstimate:
        """Estimate the target's mean by weighing draws from the proposal.

        Give your own `samples` (n, dim) of the proposal, or `n`: the server then makes that many
        draws, and stores none. Both densities are Gaussians, mixtures or fitted GMMs.
        """
        if (samples is None) == (n is None):
            raise InvalidArgumentError(
                "give exactly one of samples (draws from the proposal) and n (how many to draw)"
            )
        count, seed = None if n is None else as_count("n", n), as_seed(seed)
        with self._transport.sending() as send:
            reply = self._transport.call(
                importance_pb2.EstimateImportanceRequest(
                    precision=as_text("precision", precision),
                    target=encode_target("target", target, send),
                    proposal=encode_target("proposal", proposal, send),
                    samples=send.optional("samples", samples),
                    n=count,
                    seed=seed,
                )
            )
        return ImportanceEstimate(
            mean=self._transport.array(reply.mean),
            ess=reply.ess,
            log_evidence=reply.log_evidence,
            n=reply.n,
            seed=None if n is None else seed,
            warnings=emit(reply.warnings),
            device=reply.execution.device,
            precision=reply.execution.precision,
            path=reply.execution.path,
        )
