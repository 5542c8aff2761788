"""Variational autoencoders. torch is imported only when a module is asked for."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.calls.vae_results import Elbo, Encoding, History, LogLikelihood, VaeArray, VaeFit
from mixwell.errors import InvalidArgumentError, PreconditionError, emit
from mixwell.progress import progress_bar
from mixwell.v1 import vae_pb2 as pb
from mixwell.wire.arguments import as_count, as_number, as_seed, as_text
from mixwell.wire.handles import Calls, Handle, execution_fields
from mixwell.wire.transport import Transport


class Vae(Handle):
    """A VAE on the server. `seed` is that of its random weights, if this handle made them."""

    def __init__(self, transport: Transport, message: pb.Vae, seed: int | None = None) -> None:
        super().__init__(transport, message.resource.id)
        self.input_dim, self.hidden_dim = message.input_dim, message.hidden_dim
        self.latent_dim, self.precision, self.seed = message.latent_dim, message.precision, seed

    @property
    def epochs(self) -> int:
        """Whole epochs of training so far, by any client."""
        return self._transport.call(pb.GetVaeRequest(id=self.id)).vae.epochs

    def fit(
        self,
        X: Any,
        epochs: int = 10,
        *,
        validation: Any = None,
        batch_size: int = 128,
        learning_rate: float = 1e-3,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> VaeFit:
        """Train in place with Adam for `epochs` more passes over `X`, whose values lie in [0, 1].

        Another call resumes; with the same seed it gives the bits of one longer call. `validation` holds
        rows whose mean ELBO is taken after each epoch. Ctrl-C keeps, and returns, the whole epochs so far.
        """
        if isinstance(validation, int | float):
            raise InvalidArgumentError(
                f"validation is {validation}; split the data, and pass the held-out rows"
            )
        with self._transport.sending() as send:
            request = pb.FitVaeRequest(
                id=self.id,
                epochs=(epochs := as_count("epochs", epochs)),
                batch_size=as_count("batch_size", batch_size),
                learning_rate=as_number("learning_rate", learning_rate),
                seed=as_seed(seed),
                x=send("X", X),
                validation=send.optional("validation", validation),
            )
            replies, reply = self._transport.stream(request), None
            try:
                with progress_bar("Training", epochs, progress) as update, contextlib.closing(replies):
                    for reply in replies:
                        update(reply.done, _progress_note(reply))
                assert reply is not None
                history, notes = self._read_history(reply.history), list(reply.warnings)
            except KeyboardInterrupt:
                if reply is None:
                    raise
                first = reply.vae.epochs - reply.done
                history = History(*(trace[first : first + epochs] for trace in self.history()))
                if not len(history.elbo):
                    raise
                notes = [
                    f"Training was interrupted after {len(history.elbo):,} of {epochs:,} epochs. "
                    "The VAE keeps those; call fit again to go on."
                ]
        held_out = None if validation is None else history.validation_elbo
        ran = execution_fields(reply.execution)
        return VaeFit(history.elbo, held_out, reply.diverged, request.seed, **ran, warnings=emit(notes))

    def history(self) -> History:
        """The mean ELBOs of every epoch so far. Waits for any training to end."""
        return self._read_history(self._transport.call(pb.GetVaeHistoryRequest(id=self.id)).history)

    def _read_history(self, message: pb.VaeHistory) -> History:
        return History(self._transport.array(message.elbo), self._transport.array(message.validation_elbo))

    def elbo(self, x: Any, *, seed: int | None = None, tf32: bool = False) -> Elbo:
        """The evidence lower bound of each row of `x`, whose values lie in [0, 1].

        `tf32` lets large float32 batches use a GPU's tensor cores, for about three digits.
        """
        if not isinstance(tf32, bool | np.bool_):
            raise InvalidArgumentError(f"tf32 is {tf32!r}; it must be True or False")
        request = pb.ComputeElboRequest(id=self.id, seed=as_seed(seed), tf32=bool(tf32))
        reply = self._transport.call_with(request, x=x)
        elbo, recon, kl = map(self._transport.array, (reply.elbo, reply.recon, reply.kl))
        return Elbo(elbo, recon, kl, request.seed, **execution_fields(reply.execution))

    def log_likelihood(self, x: Any, n: int = 1000, *, seed: int | None = None) -> LogLikelihood:
        """Each row's log p(x) in nats, estimated from `n` importance-weighted draws of its posterior.

        In expectation it is a lower bound, which starts at the ELBO and tightens as `n` grows.
        """
        request = pb.ComputeLogLikelihoodRequest(id=self.id, n=as_count("n", n), seed=as_seed(seed))
        reply = self._transport.call_with(request, x=x)
        estimates, ess = map(self._transport.array, (reply.log_likelihood, reply.ess))
        result = LogLikelihood.made(estimates, request.seed, reply.execution)
        result.ess = ess
        return result

    def encode(self, x: Any) -> Encoding:
        """Each row's posterior, as `mu, log_var`."""
        reply = self._transport.call_with(pb.EncodeVaeRequest(id=self.id), x=x)
        return Encoding(self._transport.array(reply.mu), self._transport.array(reply.log_var))

    def decode(self, z: Any) -> NDArray[Any]:
        """The Bernoulli means at latent points (rows, latent_dim)."""
        return self._transport.array(self._transport.call_with(pb.DecodeVaeRequest(id=self.id), z=z).means)

    def reconstruct(self, x: Any) -> NDArray[Any]:
        """The Bernoulli means at each row's posterior mean."""
        return self._transport.array(self._transport.call_with(pb.DecodeVaeRequest(id=self.id), x=x).means)

    def sample(self, n: int, *, seed: int | None = None) -> VaeArray:
        """New rows, (n, input_dim): the Bernoulli means at draws from the prior."""
        request = pb.DecodeVaeRequest(id=self.id, n=as_count("n", n), seed=as_seed(seed))
        reply = self._transport.call(request)
        return VaeArray.made(self._transport.array(reply.means), request.seed, reply.execution)

    def to_torch(self, module: Any = None) -> Any:
        """Copy the weights into a `torch.nn.Module` with the same keys, or into a new one, and return it."""
        return _load_module(self.state_dict(), module)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """The weights, under the keys that `create_vae` takes."""
        return self._transport.arrays(self._transport.call(pb.GetVaeWeightsRequest(id=self.id)).state_dict)


