"""The `precision` field of a request."""

import torch

from mixwell.errors import InvalidArgumentError

_CHOICES = {"": None, "auto": None, "float32": torch.float32, "float64": torch.float64}


def decode_precision(precision: str) -> torch.dtype | None:
    """None leaves the choice to the server."""
    if precision not in _CHOICES:
        raise InvalidArgumentError(f'precision is {precision[:80]!r}; use "auto", "float32" or "float64"')
    return _CHOICES[precision]
