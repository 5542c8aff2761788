"""Importance sampling."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mixwell.calls.chains import Names
from mixwell.calls.vi import ViFit
from mixwell.errors import InvalidArgumentError, PreconditionError, emit
from mixwell.export import element_labels
from mixwell.modeling.targets import Target, encode_target
from mixwell.posterior import Draws
from mixwell.progress import waiting
from mixwell.v1 import importance_pb2 as pb
from mixwell.wire.arguments import as_count, as_names, as_seed, as_text, optional
from mixwell.wire.handles import Calls, execution_fields
from mixwell.wire.transport import Transport

if TYPE_CHECKING:
    import pandas

Array = NDArray[np.float64]
_MOMENTS = ("mean", "mean_error", "variance", "variance_error")


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedEstimates:
    """Self-normalised estimates, with standard errors. Arrays are (dim,), in unconstrained coordinates."""

    mean: Array
    ess: float
    log_evidence: float
    mean_error: Array | None = None
    variance: Array | None = None
    variance_error: Array | None = None
    log_evidence_error: float | None = None
    _table: tuple[list[str], Array] | None = field(default=None, repr=False)

    def summary(self) -> "pandas.DataFrame":
        """The mean, variance and sd of every element of every variable, constrained and by name."""
        import pandas

        if self._table is None:
            raise PreconditionError(
                "there is no summary with diagnostics=False; call importance() without it"
            )
        table = pandas.DataFrame(self._table[1], self._table[0], _MOMENTS, copy=True)
        return table.assign(sd=np.sqrt(table["variance"]))


@dataclass(frozen=True, eq=False, kw_only=True)
class ImportanceEstimate(WeightedEstimates):
    """The estimates from the weights as they are; `smoothed` has those from Pareto-smoothed weights.

    `seed` is None where nothing was drawn. What was not asked for is None too.
    """

    n: int
    seed: int | None
    warnings: list[str]
    device: str
    precision: str
    path: str
    pareto_k: float | None = None
    smoothed: WeightedEstimates | None = None
    log_weights: Array | None = field(default=None, repr=False)  # smoothed and normalised, (n,)
    draws: Draws | None = field(default=None, repr=False)  # resampled: constrained, by name, as one chain
    indices: NDArray[np.int64] | None = field(default=None, repr=False)  # which sample each of those is


class ImportanceCalls(Calls):
    def importance(
        self,
        target: Target | None = None,
        proposal: Target | ViFit | None = None,
        samples: Any = None,
        n: int | None = None,
        *,
        log_weights: Any = None,
        resample: int = 0,
        variables: Names = None,
        return_weights: bool | None = None,
        diagnostics: bool = True,
        seed: int | None = None,
        precision: str = "auto",
        progress: bool | None = None,
    ) -> ImportanceEstimate:
        """Estimate any target's moments and evidence by weighing draws from a proposal.

        The proposal is a Gaussian, a mixture, a fitted GMM or a VI fit, over the target's unconstrained
        coordinates. Give your own `samples` (n, dim) of it, or `n`: the server then makes that many draws,
        and does not store them. Or give `log_weights` (n,) in place of both densities, with or without
        `samples`; the smoothed weights then come back by default. `resample` draws that many again, with
        replacement, by the smoothed weights. Between two mixtures, `diagnostics=False` computes only `mean`,
        `ess` and `log_evidence`, which is several times quicker.
        """
        if isinstance(samples, int | float):
            raise InvalidArgumentError(f"samples is {samples}; for that many draws, pass n={samples}")
        if isinstance(samples, Draws):
            raise InvalidArgumentError(
                "samples holds constrained draws by name; pass an unconstrained (n, dim) array, or pass n in "
                "its place, and the server draws from the proposal"
            )
        if log_weights is None and (samples is None) == (n is None):
            raise InvalidArgumentError(
                "give exactly one of samples (draws from the proposal) and n (how many to draw)"
            )
        weighed = log_weights is not None
        request = pb.EstimateImportanceRequest(
            n=optional(as_count, "n", n),
            seed=as_seed(seed),
            precision=as_text("precision", precision),
            resample=as_count("resample", resample, 0),
            variables=as_names(variables),
            return_weights=weighed if return_weights is None else bool(return_weights),
            skip_diagnostics=not diagnostics,
        )
        if weighed and not (target is None and proposal is None and n is None):
            raise InvalidArgumentError(
                "log_weights takes the place of target, proposal and n; leave those out"
            )
        with self._transport.sending() as send:
            if weighed:
                request.log_weights.CopyFrom(send("log_weights", log_weights))
            else:
                with waiting("Tracing", progress):
                    request.target.CopyFrom(encode_target("target", target, send))
                if isinstance(proposal, ViFit):
                    request.proposal_id = proposal.id
                elif isinstance(proposal, Target):
                    request.proposal.CopyFrom(encode_target("proposal", proposal, send))
                else:
                    raise InvalidArgumentError(
                        f"proposal is a {type(proposal).__name__}; pass a Gaussian, a Mixture, a fitted GMM "
                        "or a VI fit. For any other proposal, pass log_weights and samples"
                    )
            if samples is not None:
                request.samples.CopyFrom(send("samples", samples))
            with waiting("Compiling and weighing", progress):
                reply = self._transport.call(request)
        return _decode(self._transport, reply, request.seed if request.n or request.resample else None)


def _decode(
    transport: Transport, reply: pb.EstimateImportanceResponse, seed: int | None
) -> ImportanceEstimate:
    mean = transport.array(reply.mean)
    places = {v.name: (np.arange(math.prod(v.shape)) + v.first).reshape(v.shape) for v in reply.variables}
    labels = [label for name, place in places.items() for label in element_labels(name, place.shape)]
    named = [column for place in places.values() for column in place.flat]

    def estimates(message: pb.WeightedEstimates) -> dict[str, Any]:
        moments = np.stack([transport.array(getattr(message, name)) for name in _MOMENTS])
        fields = {name: getattr(message, name) for name in ("ess", "log_evidence", "log_evidence_error")}
        fields |= zip(_MOMENTS, moments[:, : len(mean)], strict=True)
        return fields | {"_table": (labels, moments.T[named])}

    found: dict[str, Any] = {"mean": mean, "ess": reply.ess, "log_evidence": reply.log_evidence}
    if reply.HasField("raw"):
        found = estimates(reply.raw)
        found |= {"smoothed": WeightedEstimates(**estimates(reply.smoothed)), "pareto_k": reply.pareto_k}
    if reply.HasField("log_weights"):
        found["log_weights"] = transport.array(reply.log_weights)
    if reply.HasField("resampled"):
        rows = transport.array(reply.resampled)[None]
        found["draws"] = Draws({name: rows[..., place] for name, place in places.items()}, {})
        found["indices"] = transport.array(reply.resampled_indices)
    found |= execution_fields(reply.execution)
    return ImportanceEstimate(n=reply.n, seed=seed, warnings=emit(reply.warnings), **found)
