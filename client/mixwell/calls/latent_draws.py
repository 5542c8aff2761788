"""Reparameterised draws."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.v1 import variational_pb2
from mixwell.wire.arguments import as_seed
from mixwell.wire.handles import Calls, execution_fields


@dataclass(frozen=True, eq=False)
class LatentDraws:
    """One draw a row. `components` is None unless the rows are mixtures."""

    z: NDArray[Any]
    log_q: NDArray[Any]
    components: NDArray[np.int64] | None
    seed: int
    device: str
    precision: str
    path: str
    warnings: list[str] = field(default_factory=list)


class LatentCalls(Calls):
    def reparameterize(
        self, mu: Any, log_var: Any, logits: Any = None, *, seed: int | None = None
    ) -> LatentDraws:
        """Draw z = mu + exp(log_var / 2) * noise for each row, with its log density.

        `mu` and `log_var` are (rows, dim), or (rows, components, dim) for a mixture. Its `logits` are
        (components,) or (rows, components); None means equal weights.
        """
        transport, seed = self._transport, as_seed(seed)
        arrays = {"mu": mu, "log_var": log_var} | ({} if logits is None else {"logits": logits})
        reply = transport.call_with(variational_pb2.ReparameterizeRequest(seed=seed), **arrays)
        z, log_q = transport.array(reply.z), transport.array(reply.log_q)
        components = transport.array(reply.components) if reply.HasField("components") else None
        return LatentDraws(z, log_q, components, seed, **execution_fields(reply.execution))
