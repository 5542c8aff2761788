import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr, logsumexp
from numpyro import sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import OrderedTransform
from numpyro.infer.reparam import LocScaleReparam


@numpyro.handlers.reparam(config={"theta": LocScaleReparam(0)})
def eight_schools(sigma, y=None):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(sigma)):
        sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau)), sigma), obs=y)


def logistic(X, y):
    alpha, beta = sample("alpha", dist.StudentT(3, 0, 2.5)), sample("beta", dist.Normal(0, 2).expand([3]))
    sample("y", dist.Bernoulli(logits=alpha + X @ beta), obs=y)


def varying_intercepts(group, x, y):
    mu, spread = sample("mu", dist.Normal(0, 10)), sample("spread", dist.Exponential(1))
    with numpyro.plate("county", 7):
        levels = sample("levels", dist.Normal(mu, spread))
    beta, sigma = sample("beta", dist.Normal(0, 10)), sample("sigma", dist.Exponential(1))
    with numpyro.plate("house", len(x)):
        sample("y", dist.Normal(levels[group] + beta * x, sigma), obs=y)


def negative_binomial(X, y):
    rate = jnp.exp(sample("alpha", dist.Normal(0, 2)) + jnp.dot(X, sample("beta", dist.Normal(jnp.zeros(3)))))
    sample("y", dist.NegativeBinomial2(rate, sample("phi", dist.Gamma(2, 0.5))), obs=y)


def _increasing(name, scale):
    return sample(name, dist.TransformedDistribution(dist.Normal(0, scale).expand([3]), OrderedTransform()))


def ordered_mixture(y):
    w, mu = sample("w", dist.Dirichlet(jnp.full(3, 2.0))), _increasing("mu", 5)
    sigma = sample("sigma", dist.HalfNormal(2).expand([3]))
    with numpyro.plate("row", len(y)):
        sample("y", dist.MixtureSameFamily(dist.Categorical(w), dist.Normal(mu, sigma)), obs=y)


def ordinal(X, y):
    beta = sample("beta", dist.Normal(0, 2), sample_shape=(3,))
    sample("y", dist.OrderedLogistic(X @ beta, _increasing("cuts", 2)), obs=y)


def lkj_effects(group, x, y):
    factor, scales = (
        sample("factor", dist.LKJCholesky(2, 2.0)),
        sample("scales", dist.Exponential(jnp.ones(2))),
    )
    means = sample("means", dist.Normal(0, 5).expand([2]).to_event(1))
    with numpyro.plate("county", 7):
        effects = sample("effects", dist.MultivariateNormal(means, scale_tril=jnp.diag(scales) @ factor))
    sigma = sample("sigma", dist.Exponential(1))
    sample("y", dist.Normal(effects[group, 0] + effects[group, 1] * x, sigma), obs=y)


def stochastic_volatility(y):
    mu, phi = sample("mu", dist.Normal(0, 2)), sample("phi", dist.Uniform(-1, 1))
    step_size, nu = sample("step_size", dist.Exponential(10)), sample("nu", dist.Exponential(0.1))

    def step(h, observed):
        h = sample("h", dist.Normal(mu + phi * (h - mu), step_size))
        sample("y", dist.StudentT(nu, 0, jnp.exp(h / 2)), obs=observed)
        return h, None

    scan(step, mu, y)


def garch(y):
    omega, alpha = sample("omega", dist.HalfNormal(1)), sample("alpha", dist.Uniform(0, 1))
    beta = sample("beta", dist.Uniform(0, 1 - alpha))

    def step(variance, _):
        observed = sample("y", dist.Normal(0, jnp.sqrt(variance)))
        return omega + alpha * observed**2 + beta * variance, None

    with numpyro.handlers.condition(data={"y": jnp.asarray(y)}):
        scan(step, 0.25, None, length=len(y))


def hidden_markov(y):
    moves, mu = sample("moves", dist.Dirichlet(1 + 4 * jnp.eye(3))), _increasing("mu", 5)
    emission = dist.Normal(mu, sample("sigma", dist.HalfNormal(2)))

    def step(forward, observed):
        return logsumexp(forward[:, None] + jnp.log(moves), axis=0) + emission.log_prob(observed), None

    last, _ = jax.lax.scan(step, emission.log_prob(y[0]), y[1:])
    numpyro.factor("y", logsumexp(last))


def gaussian_process(x, y):
    length, height = sample("length", dist.Gamma(2, 1)), sample("height", dist.HalfNormal(1))
    cov = height**2 * jnp.exp(-0.5 * jnp.power((x[:, None] - x) / length, 2.0))
    cov += (sample("noise", dist.HalfNormal(1)) ** 2 + 1e-6) * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance_matrix=cov), obs=y)


def censored(x, y):
    beta, sigma = sample("beta", dist.Normal(0, 2).expand([2])), sample("sigma", dist.HalfNormal(1))
    mean, low, high = beta[0] + beta[1] * x, y <= -1, y >= 1.5
    with numpyro.handlers.mask(mask=~(low | high)):
        sample("y", dist.Normal(mean, sigma), obs=y)
    numpyro.factor("below", log_ndtr((-1 - mean[low]) / sigma))
    numpyro.factor("above", jnp.where(high, jax.scipy.stats.norm.logcdf(mean, 1.5, sigma), 0))
