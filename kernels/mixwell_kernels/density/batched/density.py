"""A density compiled for the batched path, and the launches that make one gradient of all chains."""

import functools
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from mixwell_kernels.density.batched.chain_code import aligned, chain_code
from mixwell_kernels.density.batched.passes import Plan
from mixwell_kernels.density.batched.tiling import CLUSTER_BLOCK, MAX_BLOCK, capacity_for, has_clusters
from mixwell_kernels.density.fused.density import compile_aside
from mixwell_kernels.density.target import Density
from mixwell_kernels.errors import LimitError
from mixwell_kernels.runtime import Backend, Kernel, Program
from mixwell_kernels.runtime.backend import Launch

PARKED_WORDS = 64  # for a chain's scalars; sample.cu checks that they fit
_EXCHANGE_THREADS = 256
_BLOCK_ENTRIES = {True: 64, False: 4096}  # of exchange.cu, on a GPU and on the CPU
_UNSPREAD_INPUTS = 2048  # so few that a chain writes them where the rows read them


@dataclass(frozen=True)
class Workspace:
    """The memory of one call, and the launches between a chain's request for a gradient and its answer."""

    active: torch.Tensor
    arguments: dict[str, Any]  # that evaluate.cu and sample.cu share
    launches: list[Launch]


class BatchedDensity:
    """Takes `chains` points at a time. Their number decides the order of sums, and so the bits."""

    path = "batched"

    def __init__(
        self, density: Density, backend: Backend, team: int, dtype: torch.dtype, chains: int
    ) -> None:
        team = team if has_clusters(backend) else min(team, MAX_BLOCK)  # chains may come from another card
        self.density, self.backend, self.team, self.dtype = density, backend, team, dtype
        self._cluster = team // CLUSTER_BLOCK if team > MAX_BLOCK else 1
        self.split, self.capacity = density.split, capacity_for(chains, backend.gpu)
        self.code = chain_code(self.split, team, backend.gpu)
        self.plan = Plan(self.split, self.capacity, backend, dtype)
        self._spreads = backend.gpu and self.split.inputs > _UNSPREAD_INPUTS
        self._kernels: dict[tuple[Program, str], Future[Kernel]] = {}

    def program(self, kind: str) -> Program:
        """Of a chain's kernel: "evaluate", "nuts" or "hmc"."""
        code = self.code
        return Program.of(
            "density/batched/evaluate.cu" if kind == "evaluate" else "mcmc/drivers/batched.cu",
            code.text, real=self.dtype,
            DIM=self.density.dim, TEAM=self.team, IN_STEP=False, STORED_VECTORS=True, USE_NUTS=kind == "nuts",
            SCRATCH=code.scratch, INPUTS=self.split.inputs, INPUTS_AT=code.inputs_at,
            ADJOINTS_AT=code.adjoints_at, SPREADS=self._spreads, PARKED_WORDS=PARKED_WORDS,
            CLUSTER=self._cluster,
        )  # fmt: skip

    @functools.cached_property
    def row_programs(self) -> list[Program]:
        return [each.program(self.dtype) for each in self.plan.passes]

    @property
    def exchange_program(self) -> Program:
        return Program.of(
            "density/batched/exchange.cu", real=self.dtype, BLOCK_ENTRIES=_BLOCK_ENTRIES[self.backend.gpu]
        )

    def grid(self, chains: int) -> tuple[int, int]:
        """The blocks of a chain's kernel, and their threads."""
        return chains * self._cluster, self.team // self._cluster

    def source(self) -> str:
        return "\n".join(program.text() for program in [*self.row_programs, self.program("evaluate")])

    def prepare(self, kind: str) -> Future[Kernel]:
        """Start compiling a chain's kernel, and those of the rows beside it."""
        for program in self.row_programs:
            self._kernel(program, "rows")
        self._kernel(self.exchange_program, "collect")
        return self._kernel(self.program(kind), "evaluate" if kind == "evaluate" else "sample")

    def _kernel(self, program: Program, name: str) -> Future[Kernel]:
        if (program, name) not in self._kernels:
            self._kernels[program, name] = compile_aside(self.backend, program, name)
        return self._kernels[program, name]

    @property
    def data_bytes(self) -> int:
        """What one gradient reads."""
        return sum(x.tiling.padded_rows * x.row_size for x in self.plan.passes) * self.dtype.itemsize

    def require_memory(self, needed: int, what: str, remedy: str) -> None:
        if needed > 1 << 24 and needed > 0.9 * (free := self.backend.memory()[0]):
            raise LimitError(
                f"{what} would take {needed / 2**30:.2f} GiB, and {free / 2**30:.2f} GiB is free; {remedy}"
            )

    @functools.cached_property
    def _tables(self) -> tuple[dict[str, Any], list[dict[str, Any]], dict[str, Any]]:
        """The arguments that never change: of the chains, of each pass, and of `collect`."""
        code, device = self.code, self.backend.device
        needed = self.data_bytes + code.before.tables.bytes + code.after.tables.bytes
        self.require_memory(needed, "the model's data", "use less data")
        chains = {"settings": torch.tensor(code.settings, dtype=torch.float64, device=device)}
        for name, source in ("before", code.before), ("after", code.after):
            constants, indices = source.tables.pack()
            chains[f"{name}_constants"] = constants.to(self.dtype).to(device)
            chains[f"{name}_indices"] = indices.to(device)
        sums, long_count = self.plan.sums()
        passes = [each.arguments(self.backend, self.dtype) for each in self.plan.passes]
        return chains, passes, {"sums": sums.to(device), "count": len(sums), "long_count": long_count}

    def workspace(self, chains: int, vectors: int = 0) -> Workspace:
        """For chains that each keep `vectors` besides their position and gradient."""
        (tables, passes, sums), backend, capacity = self._tables, self.backend, self.capacity
        arena_size = aligned(self.code.scratch + vectors * self.code.padded)
        reals = chains * arena_size + (self.split.inputs + self.plan.slots) * capacity
        self.require_memory(reals * self.dtype.itemsize, f"{chains:,} chains", "use fewer")
        zeros = functools.partial(torch.zeros, dtype=self.dtype, device=backend.device)
        arenas, totals = zeros(chains, arena_size), zeros(chains, 2, dtype=torch.float64)
        inputs, slots = zeros(self.split.inputs, capacity), zeros(self.plan.slots, capacity)
        shared = {"active": zeros(capacity, dtype=torch.uint8), "capacity": capacity}
        arena = {"arenas": arenas, "arena_size": arena_size}

        def exchange(name: str, entries: int, long: int, **arguments: Any) -> Launch:
            blocks = (long + -(-(entries - long) // _BLOCK_ENTRIES[backend.gpu])) * capacity // 8
            kernel = self._kernel(self.exchange_program, name).result()
            return kernel.bind(blocks, _EXCHANGE_THREADS, **shared, **arena, **arguments)

        launches = []
        if self._spreads:
            count = self.split.inputs
            launches.append(
                exchange("spread", count, 0, inputs=inputs, inputs_at=self.code.inputs_at, count=count)
            )
        for each, program, fixed in zip(self.plan.passes, self.row_programs, passes, strict=True):
            tiling, kernel = each.tiling, self._kernel(program, "rows").result()
            shape = tiling.blocks, 32 * tiling.chain_warps * tiling.row_warps * tiling.feature_warps
            launches.append(
                kernel.bind(*shape, tiling.shared_bytes, **fixed, **shared, inputs=inputs, slots=slots)
            )
        if passes:
            outputs = {"slots": slots, "totals": totals, "adjoints_at": self.code.adjoints_at}
            launches.append(exchange("collect", sums["count"], sums["long_count"], **sums, **outputs))
        arguments = tables | arena | {"inputs": inputs, "totals": totals, "capacity": capacity}
        return Workspace(shared["active"], arguments, launches)  # type: ignore[arg-type]

    def evaluate(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Float64 log densities, and gradients, at each row."""
        positions = positions.to(self.backend.device, self.dtype).contiguous()
        values, gradients = (
            positions.new_empty(len(positions), dtype=torch.float64),
            torch.empty_like(positions),
        )
        if not len(positions):
            return values, gradients
        compiling, space = self.prepare("evaluate"), self.workspace(min(len(positions), self.capacity))
        kernel = compiling.result()
        for at, value, gradient in zip(
            *(x.split(self.capacity) for x in (positions, values, gradients)), strict=True
        ):
            space.active.zero_()[: len(at)] = 1
            kernel(*self.grid(len(at)), **space.arguments, positions=at, values=value, gradients=gradient)
            for launch in space.launches:
                launch()
            kernel(*self.grid(len(at)), **space.arguments, positions=None, values=value, gradients=gradient)
        return values, gradients
