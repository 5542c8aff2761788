"""Markov chains on the server, and the calls that make them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray

from mixwell.calls.samplers import Sampler, encode_sampler
from mixwell.calls.vi import ViFit
from mixwell.draws import Draws
from mixwell.errors import InvalidArgumentError, LimitError, emit
from mixwell.export import Labels
from mixwell.modeling.afterwards import NOTHING_AFTERWARDS, Afterwards
from mixwell.modeling.fingerprint import code_fingerprint
from mixwell.modeling.targets import Target, encode_target, encode_target_without_probe
from mixwell.posterior import Posterior, import_summary
from mixwell.progress import progress_bar, waiting
from mixwell.v1 import chains_pb2 as pb
from mixwell.v1 import graph_pb2
from mixwell.wire.arguments import UINT32, Seed, as_count, as_names, as_number, as_seed, as_text, optional
from mixwell.wire.delivery import EarlyDelivery
from mixwell.wire.handles import Calls, Handle, execution_fields
from mixwell.wire.keywords import hinting
from mixwell.wire.transport import Transport

DEFAULT_DRAWS = 1000
# Left to itself, `sample` goes on to this ESS: the 400 that estimates need, and room for its own error.
_DEFAULT_ESS = 600
_MOST_DEFAULT_DRAWS = 4 * DEFAULT_DRAWS
_HOPELESS_ESS = 100  # four times the draws would still be too few
Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Step:
    positions: NDArray[Any]  # (chain, dim), unconstrained
    accepted: NDArray[Any]  # (chain,): whether the last transition moved
    iteration: int
    divergences: int  # in this call, over all chains
    device: str
    precision: str
    path: str
    seed: int
    warnings: list[str]


class Chains(Handle):
    """Chains that stay on the server until they are deleted."""

    def __init__(
        self, transport: Transport, message: pb.Chains, one_shot: bool = False, target: Target | None = None
    ) -> None:
        super().__init__(transport, message.resource.id, one_shot)
        self._target, self._labels = target, Labels() if target is None else target._labels()
        self._fingerprint = None if target is None else code_fingerprint(target)
        self._afterwards = NOTHING_AFTERWARDS if target is None else target._afterwards()
        self._range_warnings = [] if target is None else target._range_warnings()
        self._warm_up_phase = "Tempering" if message.sampler == "smc" else "Warm-up"
        self.count, self.dim, self.seed = message.count, message.dim, message.seed
        self.device, self.path = message.execution.device, message.execution.path

    def _fetch_state(self) -> pb.Chains:
        return self._transport.call(pb.GetChainsRequest(id=self.id)).chains

    @property
    def iteration(self) -> int:
        """Transitions made by each chain so far, by any client, warm-up included."""
        return self._fetch_state().iteration

    @property
    def precision(self) -> str:
        return self._fetch_state().execution.precision

    @property
    def step_size(self) -> float:
        return self._fetch_state().step_size

    @property
    def warnings(self) -> list[str]:
        return list(self._fetch_state().warnings)

    @property
    def reparameterized(self) -> list[str]:
        """The parameters that warm-up chose to move in other coordinates, to remove a funnel."""
        return list(self._fetch_state().reparameterized)

    def step(self, n: int = 1) -> Step:
        """Make `n` transitions of every chain. With 0, only read the positions."""
        request = pb.StepChainsRequest(id=self.id, iterations=as_count("n", n, 0))
        reply = pb.StepChainsResponse()
        positions = self._transport.call_for_array(request, reply, "positions")
        accepted, warnings = self._transport.array(reply.accepted), emit(reply.warnings)
        report: dict[str, Any] = {"seed": self.seed, "warnings": warnings} | execution_fields(reply.execution)
        return Step(positions, accepted, reply.iteration, reply.divergences, **report)

    def warmup(self, n: int | None = None, *, progress: bool | None = None) -> Self:
        """Adapt the step size and the metric. Many chains pool what they learn, and need fewer iterations."""
        known = self.warnings
        emit(self._warm_up(n, progress)[len(known) :])
        return self

    def _warm_up(self, n: int | None, progress: bool | None) -> list[str]:
        n = (1000 if self.count < 16 else 500) if n is None else as_count("warmup", n, 0)
        replies = self._transport.stream(pb.WarmUpChainsRequest(id=self.id, iterations=n))
        with progress_bar(self._warm_up_phase, n, progress) as update, contextlib.closing(replies):
            for reply in replies:
                update(reply.done, "")
        return list(reply.chains.warnings)

    @hinting
    def sample(
        self,
        draws: int | None = None,
        *,
        thin: int = 1,
        variables: Names = None,
        until_ess: float | None = None,
        max_draws: int = 100_000,
        progress: bool | None = None,
    ) -> Posterior:
        """Keep `draws` draws of each chain, one in every `thin`. Ctrl-C returns those made so far.

        With `until_ess`, go on until every bulk and tail ESS reaches it, or to `max_draws`.
        """
        thin, names = as_count("thin", thin), as_names(variables)
        return self._sample(None, draws, thin, names, until_ess, max_draws, progress)

    def _sample(
        self,
        posterior: Posterior | None,
        draws: int | None,
        thin: int,
        variables: Sequence[str],
        until_ess: float | None,
        max_draws: int = 100_000,
        progress: bool | None = None,
        until_enough: bool = False,
    ) -> Posterior:
        wanted, limit = _checked_until_ess(until_ess), as_count("max_draws", max_draws)
        more = optional(as_count, "draws", draws) or (min(DEFAULT_DRAWS, limit) if wanted else DEFAULT_DRAWS)
        notes, early = list(self._range_warnings), EarlyDelivery(self._transport)
        try:
            while more:
                kept_names = self._afterwards.for_server(variables)
                request = pb.SampleChainsRequest(id=self.id, draws=more, thin=thin, variables=kept_names)
                request.draws_id = "" if posterior is None else posterior.id
                replies = self._transport.stream(request)
                with progress_bar("Sampling", more * thin, progress) as update, contextlib.closing(replies):
                    for reply in replies:
                        if posterior is None:
                            posterior = Posterior(self._transport, reply.draws_id, self, one_shot=True)
                            posterior._thin, posterior._afterwards = thin, self._afterwards.only(variables)
                        if reply.HasField("layout"):  # in each round, and after a retry, which may redo draws
                            early.begin(reply.draws_id, reply.layout)
                        update(reply.done, f"{reply.divergences:,} divergences" if reply.divergences else "")
                assert posterior is not None
                early.start()
                posterior._describe(progress)
                more = _draws_needed(posterior, wanted, limit)
                if until_enough and posterior.min_ess >= _HOPELESS_ESS:
                    more = _draws_needed(posterior, _DEFAULT_ESS, min(limit, _MOST_DEFAULT_DRAWS))
        except LimitError:
            early.cancel()
            if not until_enough or posterior is None or not posterior.num_draws:
                raise  # else there is no room for draws that nobody asked for
        except KeyboardInterrupt:
            early.cancel()
            if posterior is None:
                raise
            posterior._describe(progress)
            if not (kept := posterior.num_draws):
                raise
            notes.append(f"Sampling was interrupted; the result holds {kept:,} draws of each chain.")
        except BaseException:
            early.cancel()
            raise
        assert posterior is not None
        if wanted and not posterior.min_ess >= wanted:
            notes.append(
                f"The smallest effective sample size is {posterior.min_ess:.0f} after {posterior.num_draws:,}"
                f" draws, short of until_ess={wanted:g}. Raise max_draws, or reparameterise the model."
            )
        return posterior._deliver(notes, early.delivery, progress)

    def stream(
        self, draws: int = DEFAULT_DRAWS, *, block: int | None = None, thin: int = 1, variables: Names = None
    ) -> Iterator[Draws]:
        """Yield draws in blocks, in flat memory. The chains run a little ahead of the reader."""
        request = pb.StreamChainsRequest(
            id=self.id,
            draws=as_count("draws", draws),
            thin=as_count("thin", thin),
            variables=self._afterwards.for_server(as_names(variables)),
            block=0 if block is None else as_count("block", block),
        )
        return self._blocks(request, self._afterwards.only(as_names(variables)))

    def _blocks(self, request: pb.StreamChainsRequest, afterwards: Afterwards) -> Iterator[Draws]:
        with contextlib.closing(self._transport.stream(request, release=True)) as replies:
            for reply in replies:
                emit(reply.warnings)
                values = afterwards.typed(self._transport.arrays(reply.variables))
                stats = self._transport.arrays(reply.statistics)
                chains, draws = stats["lp"].shape
                added = afterwards.values(values, (chains, draws), [stats["lp"]])
                emit(added.warnings)
                yield Draws(values | added, stats)


def _checked_until_ess(until_ess: Any) -> float:
    if until_ess is not None and not 0 < as_number("until_ess", until_ess) < math.inf:
        raise InvalidArgumentError(f"until_ess is {until_ess}; it must be positive and finite")
    return float(until_ess or 0)


def _draws_needed(posterior: Posterior, wanted: float, limit: int) -> int:
    """A little more than the rate so far suggests, since that rate is itself an estimate."""
    if not posterior.min_ess < wanted:
        return 0
    growth = min(max(1.1 * wanted / posterior.min_ess - 1, 0.25), 9)
    return max(0, min(math.ceil(growth * posterior.num_draws), limit - posterior.num_draws))


class ChainCalls(Calls):
    @hinting
    def sample(
        self,
        target: Target,
        chains: int | None = None,
        draws: int | None = None,
        warmup: int | None = None,
        sampler: Sampler | None = None,
        *,
        init: Any = None,
        seed: Seed = None,
        precision: str = "auto",
        thin: int = 1,
        variables: Names = None,
        until_ess: float | None = None,
        max_draws: int = 100_000,
        progress: bool | None = None,
    ) -> Posterior:
        """Create chains, warm them up and sample. See `create_chains` and `Chains.sample`.

        Without `draws` or `until_ess`, each chain takes 1,000 draws, and up to 4,000 if the ESS is low.
        """
        plan = pb.SamplingPlan(
            draws=DEFAULT_DRAWS if draws is None else as_count("draws", draws),
            thin=as_count("thin", thin),
            variables=as_names(variables),
        )
        _checked_until_ess(until_ess)
        created = self._create(target, chains, sampler, init, seed, precision, plan, progress)
        made = Chains(self._transport, created, one_shot=True, target=target)
        try:
            made._warm_up(warmup, progress)
            names, unspecified = list(plan.variables), draws is None and until_ess is None
            return made._sample(None, draws, plan.thin, names, until_ess, max_draws, progress, unspecified)
        except BaseException:
            self._transport.release(made.id)  # a traceback would keep the handle alive
            raise

    @hinting
    def create_chains(
        self,
        target: Target,
        chains: int | None = None,
        sampler: Sampler | None = None,
        init: Any = None,
        *,
        seed: Seed = None,
        precision: str = "auto",
        progress: bool | None = None,
    ) -> Chains:
        """Place chains on a target: by default 64 on a GPU and 4 on the CPU, moved by AdaptiveNUTS.

        `init` is unconstrained, (chains, dim) or (dim), or a dict of constrained values by name,
        or a VI fit, which also gives the first metric.
        `precision` is "auto", "float32" or "float64".
        """
        message = self._create(target, chains, sampler, init, seed, precision, None, progress)
        emit(message.warnings)
        return Chains(self._transport, message, target=target)

    def _create(
        self,
        target: Target,
        chains: Any,
        sampler: Any,
        init: Any,
        seed: Any,
        precision: str,
        plan: pb.SamplingPlan | None,
        progress: bool | None,
    ) -> pb.Chains:
        fit_id, init = (init.id, None) if isinstance(init, ViFit) else ("", init)
        request = pb.CreateChainsRequest(
            count=0 if chains is None else as_count("chains", chains, 1, UINT32),
            sampler=encode_sampler(sampler),
            seed=as_seed(seed),
            precision=as_text("precision", precision),
            init_fit_id=fit_id,
            plan=plan,
        )
        with self._transport.sending() as send:
            with waiting("Tracing", progress):
                message, pending_probe = encode_target_without_probe("target", target, send)
                request.target.CopyFrom(message)
                if plan is not None:
                    request.plan.variables[:] = target._afterwards().for_server(plan.variables)
                init = target._unconstrain(init) if isinstance(init, Mapping) else init
                if init is not None:
                    request.init.CopyFrom(send("init", init))
            with waiting("Compiling", progress):
                return self._compile(request, pending_probe and functools.partial(pending_probe, send))

    def _compile(
        self, request: pb.CreateChainsRequest, compute_probe: Callable[[], graph_pb2.Probe | None] | None
    ) -> pb.Chains:
        """While the server compiles, the client computes any probe, and imports what a summary needs."""
        transport, request.probe_follows = self._transport, compute_probe is not None
        with transport.calling(request, lambda reply: transport.release(reply.chains.resource.id)) as wait:
            probe = compute_probe() if compute_probe else None
            import_summary()
            created = wait().chains
            if compute_probe:
                transport.call(pb.VerifyChainsRequest(id=created.resource.id, probe=probe))
        return created

    def chains(self, id: str) -> Chains:
        """Existing chains, by their id."""
        return Chains(self._transport, self._transport.call(pb.GetChainsRequest(id=as_text("id", id))).chains)

    def draws(self, id: str) -> Posterior:
        """Draws that were kept on the server with `keep()`, by their id."""
        posterior = Posterior(self._transport, as_text("id", id), None, one_shot=False)
        posterior._describe()
        return posterior._deliver()

    def log_density(
        self, target: Target, q: Any, *, precision: str = "float64"
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Log densities, Jacobians included, and their gradients, at unconstrained points (points, dim)."""
        with self._transport.sending() as send:
            request = pb.EvaluateDensityRequest(
                target=encode_target("target", target, send),
                positions=send("q", q),
                precision=as_text("precision", precision),
            )
            with waiting("Compiling"):
                reply = self._transport.call(request)
        return self._transport.array(reply.values), self._transport.array(reply.gradients)

    def source(self, target: Target) -> str:
        """The C++ that the server generates for a target's density."""
        with self._transport.sending() as send:
            message = encode_target("target", target, send)
            return self._transport.call(pb.EvaluateDensityRequest(target=message, include_source=True)).source
