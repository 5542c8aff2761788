"""The sum over a model's discrete latents, against its own library's density at every combination."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import mixwell as mx
from mixwell.modeling.positions import split
from tests.densities import assert_matches, compiled, density_of, interpreted, random_points

pm, numpyro, jax = map(pytest.importorskip, ["pymc", "numpyro", "jax"])
from tests.client.frontends.discrete_models import IN_NUMPYRO, IN_PYMC  # noqa: E402

dist, sample = numpyro.distributions, numpyro.sample

pytestmark = pytest.mark.filterwarnings("ignore")
SHORT = {"mixture", "two_change_points", "occupancy_by_visit", "hidden_markov", "censored_count"}


def cases(models):
    return [name if name in SHORT else pytest.param(name, marks=pytest.mark.long) for name in models]


def combinations(ranges, variables):
    """Each latent's values, with a leading axis of all combinations."""
    shapes = {name: variables[name].shape for name in ranges}
    each = [ranges[name] for name, shape in shapes.items() for _ in range(math.prod(shape))]
    return split(np.array(list(itertools.product(*each))), shapes)


def assert_sums(target, ranges, log_joint, device):
    """`log_joint` takes unconstrained parameters and all combinations. One slope is compared."""
    density = density_of(target)
    point, direction = 0.5 * random_points(2, density.dim)
    latents = combinations(ranges, density.model.variables)
    near = [log_joint(split((point + h * direction).numpy(), target.layout), latents) for h in (-1e-5, 1e-5)]
    below, above = map(special.logsumexp, near)
    found = value, slopes = interpreted(density, point[None])
    assert float(value) == pytest.approx((below + above) / 2, abs=1e-7)
    assert float(slopes[0] @ direction) == pytest.approx((above - below) / 2e-5, abs=1e-6)
    made = target._get_probe._trace.evaluate(
        point.numpy(), *(x[0].long().numpy() for x in density.outputs(target._trace.summed, point[None]))
    )
    (conditional,) = density.model.host.evaluate([density.model.log_conditional], point[None])
    assert made.value == pytest.approx(float(value + conditional), abs=1e-9)
    if device:
        assert_matches(compiled(density, point[None], device), found)


@pytest.fixture
def compiling_on(request):
    """The long suite also compiles each model."""
    return torch.device("cpu") if request.config.getoption("--long") else None


@pytest.mark.parametrize("name", cases(IN_PYMC))
def test_pymc(name, compiling_on):
    with pm.Model() as model:
        ranges = IN_PYMC[name]()
    function = model.compile_logp(mode="FAST_COMPILE")
    names = {rv.name: model.rvs_to_values[rv].name for rv in model.free_RVs}

    def log_joint(free, latents):
        each = (
            free | dict(zip(latents, values, strict=True)) for values in zip(*latents.values(), strict=True)
        )
        return [function({names[key]: x for key, x in point.items()}) for point in each]

    assert_sums(mx.from_pymc(model), ranges, log_joint, compiling_on)


@pytest.mark.parametrize("name", cases(IN_NUMPYRO))
def test_numpyro(name, compiling_on):
    model, ranges = IN_NUMPYRO[name], {}

    def run():
        ranges.update(model())

    @jax.jit
    def energies(free, latents):
        def one(values):
            return numpyro.infer.util.potential_energy(
                numpyro.handlers.substitute(model, values), (), {}, free
            )

        return jax.vmap(one)(latents)

    def log_joint(free, latents):
        with jax.enable_x64(True):
            return -np.asarray(energies(free, latents))

    assert_sums(mx.from_numpyro(run), ranges, log_joint, compiling_on)


def density_at(target, x):
    return float(interpreted(density_of(target), torch.tensor([[x]], dtype=torch.float64))[0])


def test_latents_keep_to_their_support_without_numpyro_s_validation():
    def model():
        x = sample("x", dist.Normal())
        split = sample("split", dist.Multinomial(2, np.array([0.3, 0.7]), validate_args=False))
        size = sample("size", dist.DiscreteUniform(0, np.array([1, 3]), validate_args=False).expand([1, 2]))
        sample("y", dist.Normal(x * split[0] + size[0, 0] - size[0, 1]), obs=0.5)

    first, small, large = np.ix_(range(3), range(2), range(4))
    joint = stats.binom.pmf(first, 2, 0.3) / 8 * stats.norm.pdf(0.5, 0.4 * first + small - large)
    assert density_at(mx.from_numpyro(model), 0.4) == pytest.approx(np.log(joint.sum() * stats.norm.pdf(0.4)))


@pytest.mark.long
def test_a_truncated_count_that_pymc_takes_for_continuous():
    with pm.Model() as model:
        tries = pm.Truncated("tries", pm.Geometric.dist(0.3), upper=4)
        pm.Normal("y", pm.Flat("x") * tries, observed=1.0)
    values = np.arange(1, 5)
    wanted = stats.geom.pmf(values, 0.3) / stats.geom.cdf(4, 0.3) @ stats.norm.pdf(1, 0.4 * values)
    assert density_at(mx.from_pymc(model), 0.4) == pytest.approx(np.log(wanted))


def test_bitwise_logic_of_larger_integers_is_refused():
    with pm.Model() as model:
        pm.Normal("y", pm.Binomial("n", 2, pm.Beta("p", 1, 1)) | pm.Bernoulli("z", 0.5), observed=1)
    with pytest.raises(mx.ModelError, match="Compare the integers first"):
        mx.from_pymc(model)
