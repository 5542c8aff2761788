"""Models with discrete latents, as users write them, with few enough rows to enumerate every combination.

Each function takes nothing, and gives the values that each latent's elements can take.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from jax.experimental.ode import odeint
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.ops.indexing import Vindex

Y, COUNTS, X = np.array([-1.2, 0.4, 2.2, 1.9]), np.array([5, 3, 0, 1, 0, 2]), np.array([0.3, -1.0, 0.8, 1.7])
ANSWERS = np.array([[1, 0, 1, 1], [0, 0, 1, 0], [1, 1, 1, 0]])
SEEN = np.array([[0, 2, 1], [0, 0, 0], [3, 0, 1]])
IN_PYMC, IN_NUMPYRO = {}, {}


def in_pymc(build):
    IN_PYMC[build.__name__] = build


def in_numpyro(build):
    IN_NUMPYRO[build.__name__] = build


@in_pymc
def mixture():
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=4)
    mean = pm.Deterministic("mean", pm.Normal("mu", [-1, 0, 2], shape=3)[z])
    pm.Normal("y", mean, pm.HalfNormal("sigma", shape=3)[z], observed=Y)
    return {"z": range(3)}


@in_pymc
def two_change_points():
    first = pm.DiscreteUniform("first", 1, 4)
    second, rates, t = (
        pm.DiscreteUniform("second", first, 5),
        pm.Exponential("rates", 1, shape=3),
        np.arange(6),
    )
    pm.Poisson(
        "y", pt.switch(t < first, rates[0], pt.switch(t < second, rates[1], rates[2])), observed=COUNTS
    )
    return {"first": range(1, 5), "second": range(6)}


@in_pymc
def change_point_with_outliers():
    at, odd = pm.DiscreteUniform("at", 0, 3), pm.Bernoulli("odd", pm.Beta("share", 1, 4), shape=4)
    slopes = pm.Normal("slopes", shape=2)
    pm.Normal("y", slopes[(np.arange(4) > at).astype(int)] * X, 1 + 3 * odd, observed=Y)
    return {"at": range(4), "odd": range(2)}


@in_pymc
def occupancy_by_visit():
    site, present = np.repeat(np.arange(3), 3), pm.Bernoulli("present", logit_p=pm.Normal("a") * X[:3])
    pm.Bernoulli("y", pm.Beta("p", 2, 2) * present[site], observed=SEEN.ravel() > 0)
    return {"present": range(2)}


@in_pymc
def abundance():
    animals = pm.Truncated("animals", pm.Poisson.dist(pm.Gamma("rate", 2, 1)), upper=4, shape=3)
    pm.Binomial("y", animals[:, None], pm.Beta("p", 2, 2), observed=SEEN)
    return {"animals": range(5)}


@in_pymc
def thinned():
    hatched = pm.Binomial("hatched", [4, 1, 3], pm.Beta("share", 2, 2))
    pm.Binomial("y", hatched, pm.Beta("p", 2, 2), observed=[2, 0, 1])
    return {"hatched": range(5)}


@in_pymc
def latent_classes():
    z = pm.Categorical("z", pm.math.softmax(pm.Normal("b", shape=3) * X[:3, None], axis=-1))
    pm.Bernoulli("y", pm.Beta("theta", 1, 1, shape=(3, 4))[z], observed=ANSWERS)
    pm.Categorical(
        "grade", pm.Dirichlet("rates", np.ones(4), shape=(3, 3, 4))[z[:, None], np.arange(3)], observed=SEEN
    )
    return {"z": range(3)}


@in_pymc
def counts_with_nested_checks():
    z, means = pm.Bernoulli("z", 0.3, shape=6), pm.Gamma("means", 2, 1, shape=2)
    pm.NegativeBinomial("y", mu=means[z], alpha=pm.Gamma("alpha", 2, 1), observed=COUNTS)
    pm.ZeroInflatedPoisson("w", 0.7, means[1 - z], observed=COUNTS[::-1])
    return {"z": range(2)}


@in_pymc
def missing_covariate():
    smokes = pm.Bernoulli("smokes", pm.Beta("share", 1, 1), observed=np.ma.masked_equal([1, -1, 0, -1], -1))
    pm.Normal("y", pm.Normal("effect") * smokes, observed=Y)
    return {"smokes_unobserved": range(2)}


@in_pymc
def variable_selection():
    used = pm.Bernoulli("used", 0.4, shape=4)
    pm.Normal("y", pt.dot(SEEN @ ANSWERS, used * pm.Normal("beta", 0, 0.2 + used)), observed=Y[:3])
    return {"used": range(2)}


@in_pymc
def clusters():
    z, scales = pm.Categorical("z", [0.3, 0.7], shape=2), pm.HalfNormal("scales", shape=2)
    covariances = scales[:, None, None] * np.array([[1, 0.5], [0.5, 2]]) + np.eye(2)
    pm.MvNormal("y", pm.Normal("mu", shape=(2, 2))[z], covariances[z], observed=Y.reshape(2, 2))
    return {"z": range(2)}


@in_pymc
def chain_in_a_potential():
    z, moves = pm.DiscreteUniform("z", 0, 1, shape=7), pm.Dirichlet("moves", np.ones(2), shape=(2, 2))
    pm.Potential("chain", pm.logp(pm.Categorical.dist(moves[z[:-1]]), z[1:]).sum())
    pm.Poisson("y", pm.Gamma("rates", 2, 1, shape=2)[z], observed=[*COUNTS, 4])
    return {"z": range(2)}


@in_pymc
def chain_in_a_scan():
    def markov(moves, size):
        def step(state, moves):
            following = pm.Categorical.dist(moves[state])
            return following, pm.pytensorf.collect_default_updates([following])

        return pytensor.scan(step, None, pt.constant(0, dtype="int64"), [moves], n_steps=7, strict=True)[0]

    z = pm.CustomDist("z", pm.Dirichlet("moves", np.ones(2), shape=(2, 2)), dist=markov, dtype="int64")
    pm.Poisson("y", pm.Gamma("rates", 2, 1, shape=2)[z], observed=[*COUNTS, 4])
    return {"z": range(2)}


@in_pymc
def chain_of_pymc_extras():
    chain = pytest.importorskip("pymc_extras.distributions").DiscreteMarkovChain
    moves = pm.Dirichlet("moves", np.ones(2), shape=(2, 2))
    z = chain("z", P=moves, init_dist=pm.Categorical.dist([0.3, 0.7]), shape=7)
    pm.Poisson("y", pm.Gamma("rates", 2, 1, shape=2)[z], observed=[*COUNTS, 4])
    return {"z": range(2)}


@in_pymc
def chain_in_python():
    stay, states = pm.Beta("stay", 2, 2, shape=2), [pm.Bernoulli("z0", 0.5)]
    for t in range(1, 7):
        states.append(pm.Bernoulli(f"z{t}", stay[states[-1]]))
    pm.Poisson("y", pm.Gamma("rates", 2, 1, shape=2)[pt.stack(states)], observed=[*COUNTS, 4])
    return {f"z{t}": range(2) for t in range(7)}


@in_pymc
def change_point_in_a_recurrence():
    at, memory = pm.DiscreteUniform("at", 0, 3), pm.Beta("memory", 2, 2)
    pushes = pt.switch(np.arange(4) < at, 0.0, pm.Normal("push"))
    level = pytensor.scan(
        lambda u, x, m: pt.tanh(m * x + u), pushes, np.float64(0.5), memory, return_updates=False
    )
    pm.Normal("y", level, observed=Y)
    return {"at": range(4)}


@in_pymc
def censored_count():
    """PyMC gives it the dtype of its missing lower bound, a float."""
    n = pm.Censored("n", pm.Poisson.dist(pm.Gamma("rate", 2, 1)), lower=None, upper=3, shape=2)
    pm.Normal("y", n, observed=Y[2:])
    return {"n": range(5)}


@in_pymc
def shifted_count():
    def at_least_one(p, size):
        return 1 + pm.Binomial.dist(3, p, size=size)

    pm.Poisson("y", pm.CustomDist("n", pm.Beta("p", 2, 2), dist=at_least_one, shape=2), observed=COUNTS[:2])
    return {"n": range(1, 5)}


@in_pymc
def missing_cells_of_vectors():
    means = pm.Normal("means", shape=(2, 2))[pm.Bernoulli("z", 0.4, shape=2)]
    pm.MvNormal("y", means, np.array([[1, 0.9], [0.9, 1]]), observed=np.array([[1, np.nan], [0.3, 0.2]]))
    votes = np.ma.masked_equal([[1, -1, -1], [2, 0, 1]], -1)
    pm.Multinomial("votes", 3, pm.Dirichlet("shares", np.ones(3)), observed=votes)
    return {"z": range(2), "votes_unobserved": range(4)}


@in_pymc
def rain_or_sprinkler():
    rain, sprinkler = pm.Bernoulli("rain", pm.Beta("p", 2, 2), shape=2), pm.Bernoulli("sprinkler", 0.4)
    pm.Normal("y", (rain | sprinkler) + 2 * (rain & (1 - sprinkler)) - (rain[::-1] ^ 1), observed=Y[:2])
    return {"rain": range(2), "sprinkler": range(2)}


@in_numpyro
def skills():
    has = sample("has", dist.Bernoulli(sample("p", dist.Beta(2, 2))).expand([2, 3]))
    sample("y", dist.Normal((has[0] & has[1]) + 2 * (has[0] | ANSWERS[:, 1]) - (has[1] ^ 1)), obs=Y[:3])
    return {"has": range(2)}


@in_numpyro
def survivors():
    """Each step's range is set by the step before."""
    survive = sample("survive", dist.Beta(2, 2))

    def step(alive, count):
        alive = sample("alive", dist.Binomial(alive, survive))
        sample("y", dist.Poisson(alive + 0.1), obs=count)
        return alive, None

    scan(step, 3, COUNTS[:4])
    return {"alive": range(4)}