def _progress_note(reply: pb.FitVaeResponse) -> str:
    parts = [f"ELBO {reply.elbo:.5g}"] * reply.HasField("elbo")
    parts += [f"validation {reply.validation_elbo:.5g}"] * reply.HasField("validation_elbo")
    parts += [f"{reply.rows_done:,} rows into the next"] * bool(reply.rows_done)
    return ", ".join(parts)


def _load_module(state_dict: Mapping[str, NDArray[Any]], module: Any) -> Any:
    try:
        import torch
        from torch import nn
    except ImportError as error:
        raise PreconditionError(
            "to_torch needs torch; run `pip install torch`, or use state_dict()"
        ) from error
    tensors = {key: torch.as_tensor(value) for key, value in state_dict.items()}

    def linear(name: str) -> nn.Module:
        weight = tensors[f"{name}.weight"]
        # Skipping the random start leaves torch's global generator alone.
        return nn.utils.skip_init(nn.Linear, weight.shape[1], weight.shape[0], dtype=weight.dtype)

    if module is None:
        layers = {
            "encoder": nn.Sequential(linear("encoder.0"), nn.ReLU()),
            "fc_mu": linear("fc_mu"),
            "fc_logvar": linear("fc_logvar"),
            "decoder": nn.Sequential(linear("decoder.0"), nn.ReLU(), linear("decoder.2"), nn.Sigmoid()),
        }
        module = nn.ModuleDict(layers)
    if not isinstance(module, nn.Module):
        raise InvalidArgumentError(f"module is a {type(module).__name__}; pass a torch.nn.Module, or None")
    # torch would load the entries that fit before it complains of the others.
    wanted = {key: tuple(value.shape) for key, value in tensors.items()}
    found = {key: tuple(value.shape) for key, value in module.state_dict().items()}
    if wrong := sorted(key for key in wanted | found if wanted.get(key) != found.get(key)):
        raise InvalidArgumentError(
            f"module differs from the VAE in {wrong}; its state dict must have the shapes {wanted}"
        )
    module.load_state_dict(tensors)
    return module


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
        request = pb.CreateVaeRequest(
            input_dim=as_count("input_dim", input_dim),
            hidden_dim=as_count("hidden_dim", hidden_dim),
            latent_dim=as_count("latent_dim", latent_dim),
            seed=as_seed(seed),
            precision=as_text("precision", precision),
        )
        with self._transport.sending() as send:
            for key, value in (state_dict or {}).items():
                name = as_text("a key of state_dict", key)
                request.state_dict.add(name=name, tensor=send(f"state_dict[{key!r}]", value))
            reply = self._transport.call(request)
        return Vae(self._transport, reply.vae, None if state_dict else request.seed)

    def vae(self, id: str) -> Vae:
        """An earlier VAE, by its id."""
        return Vae(self._transport, self._transport.call(pb.GetVaeRequest(id=as_text("id", id))).vae)
