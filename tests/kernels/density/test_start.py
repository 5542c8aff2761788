"""The search for a starting point."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell_kernels.density.start import find_start
from mixwell_kernels.errors import InputError
from tests.densities import density_of, interpreted


def searched(log_prob, start):
    target = density_of(mx.Model(log_prob, {"x": mx.real()}))
    target.start, backend = start, SimpleNamespace(device=torch.device("cpu"))
    density = SimpleNamespace(
        target=target, dtype=torch.float64, backend=backend, evaluate=lambda x: interpreted(target, x)
    )
    return find_start(density, 4, 0, None).positions


@pytest.mark.parametrize("start", [None, np.zeros(1)])
def test_the_search_widens_before_it_refuses(start):
    assert (searched(lambda x: (x - 400).log() - x, start) > 400).all()
    with pytest.raises(InputError, match="not finite at any of 352 random starting points"):
        searched(lambda x: x - math.inf, start)
