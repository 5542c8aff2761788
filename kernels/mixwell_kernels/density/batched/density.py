"""A density whose long sums over rows are taken for all chains in one pass over the data.

A round gives every chain one gradient. A chain's kernel writes the inputs of the rows; rows.cu makes one
pass for each grouping and leaves partial sums in slots of their own; exchange.cu adds the slots in a fixed
order; and the chain's kernel finishes the gradient.
"""

import functools
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from mixwell_kernels.density.base import Density, KernelSpec, StepCost, usual_points
from mixwell_kernels.density.batched.chain_code import aligned, chain_code
from mixwell_kernels.density.batched.estimates import direction_seconds, round_seconds
from mixwell_kernels.density.batched.passes import Passes
from mixwell_kernels.density.batched.split import Split, split_model
from mixwell_kernels.density.batched.tiling import CLUSTER_BLOCK, MAX_BLOCK, capacity_for, has_clusters
from mixwell_kernels.density.target import Target
from mixwell_kernels.runtime import Backend, Kernel, Launch, Program

_EXCHANGE_THREADS = 256
_BLOCK_ENTRIES = {True: 64, False: 4096}  # of exchange.cu, on a GPU and on the CPU
_UNSPREAD_INPUTS = 2048  # so few that a chain writes them where the rows read them


class Workspace(NamedTuple):
    """The memory of one call, and the launches between a chain's request for a gradient and its answer."""

    active: torch.Tensor  # whether each chain wants a gradient
    arguments: dict[str, Any]  # ArenaArgs in gradient.cuh
    launches: list[Launch]


class _FixedArguments(NamedTuple):
    """Those that never change, by kernel."""

    chain: dict[str, Any]
    passes: list[dict[str, Any]]
    collect: dict[str, Any]


