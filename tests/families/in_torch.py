import torch
from torch.distributions import (
    Bernoulli,
    Beta,
    Categorical,
    Dirichlet,
    Exponential,
    Gamma,
    HalfCauchy,
    HalfNormal,
    LKJCholesky,
    MixtureSameFamily,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    StudentT,
)
from torch.nn.functional import logsigmoid

import mixwell as mx


def eight_schools(**data):
    def log_prob(offsets, mu, tau, y, sigma):
        return {
            "offsets": Normal(0.0, 1.0).log_prob(offsets),
            "mu": Normal(0.0, 5.0).log_prob(mu),
            "tau": HalfCauchy(5.0).log_prob(tau),
            "y": Normal(mu + tau * offsets, sigma).log_prob(y),
        }

    return mx.Model(log_prob, {"mu": mx.real(), "tau": mx.positive(), "offsets": mx.real(8)}, data)


def logistic(**data):
    def log_prob(alpha, beta, X, y):
        prior = StudentT(3.0, 0.0, 2.5).log_prob(alpha) + Normal(0.0, 2.0).log_prob(beta).sum()
        return prior + Bernoulli(logits=alpha + X @ beta).log_prob(y.double()).sum()

    return mx.Model(log_prob, {"alpha": mx.real(), "beta": mx.real(3)}, data)


def varying_intercepts(**data):
    def log_prob(mu, spread, levels, beta, sigma, group, x, y):
        return {
            "means": Normal(0.0, 10.0).log_prob(torch.stack([mu, beta])),
            "scales": Exponential(1.0).log_prob(torch.stack([spread, sigma])),
            "levels": Normal(mu, spread).log_prob(levels),
            "y": Normal(levels[group] + beta * x, sigma).log_prob(y),
        }

    real, positive = mx.real(), mx.positive()
    params = {"mu": real, "spread": positive, "levels": mx.real(7), "beta": real, "sigma": positive}
    return mx.Model(log_prob, params, data)


def negative_binomial(**data):
    def log_prob(alpha, beta, phi, X, y):
        prior = Normal(0.0, 2.0).log_prob(alpha) + Normal(0.0, 1.0).log_prob(beta).sum()
        counts = NegativeBinomial(phi, logits=alpha + X @ beta - phi.log())
        return prior + Gamma(2.0, 0.5).log_prob(phi) + counts.log_prob(y).sum()

    return mx.Model(log_prob, {"alpha": mx.real(), "beta": mx.real(3), "phi": mx.positive()}, data)


def ordered_mixture(**data):
    def log_prob(w, mu, sigma, y):
        return {
            "w": Dirichlet(torch.full((3,), 2.0)).log_prob(w),
            "mu": Normal(0.0, 5.0).log_prob(mu),
            "sigma": HalfNormal(2.0).log_prob(sigma),
            "y": MixtureSameFamily(Categorical(w), Normal(mu, sigma)).log_prob(y),
        }

    return mx.Model(log_prob, {"w": mx.simplex(3), "mu": mx.ordered(3), "sigma": mx.positive(3)}, data)


def ordinal(**data):
    def log_prob(beta, cuts, X, y):
        edges = torch.cat([torch.tensor([-1e3]), cuts, torch.tensor([1e6])])
        low, high = edges[y] - X @ beta, edges[y + 1] - X @ beta
        chosen = logsigmoid(high) + logsigmoid(-low) + torch.log(-torch.expm1(low - high))
        return Normal(0.0, 2.0).log_prob(torch.cat([beta, cuts])).sum() + chosen.sum()

    return mx.Model(log_prob, {"beta": mx.real(3), "cuts": mx.ordered(3)}, data)