@in_numpyro
def switching_regression():
    slopes, weights = sample("slopes", dist.Normal().expand([3])), sample("w", dist.Dirichlet(jnp.ones(3)))
    with plate("rows", 4):
        z = sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(numpyro.deterministic("mean", slopes[z] * X), 0.7), obs=Y)
    return {"z": range(3)}


@in_numpyro
def annotators():
    confusion = sample("confusion", dist.Dirichlet(jnp.ones(2)).expand([4, 2]))
    with plate("items", 3, dim=-2):
        truth = sample(
            "truth", dist.Categorical(logits=sample("prior", dist.Normal().expand([3, 1, 2]).to_event(1)))
        )
        with plate("annotators", 4):
            sample("y", dist.Categorical(Vindex(confusion)[jnp.arange(4), truth, :]), obs=ANSWERS)
    return {"truth": range(2)}


@in_numpyro
def hidden_markov():
    moves, rates = (
        sample("moves", dist.Dirichlet(jnp.ones(3)).expand([3])),
        sample("rates", dist.Gamma(2, 1).expand([3])),
    )

    def step(state, count):
        state = sample("z", dist.Categorical(moves[state]), infer={"enumerate": "parallel"})
        sample("y", dist.Poisson(rates[state]), obs=count)
        return state, None

    scan(step, 0, np.array([*COUNTS, 4]))
    return {"z": range(3)}


