"""Chooses the compile-time shape of a sweep. tile_shape.cuh says what each constant means."""

import functools
import itertools
from typing import NamedTuple

import torch

from mixwell_kernels.mixture.layout import Shape
from mixwell_kernels.runtime import Backend, Program, ceil_div, round_up

_CPU_TILE = 256
_CPU_SLOTS = 64  # not the number of cores, which would then change the order of sums
_FLUSH_WIDTH = 8
_REGISTER_FILE = 65536
_TILES = (512, 256, 128, 64, 32, 16, 8, 4)


class Panels(NamedTuple):
    """How update.cu packs a fit's parameters for a sweep (see tile_densities.cuh)."""

    block: int  # columns
    group: int  # components
    panel_size: int  # the length of one panel
    panel_stride: int  # the length of all of a fit's


class _Footprint(NamedTuple):
    block: int  # a panel's columns
    shared: int  # bytes
    resident_blocks: int  # of one processor


class Tiling(NamedTuple):
    program: Program
    threads: int
    shared: int
    tile: int  # rows
    slots: int  # blocks that fill the device
    panels: Panels


@functools.lru_cache(256)
def tiling_for(backend: Backend, shape: Shape, stored: torch.dtype, real: torch.dtype) -> Tiling:
    if backend.gpu:
        return gpu_tiling(shape, stored, real, backend.shared_limit, backend.processors)
    block = 2 if shape.diagonal or shape.dim <= 2 else 4
    columns = round_up(shape.dim, block)
    shared = (2 * columns + shape.components) * (_CPU_TILE * real.itemsize + 64)
    program = Program.of(
        "mixture/vectors.cpp", stored=stored, real=real, DIAGONAL=shape.diagonal, TILE=_CPU_TILE, BLOCK=block
    )
    return Tiling(program, 1, shared, _CPU_TILE, _CPU_SLOTS, _panels(shape, real, columns, 1))


def gpu_tiling(
    shape: Shape, stored: torch.dtype, real: torch.dtype, shared_limit: int, processors: int
) -> Tiling:
    vector, dim, components = 16 // real.itemsize, shape.dim, shape.components
    span, usual_block = _span_and_block(shape, vector)
    group = (8 if components > 4 else 4) if shape.diagonal else 1
    spans = ceil_div(dim, span)
    patches = components * (spans if shape.diagonal else spans * (spans + 1) // 2)
    large_patches = span == 8 and spans > 1 and not shape.diagonal
    registers = 168 if large_patches else 80 if dim <= vector else 128

    def footprint(tile: int, threads: int) -> _Footprint:
        # Sums that stay in registers through the E-step leave it room for only eight columns.
        width = 8 if large_patches and patches <= threads else usual_block
        columns = round_up(dim, width)
        scratch = max(threads // 32 * _panels(shape, real, width, group).panel_size, _FLUSH_WIDTH * threads)
        reals = scratch + (columns + components) * (tile + vector) + columns // span * vector
        shared = reals * real.itemsize
        blocks = min(shared_limit // (shared + 1024), _REGISTER_FILE // (threads * registers))
        return _Footprint(width, shared, blocks)

    def cost(choice: tuple[int, int]) -> float:
        """Time per row, in no unit. The weights come from timings on an H100."""
        tile, threads = choice
        blocks, runs = footprint(tile, threads).resident_blocks, tile // vector
        tasks = ceil_div(components, group) * ceil_div(tile, 32 * vector)
        e_step = round_up(tasks, threads // 32) / tasks * max(1, 32 * vector / tile) ** 0.5
        if patches <= threads:
            m_step = ceil_div(runs, threads // patches) * threads / (runs * patches)
        else:
            m_step = round_up(patches, 128) / patches * (1 + 48 / tile)  # it writes its sums after each tile
        latency = max(1, _REGISTER_FILE / (registers * blocks * threads)) ** 0.4 * (1 + 0.03 / blocks)
        return (e_step + 1.5 * m_step) * latency * (1 + 8 / tile)

    # Whole multiples of four warps load a processor's four schedulers evenly.
    choices = itertools.product(_TILES, (128, 256, 384))
    tile, threads = min((choice for choice in choices if footprint(*choice).resident_blocks), key=cost)
    block, shared, blocks = footprint(tile, threads)
    program = Program.of(
        "mixture/tiles.cu",
        stored=stored,
        real=real,
        DIM=dim,
        DIAGONAL=shape.diagonal,
        THREADS=threads,
        BLOCKS_PER_PROCESSOR=blocks,
        TILE=tile,
        BLOCK=block,
        GROUP=group,
        SPAN=span,
        RESIDENT=patches <= threads,
        SLICED=2 * patches <= threads,
    )
    return Tiling(program, threads, shared, tile, blocks * processors, _panels(shape, real, block, group))


def _span_and_block(shape: Shape, vector: int) -> tuple[int, int]:
    """The span and the block that waste least on padding, within the registers that a thread has."""
    dim = shape.dim
    if shape.diagonal:
        width = ceil_div(dim, ceil_div(dim, 4 * vector))
        return width, width
    if dim <= 4 + vector:
        return dim, dim

    def triangle(width: int) -> int:
        return ceil_div(dim, width) * (ceil_div(dim, width) + 1) // 2

    span = min((8, 4) if vector == 4 else (4,), key=lambda width: triangle(width) * width * (width + 4))
    blocks = [width for width in (16, 12, 8) if width % span == 0]
    return span, min(blocks, key=lambda width: round_up(dim, width) ** 2 / 2 + 3 * width * triangle(width))


def _panels(shape: Shape, real: torch.dtype, block: int, group: int) -> Panels:
    blocks = ceil_div(shape.dim, block)
    size = (3 * block + 1) * group if shape.diagonal else block * block + 2 * block + 1
    size = round_up(size, 16 // real.itemsize)
    count = ceil_div(shape.components, group) * (blocks if shape.diagonal else blocks * (blocks + 1) // 2)
    return Panels(block, group, size, size * count)