class BatchedDensity(Density):
    """Takes `chains` points at a time. Their number decides the order of sums, and so the bits."""

    path = "batched"
    evaluate_kernel = KernelSpec("density/batched/evaluate.cu", "evaluate")

    def __init__(self, target: Target, backend: Backend, team: int, dtype: torch.dtype, chains: int) -> None:
        team = team if has_clusters(backend) else min(team, MAX_BLOCK)  # chains may come from another card
        super().__init__(target, backend, team, dtype)
        self.least_points = usual_points(backend)
        self.split: Split = target.analysed(split_model)
        self.capacity = capacity_for(chains, backend.gpu)
        self.code = chain_code(self.split, team, backend.gpu)
        self.passes = Passes(self.split, self.capacity, backend, dtype)
        self._cluster = team // CLUSTER_BLOCK if team > MAX_BLOCK else 1
        self._spreads = backend.gpu and self.split.inputs > _UNSPREAD_INPUTS
        self._row_kernels: dict[tuple[Program, str], Future[Kernel]] = {}

    def program(self, kernel: KernelSpec) -> Program:
        return Program.of(
            kernel.source,
            kernel.prelude(self.code.text),
            real=self.dtype,
            DIM=self.target.dim,
            TEAM=self.team,
            CLUSTER=self._cluster,
            IN_STEP=False,
            STORED_VECTORS=True,
            INPUTS=self.split.inputs,
            INPUTS_AT=self.code.inputs_at,
            ADJOINTS_AT=self.code.adjoints_at,
            SPREADS=self._spreads,
        ).with_values(self.code.loaded)

    @functools.cached_property
    def row_programs(self) -> list[Program]:
        return [each.program(self.dtype) for each in self.passes.all]

    @property
    def exchange_program(self) -> Program:
        entries = _BLOCK_ENTRIES[self.backend.gpu]
        return Program.of("density/batched/exchange.cu", real=self.dtype, BLOCK_ENTRIES=entries)

    def grid(self, chains: int) -> tuple[int, int]:
        """The blocks of a chain's kernel, and their threads."""
        return chains * self._cluster, self.team // self._cluster

    def source(self) -> str:
        return "\n".join([*(program.listing() for program in self.row_programs), super().source()])

    def prepare(self, kernel: KernelSpec) -> Future[Kernel]:
        """The kernels of the rows compile beside a chain's."""
        for program in self.row_programs:
            self._row_kernel(program, "rows")
        self._row_kernel(self.exchange_program, "collect")
        return super().prepare(kernel)

    def _row_kernel(self, program: Program, entry: str) -> Future[Kernel]:
        if (program, entry) not in self._row_kernels:
            self._row_kernels[program, entry] = self.backend.kernel_in_background(program, entry)
        return self._row_kernels[program, entry]

    def round_seconds(self, chains: int) -> float:
        return round_seconds(self.split, chains, self.backend, self.code)

    def direction_cost(self, chains: int, step: StepCost) -> float:
        return direction_seconds(self.target.dim, chains, self.backend) / self.round_seconds(chains)

    @functools.cached_property
    def _fixed(self) -> _FixedArguments:
        code, device = self.code, self.backend.device
        rows = sum(each.tiling.padded_rows * each.row_size for each in self.passes.all) * self.dtype.itemsize
        needed = rows + code.before.tables.bytes + code.after.tables.bytes
        self.require_memory(needed, "the model's data", "use less data")
        chain = {"settings": torch.tensor(code.settings, dtype=torch.float64, device=device)}
        for name, source in ("before", code.before), ("after", code.after):
            constants, indices = source.tables.pack()
            chain[f"{name}_constants"] = constants.to(self.dtype).to(device)
            chain[f"{name}_indices"] = indices.to(device)
        sums, long_count = self.passes.sums()
        return _FixedArguments(
            chain,
            [each.arguments(self.backend, self.dtype) for each in self.passes.all],
            {"sums": sums.to(device), "count": len(sums), "long_count": long_count},
        )

    def _constant_tables(self) -> list[torch.Tensor]:
        return [self._fixed.chain["before_constants"], self._fixed.chain["after_constants"]]

    def _solver_records(self) -> list[torch.Tensor]:
        tables = {"before_indices": self.code.before.tables, "after_indices": self.code.after.tables}
        places = {name: each.solver_record_at for name, each in tables.items()}
        return [self._fixed.chain[name][at : at + 2] for name, at in places.items() if at is not None]

    def workspace(self, chains: int, vectors: int = 0) -> Workspace:
        """For chains that each keep `vectors` besides their position and gradient."""
        fixed, backend, capacity = self._fixed, self.backend, self.capacity
        arena_size = aligned(self.code.scratch + vectors * self.code.padded)
        reals = chains * arena_size + (self.split.inputs + self.passes.slots) * capacity
        self.require_memory(reals * self.dtype.itemsize, f"{chains:,} chains", "use fewer")
        zeros = functools.partial(torch.zeros, dtype=self.dtype, device=backend.device)
        active = zeros(capacity, dtype=torch.uint8)
        totals = zeros(chains, 2, dtype=torch.float64)
        inputs = zeros(self.split.inputs, capacity)
        slots = zeros(self.passes.slots, capacity)
        arena = {"arenas": zeros(chains, arena_size), "arena_size": arena_size, "capacity": capacity}

        def exchange(entry: str, entries: int, long: int, **arguments: Any) -> Launch:
            blocks = (long + -(-(entries - long) // _BLOCK_ENTRIES[backend.gpu])) * capacity // 8
            kernel = self._row_kernel(self.exchange_program, entry).result()
            return kernel.bind(blocks, _EXCHANGE_THREADS, active=active, **arena, **arguments)

        launches = []
        if self._spreads:
            count, place = self.split.inputs, self.code.inputs_at
            launches.append(exchange("spread", count, 0, inputs=inputs, inputs_at=place, count=count))
        memory = {"active": active, "capacity": capacity, "inputs": inputs, "slots": slots}
        for each, program, own in zip(self.passes.all, self.row_programs, fixed.passes, strict=True):
            tiling, kernel = each.tiling, self._row_kernel(program, "rows").result()
            launches.append(kernel.bind(tiling.blocks, tiling.threads, tiling.shared_bytes, **own, **memory))
        if fixed.passes:
            sums = fixed.collect | {"slots": slots, "totals": totals}
            count, long_count = fixed.collect["count"], fixed.collect["long_count"]
            launches.append(exchange("collect", count, long_count, **sums, adjoints_at=self.code.adjoints_at))
        return Workspace(active, fixed.chain | arena | {"inputs": inputs, "totals": totals}, launches)

    def evaluate_into(self, positions: torch.Tensor, values: torch.Tensor, gradients: torch.Tensor) -> None:
        if not len(positions):
            return
        compiling = self.prepare(self.evaluate_kernel)
        space = self.workspace(min(len(positions), self.capacity))
        kernel = compiling.result()
        parts = (x.split(self.capacity) for x in (positions, values, gradients))
        for at, value, gradient in zip(*parts, strict=True):
            space.active.zero_()[: len(at)] = 1
            kernel(*self.grid(len(at)), **space.arguments, positions=at, values=value, gradients=gradient)
            for launch in space.launches:
                launch()
            kernel(*self.grid(len(at)), **space.arguments, positions=None, values=value, gradients=gradient)