@in_numpyro
def switching_autoregression():
    stay, means = sample("stay", dist.Beta(2, 2).expand([2])), sample("means", dist.Normal().expand([2]))

    def step(carry, y):
        state, residual = carry
        state = sample("z", dist.Bernoulli(stay[state]))
        sample("y", dist.Normal(means[state] + 0.5 * residual), obs=y)
        return (state, y - means[state]), None

    scan(step, (0, 0.0), np.r_[Y, X])
    return {"z": range(2)}


@in_numpyro
def capture_and_recapture():
    survive, catch = sample("survive", dist.Uniform()), sample("catch", dist.Uniform())

    def step(carry, caught):
        marked, alive = carry
        with plate("animals", 3), numpyro.handlers.mask(mask=marked):
            alive = sample("alive", dist.Bernoulli(marked * survive * alive + (1 - marked)))
            sample("y", dist.Bernoulli(catch * alive), obs=caught)
        return (marked | (caught > 0), alive), None

    scan(step, (ANSWERS[:, 0] > 0, jnp.ones(3, int)), ANSWERS[:, 1:].T)
    return {"alive": range(2)}


@in_numpyro
def ordered_change_points():
    first = sample("first", dist.DiscreteUniform(1, 4))
    second, rates = (
        sample("second", dist.DiscreteUniform(first, 5)),
        sample("rates", dist.Exponential().expand([3])),
    )
    regime = (jnp.arange(6) >= first).astype(int) + (jnp.arange(6) >= second)
    sample("y", dist.Poisson(rates[regime]), obs=COUNTS)
    return {"first": range(1, 5), "second": range(6)}


