"""What a VAE's calls return."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from mixwell.calls.seeded import SeededArray
from mixwell.v1 import tensor_pb2


@dataclass(frozen=True, eq=False)
class Elbo:
    """One-draw estimates in nats, each (rows,): elbo = -(recon + kl)."""

    elbo: NDArray[Any]
    recon: NDArray[Any]
    kl: NDArray[Any]
    seed: int
    device: str
    precision: str
    path: str
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class VaeFit:
    """One call of `Vae.fit`. The ELBOs are means in nats a row, with an entry for each of its epochs."""

    elbo: NDArray[Any]  # of the training rows, each at the weights that its step began with
    validation_elbo: NDArray[Any] | None  # at each epoch's last weights
    diverged: bool  # an epoch gave values that are not finite: it was dropped, and training stopped
    seed: int
    device: str
    precision: str
    path: str
    warnings: list[str]

    @property
    def epochs(self) -> int:
        return len(self.elbo)


class History(NamedTuple):
    """As in `VaeFit`, with NaN for epochs that had no validation rows."""

    elbo: NDArray[Any]
    validation_elbo: NDArray[Any]


class Encoding(NamedTuple):
    """Diagonal Gaussian posteriors. Each array is (rows, latent_dim)."""

    mu: NDArray[Any]
    log_var: NDArray[Any]


class VaeArray(SeededArray):
    """A random result that also says how it was made."""

    server_device: str  # `device` belongs to NumPy
    precision: str
    path: str
    warnings: list[str]

    @classmethod
    def made(cls, array: NDArray[Any], seed: int, execution: tensor_pb2.Execution) -> Self:
        result = cls.of(array, seed)
        result.server_device, result.warnings = execution.device, []
        result.precision, result.path = execution.precision, execution.path
        return result


class LogLikelihood(VaeArray):
    """(rows,), in nats."""

    ess: NDArray[Any]  # the effective sample size of each row's importance weights