def lkj_effects(**data):
    def log_prob(factor, scales, means, effects, sigma, group, x, y):
        return {
            "factor": LKJCholesky(2, 2.0).log_prob(factor),
            "scales": Exponential(1.0).log_prob(torch.cat([scales, sigma[None]])),
            "means": Normal(0.0, 5.0).log_prob(means),
            "effects": MultivariateNormal(means, scale_tril=scales[:, None] * factor).log_prob(effects),
            "y": Normal(effects[group, 0] + effects[group, 1] * x, sigma).log_prob(y),
        }

    params = {"factor": mx.corr_cholesky(2), "scales": mx.positive(2), "means": mx.real(2)}
    return mx.Model(log_prob, params | {"effects": mx.real(7, 2), "sigma": mx.positive()}, data)


def stochastic_volatility(**data):
    def log_prob(mu, phi, step_size, nu, shocks, y):
        def step(h, shock):
            h = mu + phi * (h - mu) + step_size * shock
            return h, h

        _, h = mx.scan(step, mu, shocks)
        prior = Normal(0.0, 1.0).log_prob(shocks).sum() + Normal(0.0, 2.0).log_prob(mu)
        prior = prior + Exponential(10.0).log_prob(step_size) + Exponential(0.1).log_prob(nu)
        return prior + StudentT(nu, 0.0, (h / 2).exp()).log_prob(y).sum()

    params = {"mu": mx.real(), "phi": mx.interval(-1, 1), "step_size": mx.positive(), "nu": mx.positive()}
    return mx.Model(log_prob, params | {"shocks": mx.real(len(data["y"]))}, data)


def garch(**data):
    def log_prob(omega, alpha, share, y):
        def step(variance, previous):
            variance = omega + alpha * previous**2 + share * (1 - alpha) * variance
            return variance, variance

        _, later = mx.scan(step, torch.tensor(0.25), y[:-1])
        prior = HalfNormal(1.0).log_prob(omega) + Beta(2.0, 2.0).log_prob(share)
        return prior + Normal(0.0, torch.cat([torch.tensor([0.5]), later.sqrt()])).log_prob(y).sum()

    unit = mx.interval(0, 1)
    return mx.Model(log_prob, {"omega": mx.positive(), "alpha": unit, "share": unit}, data)


def hidden_markov(**data):
    def log_prob(moves, mu, sigma, y):
        emitted = Normal(mu, sigma).log_prob(y[:, None])

        def step(forward, emission):
            return (forward[:, None] + moves.log()).logsumexp(0) + emission, None

        last, _ = mx.scan(step, emitted[0], emitted[1:])
        prior = Dirichlet(1 + 4 * torch.eye(3)).log_prob(moves).sum() + Normal(0.0, 5.0).log_prob(mu).sum()
        return prior + HalfNormal(2.0).log_prob(sigma) + last.logsumexp(0)

    return mx.Model(log_prob, {"moves": mx.simplex(3, 3), "mu": mx.ordered(3), "sigma": mx.positive()}, data)


def gaussian_process(**data):
    def log_prob(length, height, noise, x, y):
        cov = height**2 * torch.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
        marginal = MultivariateNormal(torch.zeros(len(x)), cov + (noise**2 + 1e-6) * torch.eye(len(x)))
        prior = (
            Gamma(2.0, 1.0).log_prob(length) + HalfNormal(1.0).log_prob(torch.stack([height, noise])).sum()
        )
        return prior + marginal.log_prob(y)

    return mx.Model(log_prob, dict.fromkeys(["length", "height", "noise"], mx.positive()), data)


def censored(**data):
    def log_prob(beta, sigma, x, y):
        mean = beta[0] + beta[1] * x
        z = (y - mean) / sigma
        beyond = torch.special.log_ndtr(torch.where(y >= 1.5, -z, z))
        rows = torch.where((y <= -1) | (y >= 1.5), beyond, Normal(mean, sigma).log_prob(y))
        return Normal(0.0, 2.0).log_prob(beta).sum() + HalfNormal(1.0).log_prob(sigma) + rows.sum()

    return mx.Model(log_prob, {"beta": mx.real(2), "sigma": mx.positive()}, data)