@in_numpyro
def sites_and_counts():
    share, rate, p = (
        sample("share", dist.Uniform()),
        sample("rate", dist.Gamma(2, 1)),
        sample("p", dist.Uniform()),
    )
    with plate("sites", 3, dim=-2):
        suitable, animals = (
            sample("suitable", dist.Bernoulli(share)),
            sample("animals", dist.Binomial(3, share)),
        )
        with plate("visits", 3):
            sample("y", dist.Binomial(animals, p), obs=jnp.asarray(SEEN))
            sample("calls", dist.Poisson(rate * suitable), obs=SEEN)
    return {"suitable": range(2), "animals": range(4)}


TIMES, TIGHT = np.array([0.0, 0.4, 1.1, 2.5]), {"rtol": 1e-12, "atol": 1e-12}


def absorbed(y, t, uptake, decay):
    return jnp.stack([-uptake * y[0], uptake * y[0] - decay * y[1]])


@in_numpyro
def outliers_around_an_ode():
    rates = sample("rates", dist.LogNormal().expand([2]))
    level = odeint(absorbed, jnp.array([3.0, 0]), TIMES, *rates, **TIGHT)[:, 1]
    with plate("rows", 4):
        wild = sample("wild", dist.Bernoulli(0.2))
        sample("y", dist.Normal(level, 0.5 + 2 * wild), obs=Y)
    return {"wild": range(2)}


@in_numpyro
def a_class_for_each_subjects_ode():
    uptake, decays = sample("uptake", dist.LogNormal()), sample("decays", dist.LogNormal().expand([3]))
    with plate("subjects", 3):
        kind, took = (
            sample("kind", dist.Categorical(np.array([0.5, 0.3, 0.2]))),
            sample("took", dist.Bernoulli(0.7)),
        )

    def subject(decay, dose, times):
        return odeint(absorbed, jnp.stack([dose, 0.5]), times, uptake, decay, **TIGHT)[:, 1]

    level = jax.vmap(subject)(decays[kind], 3.0 * took, TIMES * np.array([[1], [0.7], [1.5]]))
    sample("y", dist.Normal(numpyro.deterministic("level", level), 0.7), obs=ANSWERS)
    return {"kind": range(3), "took": range(2)}


@in_numpyro
def a_change_point_in_a_flow_and_a_lag():
    rates = sample("rates", dist.LogNormal().expand([2]))
    change, lag = sample("change", dist.DiscreteUniform(0, 2)), sample("lag", dist.Bernoulli(0.4))

    def flow(y, t):
        return jnp.tanh(t - change) * rates[0] - rates[1] * y

    level = odeint(flow, 1.0, jnp.append(-0.5 * lag, TIMES + 0.1 + 0.3 * lag), **TIGHT)[1:]
    sample("y", dist.Normal(level, 0.7), obs=Y)
    return {"change": range(3), "lag": range(2)}


@in_numpyro
def missed_doses():
    """Each solve starts from the last."""
    decay = sample("decay", dist.LogNormal())
    took = sample("took", dist.Bernoulli(0.7).expand([4]))

    def day(level, dose):
        level = odeint(lambda y, t: -decay * y, level + dose, jnp.arange(2.0), **TIGHT)[1]
        return level, level

    sample("y", dist.Normal(jax.lax.scan(day, 0.0, 2.0 * took)[1], 0.7), obs=Y)
    return {"took": range(2)}
