"""Variational autoencoders."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.arguments import as_count, as_seed, as_text
from mixwell.errors import InvalidArgumentError
from mixwell.handles import Calls, Handle
from mixwell.transport import Transport
from mixwell.v1 import tensor_pb2, vae_pb2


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


class Vae(Handle):
    """A VAE on the server. `seed` is that of its random weights, if this handle made them."""

    def __init__(self, transport: Transport, message: vae_pb2.Vae, seed: int | None = None) -> None:
        super().__init__(transport, message.resource.id)
        self.input_dim, self.hidden_dim = message.input_dim, message.hidden_dim
        self.latent_dim, self.precision, self.seed = message.latent_dim, message.precision, seed

    def elbo(self, x: Any, *, seed: int | None = None, tf32: bool = False) -> Elbo:
        """The evidence lower bound of each row of `x`, whose values lie in [0, 1].

        `tf32` lets large float32 batches use a GPU's tensor cores, for about three digits.
        """
        if not isinstance(tf32, bool | np.bool_):
            raise InvalidArgumentError(f"tf32 is {tf32!r}; it must be True or False")
        transport, seed = self._transport, as_seed(seed)
        with transport.sending() as send:
            reply = transport.call(
                vae_pb2.ComputeElboRequest(id=self.id, x=send("x", x), seed=seed, tf32=bool(tf32))
            )
        return Elbo(
            elbo=transport.array(reply.elbo),
            recon=transport.array(reply.recon),
            kl=transport.array(reply.kl),
            seed=seed,
            device=reply.execution.device,
            precision=reply.execution.precision,
            path=reply.execution.path,
        )

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """The weights, under the keys that `create_vae` takes."""
        reply = self._transport.call(vae_pb2.GetVaeWeightsRequest(id=self.id))
        return {entry.name: self._transport.array(entry.tensor) for entry in reply.state_dict}


class VaeCalls(Calls):
    def create_vae(
        self,
        input_dim: int,
        hidden_dim: int,
        latent_dim: int,
        state_dict: Mapping[str, Any] | None = None,
        *,
        seed: int | None = None,
        precision: str = "auto",
    ) -> Vae:
        """Make a VAE, with random weights unless `state_dict` is given. It stays until it is deleted.

        The keys are LAYER.weight and LAYER.bias for encoder.0, fc_mu, fc_logvar, decoder.0 and
        decoder.2. The "auto" precision is float64 if any of those arrays is, else float32.
        """
        if state_dict is not None and not (isinstance(state_dict, Mapping) and state_dict):
            found = "empty" if isinstance(state_dict, Mapping) else f"a {type(state_dict).__name__}"
            raise InvalidArgumentError(
                f"state_dict is {found}; pass a module's state_dict(), or None for random weights"
            )
        request = vae_pb2.CreateVaeRequest(
            input_dim=as_count("input_dim", input_dim),
            hidden_dim=as_count("hidden_dim", hidden_dim),
            latent_dim=as_count("latent_dim", latent_dim),
            seed=as_seed(seed),
            precision=as_text("precision", precision),
        )
        with self._transport.sending() as send:
            for key, value in (state_dict or {}).items():
                name, tensor = as_text("a key of state_dict", key), send(f"state_dict[{key!r}]", value)
                request.state_dict.append(tensor_pb2.NamedTensor(name=name, tensor=tensor))
            reply = self._transport.call(request)
        return Vae(self._transport, reply.vae, None if state_dict else request.seed)

    def vae(self, id: str) -> Vae:
        """An earlier VAE, by its id."""
        return Vae(self._transport, self._transport.call(vae_pb2.GetVaeRequest(id=as_text("id", id))).vae)
