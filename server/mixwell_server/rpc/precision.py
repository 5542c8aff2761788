"""The `precision` field of a request."""

import torch

from mixwell.errors import InvalidArgumentError
from mixwell_kernels.mcmc.chains import PRECISIONS

_CHOICES = PRECISIONS | {"": None}


def decode_precision(precision: str) -> torch.dtype | None:
    """None leaves the choice to the server."""
    if precision not in _CHOICES:
        raise InvalidArgumentError(f'precision is {precision[:80]!r}; use "auto", "float32" or "float64"')
    return _CHOICES[precision]
