"""Draws that stay on the device, with their diagnostics."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import torch

from mixwell.errors import InvalidArgumentError, NotFoundError, PreconditionError
from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.density.target import Target
from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.importance.loo import Loo, LooPlan
from mixwell_kernels.mcmc import advice, diagnostics
from mixwell_kernels.mcmc.smc.evidence import evidence_warnings
from mixwell_kernels.mcmc.trace import STATISTICS, TRACE_BYTES, Trace, split_statistics
from mixwell_kernels.runtime.host_memory import reserve
from mixwell_server.base.memory import require_memory
from mixwell_server.base.staging import mark_queued_work
from mixwell_server.cluster.pool import Hardware
from mixwell_server.resources.chains import ChainSet
from mixwell_server.resources.footprint import Footprint, target_footprint
from mixwell_server.resources.resource import TARGET_SPEC, Resource
from mixwell_server.store import forms
from mixwell_server.store.forms import COPIED_TENSOR, JSON, LIST, Span, Via

INDEPENDENT_STATISTICS = ("lp", "log_q")  # the target's log density, and the fit's
_REMEDY = "take fewer draws, raise thin, choose fewer variables, or stream them"
_BLOCK_VALUES = 1 << 22
_STATISTICS_VALUES = 8  # as many float32 values take the room of one draw's statistics
_POLL_SECONDS = 0.05


@dataclass
class Record:
    """What is known of a set of draws, besides their values."""

    chains_id: str
    seed: int
    max_depth: int
    chosen: list[str]  # the variables kept; if empty, positions are kept and give them all
    count: int = 0  # in each chain
    transitions: int = 0
    steps: int = 0
    divergences: int = 0
    max_depth_hits: int = 0
    warmup_seconds: float = 0.0
    sampling_seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)  # the chains' own
    independent: bool = False  # draws from a variational fit, which `chains_id` then names
    path: str = "fused"
    device: str = ""  # if it was not the server's own
    extra_statistics: list[str] = field(default_factory=list)  # the sampler's own
    reparameterized: list[str] = field(default_factory=list)
    log_evidences: list[float] = field(default_factory=list)  # of each chain, if it is a group of particles
    modes: int = 0  # that a search found
    given: bool = False  # a client sent the positions, so there are no statistics
    failed_solves: int = 0  # of differential equations


def _on_demand(target: Target, chosen: Sequence[str]) -> frozenset[str]:
    """Discrete latents, and what depends on them, can cost more than sampling did. No warning needs them."""
    drawn = target.model.drawn
    return frozenset() if chosen or len(drawn) == len(target.model.variables) else drawn


def require_room(
    target: Target, chosen: Sequence[str], chains: int, draws: int, dtype: torch.dtype, device: torch.device
) -> None:
    """Refuse draws that could not be kept and summarised."""
    names = set(target.model.chosen_variables(chosen)) - _on_demand(target, chosen)
    reported = sum(target.model.variables[name].size for name in names)
    values = (reported if chosen else target.dim) + 2 * reported
    needed = chains * draws * (values * dtype.itemsize + 8 * len(STATISTICS))
    needed += min(needed, TRACE_BYTES) + min(20 * needed, diagnostics.working_bytes(chains, draws, device))
    require_memory(device, needed, f"{chains:,} chains of {draws:,} draws", _REMEDY)


def planned_footprint(
    target: Target, chosen: Sequence[str], chains: int, draws: int, dtype: torch.dtype
) -> Footprint:
    """Of draws that have yet to be made."""
    model = target.model
    width = sum(model.variables[x].size for x in model.chosen_variables(chosen)) if chosen else target.dim
    return Footprint.on_device(chains * draws * (width * dtype.itemsize + 8 * len(STATISTICS)))


_RECORD = forms.fields_of(
    Record,
    chosen=LIST,
    max_depth_hits=Via(JSON, key="cut_short"),
    warnings=LIST,
    extra_statistics=Via(LIST, omit_empty=True),
    reparameterized=Via(LIST, omit_empty=True),
    log_evidences=Via(LIST, omit_empty=True),
    modes=Via(JSON, omit_empty=True),
    given=Via(JSON, omit_empty=True),
    failed_solves=Via(JSON, omit_empty=True),
)
Segments = dict[Span, tuple[torch.Tensor, torch.Tensor]]  # the values and the statistics of each span


def _segment_form(first: int, end: int) -> forms.Form:
    return forms.Items({f"values.{end}": COPIED_TENSOR, f"statistics.{end}": COPIED_TENSOR})


class Draws(Resource):
    """Other threads may read the draws that `wait_for` gives them while the call that holds it adds more."""

    kind = "draws"
    form: ClassVar = {
        "spec": TARGET_SPEC,
        "record": forms.Nested(_RECORD),
        "segments": Via(forms.Growing(_segment_form), key="draws"),
    }

    def __init__(
        self, spec: TargetSpec, target: Target, record: Record, values: torch.Tensor, statistics: torch.Tensor
    ) -> None:
        self.spec, self.target, self.record, self.chains = spec, target, record, len(values)
        self.variables = {x: target.model.variables[x] for x in target.model.chosen_variables(record.chosen)}
        self.on_demand = _on_demand(target, record.chosen)
        terms = {} if record.chosen else target.model.likelihoods()  # they need the positions
        self.likelihoods = {name: node.shape for name, node in terms.items()}
        # Both are (chains, room, ...). Values are positions, or the chosen variables side by side.
        self._values, self._statistics = values, statistics
        self._summary: tuple[int, torch.Tensor, list[str]] | None = None
        self._cuts = [0]  # where the saved parts begin and end
        # The last bit of a constrained value can depend on how many are computed together. So every way of
        # reading them computes the same blocks, of this many draws.
        width = max(values.shape[2], sum(node.size for node in self.variables.values()))
        self.block_draws = max(1, _BLOCK_VALUES // (self.chains * (width + _STATISTICS_VALUES)))
        if not record.chosen:
            # This caches what depends on data alone, which must be done before two CUDA streams share it.
            target.outputs(list(self.variables), values[:, :0])
        self._arrival = threading.Condition()  # held to change the tensors, their count or the next two
        self._wait_for_writes = mark_queued_work(values.device)
        self._growing = False

    @classmethod
    def empty(cls, source: ChainSet, variables: Sequence[str]) -> Self:
        chains, state = source.chains, source.chains.state
        chosen = chains.target.model.chosen_variables(variables) if variables else []
        width = sum(chains.target.model.variables[x].size for x in chosen) if chosen else chains.target.dim
        values = state.positions.new_empty(chains.count, 0, width)
        statistics = values.new_empty(chains.count, 0, state.statistics_count, dtype=torch.float64)
        record = Record(source.id, state.seed, state.sampler.depth_limit, chosen, path=state.path)
        record.extra_statistics = list(state.sampler.extra_statistics)
        return cls(source.spec, chains.target, record, values, statistics)

    @classmethod
    def of_positions(cls, spec: TargetSpec, positions: torch.Tensor) -> Self:
        target = spec.build()
        if positions.ndim != 3 or positions.shape[2] != target.dim or 0 in positions.shape[:2]:
            raise InvalidArgumentError(
                f"positions has shape {tuple(positions.shape)}; it must be (chains, draws, {target.dim}), "
                "with at least one chain and one draw"
            )
        chains, count, _ = positions.shape
        require_room(target, (), chains, count, positions.dtype, positions.device)
        record = Record("", 0, 0, [], count=count, given=True)
        return cls(
            spec, target, record, positions, positions.new_empty(chains, count, 0, dtype=torch.float64)
        )

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def room(self) -> int:
        """The draws in each chain once `fill` has ended."""
        return self._values.shape[1]

    def footprint(self) -> Footprint:
        own = Footprint.on_device(self._values.nbytes + self._statistics.nbytes)
        return own.plus(target_footprint(self.spec, self.target, compiled=False))

    def growth(self, source: ChainSet, more: int) -> Footprint:
        """What `make_room` adds."""
        itemsize = max(self.dtype.itemsize, source.chains.dtype.itemsize)
        draw = self._values.shape[2] * itemsize + 8 * self._statistics.shape[2]
        held = self._values.nbytes + self._statistics.nbytes
        return Footprint.on_device(max(0, self.chains * (self.record.count + more) * draw - held))

    def make_room(self, source: ChainSet, more: int) -> None:
        if source.id != self.record.chains_id:
            raise InvalidArgumentError(f"{self.id} came from other chains; leave draws_id out to start anew")
        kept, room = self.record.count, self.record.count + more
        dtype = torch.promote_types(self.dtype, source.chains.dtype)
        require_room(self.target, self.record.chosen, self.chains, room, dtype, self._values.device)
        values = self._values.new_empty(self.chains, room, self._values.shape[2], dtype=dtype)
        statistics = self._statistics.new_empty(self.chains, room, self._statistics.shape[2])
        values[:, :kept], statistics[:, :kept] = self._values[:, :kept], self._statistics[:, :kept]
        with self._arrival:
            self._values, self._statistics = values, statistics
            self._wait_for_writes = mark_queued_work(values.device)
        self._reserve_unfilled()

    def _reserve_unfilled(self) -> None:
        """The host shows memory as free until it is written to."""
        if self._growing and self._values.is_cpu and self.room:
            size = self._values.nbytes + self._statistics.nbytes
            reserve(self, size * (self.room - self.record.count) // self.room)

    @contextlib.contextmanager
    def growing(self) -> Iterator[None]:
        """Meanwhile, `wait_for` expects more draws."""
        self._growing = True
        try:
            yield
        finally:
            reserve(self, 0)
            with self._arrival:
                self._growing = False
                self._arrival.notify_all()

    def fill(self, source: ChainSet, draws: int, thin: int, done: int = 0) -> Generator[Trace, None, None]:
        """Sample into the room that was made. Stopping at any yield keeps the draws so far.

        `done` is how many of the iterations an earlier attempt made.
        """
        record, began = self.record, time.perf_counter()
        self._note(source)
        rest = -done % thin  # to the next draw that is kept
        to_next_draw = source.advance(rest, rest) if rest else ()
        for trace in itertools.chain(to_next_draw, source.advance(draws * thin - done - rest, thin)):
            self._append(trace)
            self._note(source)  # SMC with no warm-up tempers first
            now = time.perf_counter()
            record.sampling_seconds, began = record.sampling_seconds + now - began, now
            yield trace
        record.warnings += source.chains.precision_warnings()

    def _note(self, source: ChainSet) -> None:
        record, state = self.record, source.chains.state
        record.warmup_seconds, record.warnings = source.warmup_seconds, list(state.warnings)
        record.reparameterized, record.log_evidences = list(state.reparameterized), state.log_evidences
        record.device, record.modes = state.group_devices, state.modes

    def _append(self, trace: Trace) -> None:
        record = self.record
        record.transitions += trace.iterations * self.chains
        record.steps += trace.steps
        record.divergences += trace.divergences
        record.max_depth_hits += trace.max_depth_hits
        record.failed_solves += trace.failed_solves
        if trace.draws is not None and trace.statistics is not None:
            place = slice(record.count, record.count + trace.draws.shape[1])
            chosen = record.chosen and self.target.outputs(record.chosen, trace.draws)
            self._values[:, place] = _side_by_side(chosen) if chosen else trace.draws
            self._statistics[:, place] = trace.statistics
            with self._arrival:
                record.count, self._wait_for_writes = place.stop, mark_queued_work(self._values.device)
                self._arrival.notify_all()
            self._reserve_unfilled()

    def wait_for(self, first: int, end: int, check: Callable[[], None]) -> tuple[torch.Tensor, torch.Tensor]:
        """The kept values and statistics of these draws, once the device has written them."""
        with self._arrival:
            while self.record.count < end and self._growing:
                self._arrival.wait(_POLL_SECONDS)
                check()
            if self.record.count < end:
                raise PreconditionError(
                    f"{self.id} has {self.record.count:,} draws of each chain, and no call is making more; "
                    "ask for no more than those"
                )
            values, statistics, wait_for_writes = self._values, self._statistics, self._wait_for_writes
        wait_for_writes()
        return values[:, first:end], statistics[:, first:end]

    def shape_of(self, name: str) -> tuple[int, ...]:
        """In one draw."""
        if name not in self.variables:
            raise NotFoundError(f"the draws have no variable {name!r}; choose from {list(self.variables)}")
        return tuple(self.variables[name].shape)

    def variable(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """From some of the kept values."""
        if not self.record.chosen:
            return self.target.outputs([name], values.contiguous())[0]
        node = self.variables[name]
        start = sum(self.variables[x].size for x in self.record.chosen[: self.record.chosen.index(name)])
        return values[..., start : start + node.size].reshape(*values.shape[:2], *node.shape)

    def read(self, name: str) -> torch.Tensor:
        shape, values = self.shape_of(name), self._values[:, : self.record.count]
        if self.record.chosen or self.record.count <= self.block_draws:
            return self._whole(name)
        self._require_room_for(name, shape)
        result = values.new_empty(*values.shape[:2], *shape)
        for first in range(0, self.record.count, self.block_draws):
            block = slice(first, first + self.block_draws)
            result[:, block] = self.variable(name, values[:, block])
        return result

    def _whole(self, name: str) -> torch.Tensor:
        if not self.record.chosen:
            self._require_room_for(name, self.shape_of(name))
        return self.variable(name, self._values[:, : self.record.count])

    def read_likelihood(self, name: str) -> torch.Tensor:
        if name not in (shapes := self.likelihoods):
            raise NotFoundError(f"the draws have no likelihood {name!r}; choose from {list(shapes)}")
        self._require_room_for(name, shapes[name])
        return self.target.outputs([name], self._values[:, : self.record.count], terms=True)[0]

    def loo(self, names: Sequence[str], check_cancelled: CheckCancelled) -> Loo:
        """Of these likelihood terms, or all."""
        if self.record.chosen:
            raise PreconditionError(
                f"loo needs every parameter, and these draws kept only {self.record.chosen}; "
                "sample again without variables="
            )
        for name in names:
            if name not in (known := self.likelihoods):
                raise NotFoundError(f"terms has {name!r}, which is no likelihood; choose from {list(known)}")
        terms = self.target.model.likelihoods()
        terms = {name: terms[name] for name in names or terms}
        if not any(node.size for node in terms.values()):
            raise PreconditionError(
                "loo needs a likelihood term with an element for each observation, and the model has none; "
                "give a PyMC or NumPyro model observed data, have an mx.Model return a dict with a term "
                "that reads its data, or mark a Graph's term with likelihood=True"
            )
        if (count := self.chains * self.record.count) < 2:
            raise PreconditionError(f"loo needs at least 2 draws, and there are {count}; take more draws")
        device, positions = self._values.device, self._values[:, : self.record.count]
        efficiency = self._relative_efficiency(check_cancelled)
        plan = LooPlan(terms, self.target.model.interpreter(device), count, efficiency, device)
        copied = 0 if positions.is_contiguous() else positions.nbytes
        require_memory(device, plan.working_bytes + copied, "loo", "choose fewer terms")
        return plan.run(positions.flatten(0, 1), check_cancelled)

    def _relative_efficiency(self, check_cancelled: CheckCancelled) -> float:
        """As ArviZ has it: the mean over all variables of the ESS of the mean, over the number of draws."""
        if self.chains == 1:
            return 1.0
        table, count = self._judged(check_cancelled)[0], self.chains * self.record.count
        sd, error = (table[:, diagnostics.COLUMNS.index(name)] for name in ("sd", "mcse_mean"))
        shares = ((sd / error).square() / count).nan_to_num(1.0, 1.0)  # a constant has no ESS in the table
        return float(shares.mean()) if len(shares) else 1.0

    def _require_room_for(self, name: str, shape: Sequence[int]) -> None:
        needed = self.chains * self.record.count * math.prod(shape) * self.dtype.itemsize
        require_memory(self._values.device, needed, f"the values of {name!r}", "take fewer draws")

    def statistics(self, kept: torch.Tensor | None = None) -> dict[str, torch.Tensor]:
        """By name: of all draws, or from some of the kept statistics."""
        kept = self._statistics[:, : self.record.count] if kept is None else kept
        if self.record.given:
            return {}
        if self.record.independent:
            return dict(zip(INDEPENDENT_STATISTICS, kept.unbind(2), strict=True))
        return split_statistics(kept, self.record.extra_statistics)

    def statistic_types(self) -> dict[str, torch.dtype]:
        return {name: x.dtype for name, x in self.statistics(self._statistics[:, :0]).items()}

    def summary(
        self, check_cancelled: CheckCancelled = lambda: None, skip_on_demand: bool = False
    ) -> tuple[torch.Tensor, list[str]]:
        """The table of diagnostics.COLUMNS, and every warning. The rows of skipped variables are NaN."""
        table, warnings = self._judged(check_cancelled)
        sizes = {name: node.size for name, node in self.variables.items() if name not in self.on_demand}
        rows = dict(zip(sizes, table.split(list(sizes.values())), strict=True))
        for name in self.on_demand:
            rows[name] = table.new_full((self.variables[name].size, table.shape[1]), math.nan)
            if not skip_on_demand:
                values = _side_by_side([self.read(name)])
                rows[name] = diagnostics.summarize(values, bool(self.record.log_evidences), check_cancelled)
        return torch.cat([rows[name] for name in self.variables]), warnings

    def _judged(self, check_cancelled: CheckCancelled) -> tuple[torch.Tensor, list[str]]:
        """As `summary`, with no rows for the variables that are computed on demand."""
        record, judged = self.record, [name for name in self.variables if name not in self.on_demand]
        if self._summary is None or self._summary[0] != record.count:
            particles, values = bool(record.log_evidences), [self._whole(name) for name in judged]
            table = diagnostics.summarize(_side_by_side(values), particles, check_cancelled)
            if record.independent or record.given:  # there is no sampler to judge
                return table, record.warnings
            if particles:
                warnings = evidence_warnings(record.log_evidences)
            else:
                statistics = self.statistics()
                warnings = advice.chain_warnings(statistics["lp"], statistics["energy"])
            tried = self.target.outputs(judged, advice.trial_points(self.target.dim).to(self._values.device))
            (varies,) = advice.varying_rows(self.target.model, judged, [x.cpu() for x in tried])
            names = advice.row_names({name: self.variables[name].shape for name in judged})
            warnings += advice.summary_warnings(table, varies, names, record.count, particles, record.modes)
            if record.divergences:
                warnings = advice.support_warnings(self.target.model) + warnings
            if self.target.moments:
                warnings += advice.moment_warnings(table, *self.target.moments)
            self._summary = record.count, table, warnings
        counts = record.transitions, record.divergences, record.max_depth_hits
        sampler = advice.solver_warnings(record.failed_solves) + advice.sampler_warnings(
            *counts, record.max_depth
        )
        return self._summary[1], record.warnings + sampler + self._summary[2]

    @property
    def segments(self) -> Segments:
        """The draws in the parts in which they are saved. Those since the last save make a new one."""
        if len(self._cuts) == 1 or self._cuts[-1] < self.record.count:
            self._cuts.append(self.record.count)
        return {
            (first, end): (self._values[:, first:end], self._statistics[:, first:end])
            for first, end in itertools.pairwise(self._cuts)
        }

    @classmethod
    def from_saved(cls, hardware: Hardware, spec: TargetSpec, record: Record, segments: Segments) -> Self:
        columns = zip(*segments.values(), strict=True)
        values, statistics = (torch.cat(parts, 1).to(hardware.backend.device) for parts in columns)
        draws = cls(spec, spec.build(), record, values, statistics)
        draws._cuts += [end for _, end in segments]
        return draws


def _side_by_side(variables: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([values.reshape(*values.shape[:2], values.shape[2:].numel()) for values in variables], 2)
