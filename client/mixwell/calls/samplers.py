"""The samplers that a user can choose. Each fills in its own member of the wire message."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from mixwell.errors import InvalidArgumentError
from mixwell.v1 import chains_pb2 as pb
from mixwell.wire.arguments import UINT32, as_count, as_number


class Sampler(ABC):
    @abstractmethod
    def _message(self) -> pb.Sampler:
        """Its own settings. `step_size` and `target_accept`, if it has them, are added later."""


@dataclass(frozen=True)
class HMC(Sampler):
    """Hamiltonian Monte Carlo. A warm-up replaces `step_size`, and from then on varies it by ±40%."""

    step_size: float = 0.1
    num_steps: int = 10
    target_accept: float = 0.8

    def _message(self) -> pb.Sampler:
        return pb.Sampler(hmc_num_steps=as_count("num_steps", self.num_steps, 1, UINT32))


@dataclass(frozen=True)
class NUTS(Sampler):
    """The No-U-Turn sampler. `step_size` matters only without a warm-up."""

    target_accept: float = 0.8
    max_depth: int = 10
    step_size: float = 0.1

    def _message(self) -> pb.Sampler:
        return pb.Sampler(nuts_max_depth=as_count("max_depth", self.max_depth, 1, UINT32))


@dataclass(frozen=True)
class AdaptiveNUTS(Sampler):
    """The default. NUTS that removes funnels, shortens its steps where it must, and looks for other modes."""

    target_accept: float = 0.8
    max_depth: int = 10
    step_size: float = 0.1

    def _message(self) -> pb.Sampler:
        depth = as_count("max_depth", self.max_depth, 1, UINT32)
        return pb.Sampler(adaptive_nuts=pb.AdaptiveNuts(max_depth=depth))


@dataclass(frozen=True)
class SMC(Sampler):
    """Sequential Monte Carlo. It weighs separate modes, and gives `log_evidence`.

    Each chain is an independent group of `particles`. Each rise in temperature leaves an effective share of
    at least `target_ess`, and is followed by `moves` transitions of HMC.
    """

    particles: int | None = None
    target_ess: float = 0.95
    moves: int = 1
    target_accept: float = 0.8

    def _message(self) -> pb.Sampler:
        settings = pb.Smc(
            particles=None if self.particles is None else as_count("particles", self.particles, 1, UINT32),
            target_ess=as_number("target_ess", self.target_ess),
            moves=as_count("moves", self.moves, 1, UINT32),
        )
        return pb.Sampler(smc=settings)


def encode_sampler(sampler: Any) -> pb.Sampler:
    sampler = AdaptiveNUTS() if sampler is None else sampler
    if not isinstance(sampler, Sampler):
        raise InvalidArgumentError(
            f"sampler is {sampler!r}; pass mixwell.NUTS(...), HMC(...), AdaptiveNUTS(...) or SMC(...)"
        )
    message = sampler._message()
    for name in "step_size", "target_accept":
        if hasattr(sampler, name):
            setattr(message, name, as_number(name, getattr(sampler, name)))
    return message
