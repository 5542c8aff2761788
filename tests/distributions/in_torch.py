import torch
import torch.distributions as d

import mixwell as mx
from tests.distributions import BINARY, CLASSES, COUNTS, LATENTS, TALLIES, Parameters
from tests.references import torch_case

VERSION, MODULE = f"torch {torch.__version__.partition('+')[0]}", d
ABSTRACT = {"Distribution", "ExponentialFamily"}
ONE_HOT = torch.eye(3)[CLASSES]
CONTINUOUS = {
    **dict.fromkeys(["Beta", "FisherSnedecor", "Gamma", "InverseGamma"], lambda D, p: D(p.shape, p.scale)),
    **dict.fromkeys(["Kumaraswamy", "Weibull"], lambda D, p: D(p.scale, p.shape)),
    **dict.fromkeys(["Cauchy", "Gumbel", "Laplace", "LogNormal", "Normal"], lambda D, p: D(p.real, p.scale)),
    **dict.fromkeys(["Chi2", "Exponential", "HalfCauchy", "HalfNormal"], lambda D, p: D(p.scale)),
    "ContinuousBernoulli": lambda D, p: D(p.unit),
    "Dirichlet": lambda D, p: D(p.positives),
    "GeneralizedPareto": lambda D, p: D(p.low / 100 - 1, p.scale, p.unit),
    "Independent": lambda D, p: D(d.Normal(p.reals, p.positives), 1),
    "LKJCholesky": lambda D, p: D(3, p.shape),
    "LogisticNormal": lambda D, p: D(p.reals, p.positives),
    "LowRankMultivariateNormal": lambda D, p: D(p.reals, p.factor[:, :2], p.positives),
    "MixtureSameFamily": lambda D, p: D(d.Categorical(p.weights), d.Normal(p.reals, p.positives)),
    "MultivariateNormal": lambda D, p: D(p.reals, p.cov),
    "Pareto": lambda D, p: D(p.unit / 10, p.shape),
    "RelaxedBernoulli": lambda D, p: D(p.scale, p.unit),
    "RelaxedOneHotCategorical": lambda D, p: D(p.scale, p.weights),
    "StudentT": lambda D, p: D(p.shape, p.real, p.scale),
    "TransformedDistribution": lambda D, p: D(d.Normal(p.real, p.scale), d.SigmoidTransform()),
    "Uniform": lambda D, p: D(p.low, p.high),
    "VonMises": lambda D, p: D(p.real, p.shape),
    "Wishart": lambda D, p: D(p.shape + 3, p.cov),
}
DISCRETE = {
    "Bernoulli": (lambda D, p: D(p.unit), BINARY),
    "Binomial": (lambda D, p: D(9, p.unit), COUNTS),
    "Categorical": (lambda D, p: D(p.weights), CLASSES),
    "Geometric": (lambda D, p: D(p.unit), COUNTS),
    "Multinomial": (lambda D, p: D(7, p.weights), TALLIES),
    "NegativeBinomial": (lambda D, p: D(p.shape, p.unit), COUNTS),
    "OneHotCategorical": (lambda D, p: D(p.weights), ONE_HOT),
    "OneHotCategoricalStraightThrough": (lambda D, p: D(logits=p.reals), ONE_HOT),
    "Poisson": (lambda D, p: D(p.shape), COUNTS),
}


def case(name):
    build, observed = DISCRETE.get(name) or (CONTINUOUS[name], None)

    def distribution(z):
        return build(getattr(d, name), Parameters(z, torch.exp, lambda x: torch.tensor(x).double()))

    def constrained(given, free):
        if name == "Wishart":
            return (factor := d.transform_to(d.constraints.lower_cholesky)(free)) @ factor.T
        if name == "GeneralizedPareto":
            return given.loc + free.exp()
        return d.transform_to(d.constraints.real if name == "MixtureSameFamily" else given.support)(free)

    first, params = distribution(torch.zeros(LATENTS).double()), {"z": mx.real(LATENTS)}
    if observed is None:
        shape = (3,) if name == "LKJCholesky" else first.event_shape
        params["free"] = mx.real(*shape)
        observed = constrained(
            first, torch.linspace(0.2, 0.9, torch.Size(shape).numel()).double().reshape(shape)
        )

    def log_prob(z, y, free=None):
        given = distribution(z)
        prior = 0 if free is None else given.log_prob(constrained(given, free)).sum()
        return d.Normal(0.0, 1.0).log_prob(z).sum() + prior + given.log_prob(y).sum()

    return torch_case(mx.Model(log_prob, params, {"y": torch.as_tensor(observed).double()}))
