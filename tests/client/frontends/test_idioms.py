"""Indexing, linear algebra, loops and functions: each idiom's value and gradient against its library's."""

import numpy as np
import pytest

from tests import references
from tests.client.frontends import idioms

pytest.importorskip("numpyro"), pytest.importorskip("pymc")
QUICK = {"pymc": ["split index", "updates", "tapped"], "numpyro": ["split index", "updates", "lagged"]}
IDIOMS = {"pymc": idioms.in_pytensor(), "numpyro": idioms.in_jax()}


def scalar(x, result):
    """With another weight for each element, so that no two can change places."""
    return x.sin(result.ravel() + x.sqrt(1.0 + x.arange(result.size))).sum()


def case_of(library, idiom):
    if library == "pymc":
        import pymc as pm
        import pytensor.tensor as pt

        with pm.Model() as model:
            latents = pm.Flat("v", shape=5), pm.Flat("m", shape=(3, 4)), pm.Flat("s")
            pm.Potential("idiom", scalar(pt, idiom(pt, *latents)))
        return references.pymc_case(model)

    import jax.numpy as jnp
    import numpyro
    from numpyro.distributions import Normal

    def model():
        shapes = {"v": (5,), "m": (3, 4), "s": ()}
        latents = (numpyro.sample(name, Normal().expand(shape)) for name, shape in shapes.items())
        numpyro.factor("idiom", scalar(jnp, idiom(jnp, *latents)))

    return references.numpyro_case(model)


@pytest.mark.parametrize(
    ("library", "name"),
    [
        pytest.param(library, name, marks=[] if name in QUICK[library] else [pytest.mark.long])
        for library, table in IDIOMS.items()
        for name in table
    ],
)
def test_the_idiom_matches_its_library(library, name):
    assert np.max(references.errors(case_of(library, IDIOMS[library][name]), [0.3, 1, 1, 1])) < 1e-9
