import numpy as np
import pytest

from mixwell_kernels.density.choice import compile_for_points
from mixwell_kernels.runtime import backend_for
from mixwell_kernels.vi.fit import Fit
from mixwell_kernels.vi.options import Options
from mixwell_server.resources.vi_fit import ViFit
from tests.conjugate import conjugate_regression
from tests.densities import message_of, spec_of
from tests.server.saving import through_json


@pytest.mark.parametrize("options", [Options("meanfield"), Options("mixture", 2)], ids=lambda o: o.family)
def test_a_fit_restored_after_every_step_ends_with_the_same_bits(real_device, options):
    spec = spec_of(message_of(conjugate_regression()[0]))
    compiled = compile_for_points(spec.build(), backend_for(real_device))
    whole, pieces = (ViFit(spec, Fit.create(compiled, options, 2**64 - 1)) for _ in range(2))
    while whole.fit.state.status == "running":
        whole.fit.step()
        pieces.fit.step()
        pieces = through_json(pieces, real_device)
    assert whole.fit.state.steps > 5
    assert pieces.fit.state.trace == whole.fit.state.trace
    assert np.array_equal(pieces.fit.state.approximation.scales, whole.fit.state.approximation.scales)
    assert pieces.assessment(lambda: None) == whole.assessment(lambda: None)
