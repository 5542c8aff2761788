"""Philox in NumPy, to predict the random numbers that kernels make for themselves."""

import numpy as np
import torch

LATENT_NOISE, COMPONENT_CHOICE, PROPOSAL_DRAW = 3, 4, 5  # mw::Purpose
_LOW, _SHIFT = np.uint64(2**32 - 1), np.uint64(32)


def _words(seed, purpose, streams, indices, iteration):
    """(streams, indices, 4)."""
    stream, index = np.meshgrid(*(np.arange(n, dtype=np.uint64) for n in (streams, indices)), indexing="ij")
    counter = [index, np.full_like(index, iteration), stream, np.full_like(index, purpose)]
    for step in range(10):
        keys = np.array(
            [seed + step * 0x9E3779B9 & 2**32 - 1, (seed >> 32) + step * 0xBB67AE85 & 2**32 - 1], "u8"
        )
        first, second = counter[0] * np.uint64(0xD2511F53), counter[2] * np.uint64(0xCD9E8D57)
        counter = [
            second >> _SHIFT ^ counter[1] ^ keys[0],
            second & _LOW,
            first >> _SHIFT ^ counter[3] ^ keys[1],
            first & _LOW,
        ]
    return np.stack(counter, -1)


def uniforms(seed, purpose, streams, iteration=0):
    """Each stream's first uniform."""
    return torch.from_numpy((_words(seed, purpose, streams, 1, iteration)[:, 0, 0] + 0.5) / 2**32)


def normals(seed, purpose, streams, dim, iteration=0):
    """Each stream's first `dim` normals."""
    pairs = _words(seed, purpose, streams, -(-dim // 4), iteration).reshape(streams, -1, 2) / 2**32
    radius, angle = np.sqrt(-2 * np.log(pairs[..., 0] + 2**-33)), 2 * np.pi * pairs[..., 1]
    both = np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1)
    return torch.from_numpy(both.reshape(streams, -1)[:, :dim].copy())
