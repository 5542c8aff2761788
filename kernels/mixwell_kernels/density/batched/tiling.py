"""How a likelihood's chains, rows and features are divided between blocks and warps."""

import math
from dataclasses import dataclass

import torch

from mixwell_kernels.density.batched.split import Likelihood
from mixwell_kernels.runtime import Backend

MAX_BLOCK = 1024  # threads; a larger team is a cluster of blocks
CLUSTER_BLOCK = 512
MAX_CLUSTER = 8
_CPU_STAGE_ROWS = 256
_CPU_SLICES = 64  # whatever the number of cores, since slices decide the order of sums
_WARPS = 4
_MAX_FEATURE_WARPS = 8
_PARTS = {4: 10, 8: 8}  # runs of 8 features that a warp's registers hold, by the size of a real
_REGISTERS = 65_536  # in a multiprocessor
_MAX_WAVES = 4


def has_clusters(backend: Backend) -> bool:
    return int(getattr(backend, "architecture", "sm_0").removeprefix("sm_")) >= 90


def capacity_for(chains: int, gpu: bool) -> int:
    """The chains, rounded up to fill blocks."""
    unit = next(unit for unit in (8, 16, 32, 16 * _WARPS) if chains <= unit or unit > 32) if gpu else 8
    if unit == 16 * _WARPS and chains < 4 * unit:
        unit = 16
    return -(-chains // unit) * unit


@dataclass(frozen=True)
class Tiling:
    """See rows.cu and rows_gpu.cuh. On the CPU a slice is one run, and the warps are all 1."""

    strides: tuple[int, ...]  # the reals that each matrix takes in a row, with padding
    stage_rows: int
    slices: int
    slice_stages: int
    shared_bytes: int
    blocks: int
    runs_per_warp: int = 1
    halves: int = 1
    chain_warps: int = 1
    row_warps: int = 1
    feature_warps: int = 1
    tiles: int = 1
    buffers: int = 0
    resident: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.chain_warps * self.row_warps * self.feature_warps

    @property
    def lanes(self) -> int:
        return self.slices * self.row_warps

    @property
    def runs(self) -> int:
        return self.lanes * self.runs_per_warp

    @property
    def padded_rows(self) -> int:
        return self.slices * self.slice_stages * self.stage_rows

    def arrange(self, rows: torch.Tensor) -> torch.Tensor:
        """From the order of the runs to that of the stages."""
        if self.runs_per_warp == 1:
            return rows
        runs = rows.view(self.slices, self.row_warps, self.runs_per_warp, -1, self.tiles, 2)
        return runs.permute(0, 3, 1, 4, 2, 5).flatten()


def choose_tiling(likelihood: Likelihood, capacity: int, backend: Backend, dtype: torch.dtype) -> Tiling:
    if not backend.gpu:
        return _cpu_tiling(likelihood, capacity, dtype)
    size = dtype.itemsize
    strides = tuple(width + (4 - width) % 8 for width in map(likelihood.width, likelihood.matrices))
    feature_warps, most_parts = 1, max(_PARTS[size], _parts(likelihood, _MAX_FEATURE_WARPS))
    while feature_warps < _MAX_FEATURE_WARPS and _parts(likelihood, feature_warps) > most_parts:
        feature_warps *= 2
    parts = _parts(likelihood, feature_warps)
    warps = max(_WARPS, feature_warps)
    halves = min(2, capacity // 8)
    chain_warps = math.gcd(warps // feature_warps, capacity // (8 * halves))
    row_warps = warps // (feature_warps * chain_warps)

    varying = len(likelihood.varying)
    tiles = 1 if parts > _PARTS[size] or varying > 12 or likelihood.instructions > 150 else 2
    if not parts and varying <= 6 and likelihood.instructions <= 60:
        tiles = 4
    held = tiles * (8 * len(likelihood.predictors) + 2 * halves * len(likelihood.effects) + 6)
    held += 2 * halves * len(likelihood.shared) + len(likelihood.settings)
    registers = 48 + (8 + size) * parts + held * size // 4 + 24 * (size == 8)
    resident = min(max(_REGISTERS // (32 * warps * registers), 8 // warps), 6)

    row_bytes = size * max(1, sum(strides) + len(likelihood.columns) + len(likelihood.groupings))
    exchange = 32 * warps * 4 * tiles * size * (feature_warps > 1)
    stage_rows = 8 * tiles * row_warps
    room = backend.shared_limit // resident - exchange - 1024
    while stage_rows < 64 and 3 * 2 * stage_rows * row_bytes <= room:
        stage_rows *= 2
    while resident > 1 and 2 * stage_rows * row_bytes > room:
        resident -= 1
        room = backend.shared_limit // resident - exchange - 1024
    buffers = min(4, room // (stage_rows * row_bytes))
    buffers = buffers if buffers > 1 else 0

    chain_blocks = capacity // (8 * halves * chain_warps)
    stages = -(-likelihood.rows // stage_rows)
    slice_stages = _slice_stages(stages, chain_blocks, backend.processors * resident)
    slices, shared = -(-stages // slice_stages), buffers * stage_rows * row_bytes + exchange
    return Tiling(
        strides, stage_rows, slices, slice_stages, shared, slices * chain_blocks,
        4, halves, chain_warps, row_warps, feature_warps, tiles, buffers, resident,
    )  # fmt: skip


def _parts(likelihood: Likelihood, feature_warps: int) -> int:
    return sum(-(-source.node.size // (8 * feature_warps)) for source in likelihood.predictors)


def _slice_stages(stages: int, chain_blocks: int, places: int) -> int:
    """The card runs `places` blocks at once, and each costs about two stages to start and finish."""

    def time(length: int) -> int:
        return -(-chain_blocks * -(-stages // length) // places) * (length + 2)

    most = max(_MAX_WAVES * places // chain_blocks, 2 * _MAX_WAVES)
    return min(dict.fromkeys(-(-stages // slices) for slices in range(1, most + 1)), key=time)


def _cpu_tiling(likelihood: Likelihood, capacity: int, dtype: torch.dtype) -> Tiling:
    stages = -(-likelihood.rows // _CPU_STAGE_ROWS)
    slice_stages = max(2, -(-stages // _CPU_SLICES))
    slices = -(-stages // slice_stages)
    dense = likelihood.coefficients + len(likelihood.shared)
    columns = len(likelihood.leaves) + len(likelihood.varying) + 2
    shared = columns * _CPU_STAGE_ROWS * dtype.itemsize + 8 * capacity * (dense + 2)
    strides = tuple(map(likelihood.width, likelihood.matrices))
    return Tiling(strides, _CPU_STAGE_ROWS, slices, slice_stages, shared, slices)
