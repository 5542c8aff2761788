"""Each family's compiled value and gradient against its own library's, near the start and far from it."""

import importlib

import numpy as np
import pytest

from tests import references
from tests.families import NAMES, data_of

QUICK = {
    ("pymc", "varying_intercepts"),
    ("pymc", "gaussian_process"),
    ("pymc", "garch"),
    ("numpyro", "stochastic_volatility"),
}
# A Cholesky factor's condition grows quickly with the distance, and both sides round differently.
FACTORED = {"lkj_effects", "gaussian_process"}
NEAR, FAR = [0.01, 0.3, 1, 1], [2, 2, 3, 3, 4]


def case_of(library, name):
    pytest.importorskip(library)
    model, data = getattr(importlib.import_module(f"tests.families.in_{library}"), name), data_of(name)
    if library == "numpyro":
        return references.numpyro_case(model, **data)
    return getattr(references, f"{library}_case")(model(**data))


@pytest.mark.parametrize(
    ("library", "name"),
    [
        pytest.param(library, name, marks=[] if (library, name) in QUICK else [pytest.mark.long])
        for library in ("torch", "pymc", "numpyro")
        for name in NAMES
    ],
)
def test_the_family_matches_its_library(library, name, real_device):
    errors = references.errors(case_of(library, name), NEAR + FAR, real_device)
    near, far = errors[: len(NEAR)], errors[len(NEAR) :]
    assert near.max() <= 1e-8
    assert np.isfinite(far).sum() >= 3
    assert np.nanmax(far) <= (1e-5 if name in FACTORED else 1e-8)
