import numpy as np
import pytest

import mixwell as mx
from tests.gallery import SHORT_RUN


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def fit_pymc(mw):
    return lambda model: mw.sample(mx.from_pymc(model), **SHORT_RUN)


@pytest.fixture
def fit_numpyro(mw):
    return lambda model, *args, **kwargs: mw.sample(mx.from_numpyro(model, *args, **kwargs), **SHORT_RUN)
