import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from tests.distributions import BINARY, CLASSES, COUNTS, LATENTS, NEIGHBOURS, TALLIES, Parameters
from tests.references import pymc_case

VERSION, MODULE = f"PyMC {pm.__version__}", pm.distributions
ABSTRACT = {"Continuous", "Discrete", "Distribution", "SymbolicRandomVariable"}
GRID = np.linspace(-3, 3, 13)


def _normal(p):
    return pm.Normal.dist(p.real, p.scale)


def _first(p):
    return pm.MvNormal.dist(p.reals, np.eye(3))


def _logistic(value, mu, scale):
    return -(z := (value - mu) / scale) - 2 * pt.softplus(-z) - pt.log(scale)


CONTINUOUS = {
    **dict.fromkeys(["Beta", "Gamma", "InverseGamma", "Kumaraswamy"], lambda D, p: D(p.shape, p.scale)),
    **dict.fromkeys(["HalfStudentT", "Rice", "Wald", "Weibull"], lambda D, p: D(p.shape, p.scale)),
    **dict.fromkeys(["Cauchy", "Gumbel", "Laplace", "Logistic", "Moyal"], lambda D, p: D(p.real, p.scale)),
    **dict.fromkeys(["LogitNormal", "LogNormal", "Normal", "VonMises"], lambda D, p: D(p.real, p.scale)),
    **dict.fromkeys(["ChiSquared", "Exponential", "HalfCauchy", "HalfNormal"], lambda D, p: D(p.scale)),
    "AR": lambda D, p: D(p.reals / 2, sigma=p.scale, constant=True, init_dist=_normal(p), shape=7),
    "AsymmetricLaplace": lambda D, p: D(kappa=p.shape, mu=p.real, b=p.scale),
    "CAR": lambda D, p: D(p.real * np.ones(4), NEIGHBOURS, p.unit, p.scale),
    "CustomDist": lambda D, p: D(p.real, p.scale, logp=_logistic),
    "Dirichlet": lambda D, p: D(p.positives),
    "EulerMaruyama": lambda D, p: D(
        dt=0.1,
        sde_fn=lambda x, a, b: (a * pt.sin(x), b),
        sde_pars=(p.real, p.scale),
        init_dist=_normal(p),
        shape=5,
    ),
    "ExGaussian": lambda D, p: D(p.real, p.scale, nu=p.shape),
    "GARCH11": lambda D, p: D(p.scale, p.unit / 2, p.weights[0] / 2, p.shape, shape=6),
    "GaussianRandomWalk": lambda D, p: D(mu=p.real, sigma=p.scale, init_dist=_normal(p), shape=5),
    "ICAR": lambda D, p: D(NEIGHBOURS, p.scale, 0.1),
    "Interpolated": lambda D, p: D(GRID, np.exp(-np.abs(GRID - 0.3))),
    "KroneckerNormal": lambda D, p: D(np.zeros(6), covs=[p.cov, p.cov[:2, :2]], sigma=p.scale),
    "MatrixNormal": lambda D, p: D(p.cov[:, :2], rowcov=p.cov, colchol=p.factor[:2, :2]),
    "Mixture": lambda D, p: D(p.weights, [_normal(p), pm.Cauchy.dist(p.low, 1), pm.Laplace.dist(p.high, 1)]),
    "MvGaussianRandomWalk": lambda D, p: D(mu=p.reals, cov=p.cov, init_dist=_first(p), steps=3),
    "MvNormal": lambda D, p: D(p.reals, p.cov),
    "MvStudentT": lambda D, p: D(p.shape, mu=p.reals, scale=p.cov),
    "MvStudentTRandomWalk": lambda D, p: D(nu=p.shape, mu=p.reals, scale=p.cov, init_dist=_first(p), steps=3),
    "NormalMixture": lambda D, p: D(p.weights, p.reals, p.positives),
    "Pareto": lambda D, p: D(p.shape, p.scale / 2),
    "PolyaGamma": lambda D, p: D(p.shape, p.real),
    "RandomWalk": lambda D, p: D(
        init_dist=_normal(p), innovation_dist=pm.Laplace.dist(p.unit, p.shape), steps=4
    ),
    "SkewNormal": lambda D, p: D(alpha=p.low, mu=p.real, sigma=p.scale),
    "SkewStudentT": lambda D, p: D(p.shape, p.high, mu=p.real, sigma=p.scale),
    "StickBreakingWeights": lambda D, p: D(p.shape, 3),
    "StudentT": lambda D, p: D(p.shape, mu=p.real, sigma=p.scale),
    "Triangular": lambda D, p: D(p.low, p.high, p.unit),
    "Truncated": lambda D, p: D(pm.Gamma.dist(p.shape, p.scale), p.unit, p.high),
    "TruncatedNormal": lambda D, p: D(p.real, p.scale, lower=p.low, upper=p.high),
    "Uniform": lambda D, p: D(p.low, p.high),
    "ZeroSumNormal": lambda D, p: D(p.scale, n_zerosum_axes=2, shape=(3, 2)),
}
PRIORS = {
    **dict.fromkeys(["Flat", "HalfFlat"], lambda D, p: D()),
    "LKJCholeskyCov": lambda D, p: D(eta=2.0, n=3, sd_dist=pm.Exponential.dist(p.positives)),
    "LKJCorr": lambda D, p: D(n=3, eta=2.0),
}
# Discrete, or for another reason of use only as a likelihood.
DISCRETE = {
    **dict.fromkeys(["HurdlePoisson", "ZeroInflatedPoisson"], (lambda D, p: D(p.unit, p.shape), COUNTS)),
    **dict.fromkeys(
        ["HurdleGamma", "HurdleLogNormal"], (lambda D, p: D(p.unit, p.shape, p.scale), COUNTS / 2)
    ),
    **dict.fromkeys(
        ["HurdleNegativeBinomial", "ZeroInflatedNegativeBinomial"],
        (lambda D, p: D(p.unit, p.shape, p.scale), COUNTS),
    ),
    **dict.fromkeys(
        ["OrderedLogistic", "OrderedProbit"], (lambda D, p: D(eta=p.real, cutpoints=p.cuts), CLASSES)
    ),
    "Bernoulli": (lambda D, p: D(p.unit), BINARY),
    "BetaBinomial": (lambda D, p: D(p.shape, p.scale, 9), COUNTS),
    "Binomial": (lambda D, p: D(9, p.unit), COUNTS),
    "Categorical": (lambda D, p: D(p.weights), CLASSES),
    "Censored": (lambda D, p: D(pm.StudentT.dist(p.shape, mu=p.real, sigma=p.scale), 0, 7), COUNTS * 1.0),
    "DiracDelta": (lambda D, p: D(pt.floor(p.unit)), np.zeros(2)),
    "DirichletMultinomial": (lambda D, p: D(7, p.positives), TALLIES),
    "DiscreteUniform": (lambda D, p: D(0, pt.ceil(p.high + 3)), COUNTS),
    "DiscreteWeibull": (lambda D, p: D(p.unit, p.scale), COUNTS),
    "Geometric": (lambda D, p: D(p.unit), COUNTS + 1),
    "HyperGeometric": (lambda D, p: D(pt.ceil(p.high + 20), 9, 8), COUNTS),
    "Multinomial": (lambda D, p: D(7, p.weights), TALLIES),
    "NegativeBinomial": (lambda D, p: D(p.shape, p.scale), COUNTS),
    "OrderedMultinomial": (lambda D, p: D(eta=p.real, cutpoints=p.cuts, n=7), TALLIES),
    "Poisson": (lambda D, p: D(p.shape), COUNTS),
    "Simulator": (lambda D, p: D(lambda random, mu, size: random.normal(mu, size=size), p.real), COUNTS / 2),
    "Wishart": (lambda D, p: D(5, p.cov), np.eye(3) + 0.4),
    "ZeroInflatedBinomial": (lambda D, p: D(p.unit, 9, p.weights[0]), COUNTS),
}


def case(name):
    build, observed = DISCRETE.get(name) or ((CONTINUOUS | PRIORS)[name], None)
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"), pm.Model() as model:
        p = Parameters(pm.Normal("z", shape=LATENTS), pt.exp, np.asarray)

        def declare(label, **more):
            return build(lambda *args, **kwargs: getattr(pm, name)(label, *args, **kwargs, **more), p)

        if name not in DISCRETE:
            x = declare("x")
        if name in CONTINUOUS:
            point = model.initial_point(random_seed=0)
            free = model.rvs_to_values[x]
            point[free.name] += np.linspace(0.2, 0.9, point[free.name].size).reshape(point[free.name].shape)
            (constrained,) = model.replace_rvs_by_values([x])
            observed = constrained.eval(
                {v: point[v.name] for v in model.value_vars}, on_unused_input="ignore"
            )
        if name not in PRIORS:
            declare("y", observed=observed)
    return pymc_case(model)
