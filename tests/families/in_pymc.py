import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import ordered


def eight_schools(y, sigma):
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Deterministic("theta", mu + tau * pm.Normal("offsets", dims="school"), dims="school")
        pm.Normal("y", theta, pm.Data("sigma", sigma, dims="school"), observed=y, dims="school")
    return model


def logistic(X, y):
    with pm.Model() as model:
        alpha, beta = pm.StudentT("alpha", nu=3, mu=0, sigma=2.5), pm.Normal("beta", 0, 2, shape=3)
        pm.Bernoulli("y", p=pm.math.invlogit(alpha + pm.math.dot(X, beta)), observed=y)
    return model


def varying_intercepts(group, x, y):
    with pm.Model(coords={"county": range(7), "house": range(len(y))}) as model:
        county, floor = pm.Data("county_of", group, dims="house"), pm.Data("floor", x, dims="house")
        levels = pm.Normal("levels", pm.Normal("mu", 0, 10), pm.Exponential("spread", 1), dims="county")
        mean = levels[county] + pm.Normal("beta", 0, 10) * floor
        pm.Normal("y", mean, pm.Exponential("sigma", 1), observed=y, dims="house")
    return model


def negative_binomial(X, y):
    with pm.Model() as model:
        rate = pm.math.exp(pm.Normal("alpha", 0, 2) + X @ pm.Normal("beta", shape=3))
        pm.NegativeBinomial("y", mu=rate, alpha=pm.Gamma("phi", 2, 0.5), observed=y)
    return model


def ordered_mixture(y):
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.full(3, 2.0))
        mu = pm.Normal("mu", 0, 5, shape=3, transform=ordered, initval=[-2, 0, 2])
        pm.NormalMixture("y", w, mu, pm.HalfNormal("sigma", 2, shape=3), observed=y)
    return model


def ordinal(X, y):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2, shape=3)
        cuts = pm.Normal("cuts", mu=[-1, 0, 1], sigma=2, transform=ordered)
        pm.OrderedLogistic("y", eta=X @ beta, cutpoints=cuts, observed=y)
    return model


def lkj_effects(group, x, y):
    with pm.Model(coords={"county": range(7), "effect": ["level", "slope"]}) as model:
        factor, _, _ = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))
        means = pm.Normal("means", 0, 5, dims="effect")
        effects = pm.MvNormal("effects", means, chol=factor, dims=("county", "effect"))
        pm.Normal("y", effects[group, 0] + effects[group, 1] * x, pm.Exponential("sigma", 1), observed=y)
    return model


def stochastic_volatility(y):
    with pm.Model(coords={"time": range(len(y))}) as model:
        step_size = pm.Exponential("step_size", 10)
        h = pm.GaussianRandomWalk("h", sigma=step_size, init_dist=pm.Normal.dist(0, 100), dims="time")
        pm.StudentT("y", nu=pm.Exponential("nu", 0.1), lam=np.exp(-2 * h), observed=y, dims="time")
    return model


def garch(y):
    with pm.Model() as model:
        omega, alpha = pm.HalfNormal("omega", 1), pm.Uniform("alpha", 0, 1)
        beta = pm.Uniform("beta", 0, 1 - alpha)
        pm.GARCH11("y", omega=omega, alpha_1=alpha, beta_1=beta, initial_vol=0.5, observed=y)
    return model


def hidden_markov(y):
    with pm.Model() as model:
        moves = pm.Dirichlet("moves", 1 + 4 * np.eye(3))
        mu = pm.Normal("mu", 0, 5, shape=3, transform=ordered, initval=[-1, 0, 1])
        emitted = pm.logp(pm.Normal.dist(mu, pm.HalfNormal("sigma", 2)), y[:, None])
        forward = pytensor.scan(
            lambda emission, forward, log_moves: pt.logsumexp(forward[:, None] + log_moves, 0) + emission,
            sequences=emitted[1:],
            outputs_info=emitted[0],
            non_sequences=pt.log(moves),
            return_updates=False,
        )
        pm.Potential("y", pt.logsumexp(forward[-1]))
    return model


def gaussian_process(x, y):
    with pm.Model() as model:
        cov = pm.HalfNormal("height", 1) ** 2 * pm.gp.cov.ExpQuad(1, ls=pm.Gamma("length", 2, 1))
        pm.gp.Marginal(cov_func=cov).marginal_likelihood(
            "y", X=x[:, None], y=y, sigma=pm.HalfNormal("noise", 1)
        )
    return model


def censored(x, y):
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2, shape=2)
        latent = pm.Normal.dist(beta[0] + beta[1] * x, pm.HalfNormal("sigma", 1))
        pm.Censored("y", latent, lower=-1, upper=1.5, observed=y)
    return model
