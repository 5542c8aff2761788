import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as d

from tests.distributions import BINARY, CLASSES, COUNTS, LATENTS, NEIGHBOURS, TALLIES, Parameters
from tests.references import numpyro_case

VERSION, MODULE = f"NumPyro {numpyro.__version__}", d
ABSTRACT = {"Distribution"}
CENSORED = np.array([True, False, True])


def _normal(p):
    return d.Normal(p.real, p.scale)


def _gamma(p):
    return d.Gamma(p.shape, p.scale)


CONTINUOUS = {
    **dict.fromkeys(["Beta", "Gamma", "Gompertz", "InverseGamma"], lambda D, p: D(p.shape, p.scale)),
    **dict.fromkeys(["Kumaraswamy", "Weibull"], lambda D, p: D(p.scale, p.shape)),
    **dict.fromkeys(["Cauchy", "Gumbel", "Laplace", "Logistic"], lambda D, p: D(p.real, p.scale)),
    **dict.fromkeys(["LogNormal", "Normal", "SoftLaplace", "VonMises"], lambda D, p: D(p.real, p.scale)),
    **dict.fromkeys(["Chi2", "Exponential", "HalfCauchy", "HalfNormal"], lambda D, p: D(p.scale)),
    **dict.fromkeys(["InverseWishart", "InverseWishartCholesky"], lambda D, p: D(p.shape + 3, p.cov)),
    **dict.fromkeys(["Wishart", "WishartCholesky"], lambda D, p: D(p.shape + 3, p.cov)),
    **dict.fromkeys(["LKJ", "LKJCholesky"], lambda D, p: D(3, p.shape)),
    "AsymmetricLaplace": lambda D, p: D(p.real, p.scale, p.shape),
    "AsymmetricLaplaceQuantile": lambda D, p: D(p.real, p.scale, p.unit),
    "BetaProportion": lambda D, p: D(p.unit, p.shape),
    "CAR": lambda D, p: D(p.real, p.unit, p.scale, NEIGHBOURS),
    "CirculantNormal": lambda D, p: D(p.reals, covariance_row=jnp.stack([1 + p.scale, p.unit, p.unit])),
    "Dagum": lambda D, p: D(p.positives[0], p.shape, p.scale),
    "Dirichlet": lambda D, p: D(p.positives),
    "DoublyTruncatedPowerLaw": lambda D, p: D(-p.shape, p.unit / 10, p.high),
    "EulerMaruyama": lambda D, p: D(
        jnp.arange(5) / 4, lambda x, t: (p.real * jnp.sin(x), p.scale), _normal(p)
    ),
    "ExpandedDistribution": lambda D, p: D(_normal(p), (3,)),
    "FoldedDistribution": lambda D, p: D(_normal(p)),
    "GaussianCopula": lambda D, p: D(d.Logistic(p.reals, p.scale), correlation_cholesky=p.correlation_factor),
    "GaussianCopulaBeta": lambda D, p: D(
        np.array([1.5, 2, 0.8]), 3.0, correlation_cholesky=p.correlation_factor
    ),
    "GaussianRandomWalk": lambda D, p: D(p.scale, 5),
    "GaussianStateSpace": lambda D, p: D(4, p.factor / 3, p.cov),
    "ImproperUniform": lambda D, p: D(d.constraints.greater_than(p.low), (), (2,)),
    "Independent": lambda D, p: D(d.Normal(p.reals, p.positives), 1),
    "LeftTruncatedDistribution": lambda D, p: D(_normal(p), p.unit),
    "LeftTruncatedGamma": lambda D, p: D(_gamma(p), p.unit),
    "Levy": lambda D, p: D(p.unit - 1, p.scale),
    "LogUniform": lambda D, p: D(p.unit, p.high),
    "LowerTruncatedPowerLaw": lambda D, p: D(-1 - p.shape, p.unit),
    "LowRankMultivariateNormal": lambda D, p: D(p.reals, p.factor[:, :2], p.positives),
    "MaskedDistribution": lambda D, p: D(d.Normal(p.reals, p.scale), CENSORED),
    "MatrixNormal": lambda D, p: D(p.cov[:, :2], p.factor, p.factor[:2, :2]),
    "MixtureGeneral": lambda D, p: D(
        d.Categorical(p.weights), [_normal(p), d.Cauchy(p.low), d.Laplace(p.high)]
    ),
    "MixtureSameFamily": lambda D, p: D(d.Categorical(p.weights), d.Normal(p.reals, p.positives)),
    "MultivariateNormal": lambda D, p: D(p.reals, p.cov),
    "MultivariateStudentT": lambda D, p: D(p.shape, p.reals, p.factor),
    "Pareto": lambda D, p: D(p.unit, p.shape),
    "RelaxedBernoulliLogits": lambda D, p: D(p.scale, p.real),
    "RightTruncatedDistribution": lambda D, p: D(d.Cauchy(p.real, p.scale), p.unit),
    "RightTruncatedGamma": lambda D, p: D(_gamma(p), p.high),
    "SineBivariateVonMises": lambda D, p: D(p.real, p.unit, p.scale, p.shape, p.unit / 2),
    "SineSkewed": lambda D, p: D(d.VonMises(p.reals, p.scale).to_event(1), p.weights / 2),
    "StudentT": lambda D, p: D(p.shape, p.real, p.scale),
    "TransformedDistribution": lambda D, p: D(_normal(p), d.transforms.SoftplusTransform()),
    "TruncatedPolyaGamma": lambda D, p: D(),
    "TwoSidedTruncatedDistribution": lambda D, p: D(d.StudentT(4.0, p.real, p.scale), p.low, p.high),
    "TwoSidedTruncatedGamma": lambda D, p: D(_gamma(p), p.unit, p.high),
    "Uniform": lambda D, p: D(p.low, p.high),
    "ZeroSumNormal": lambda D, p: D(p.scale, (3, 2)),
}
# Discrete, or for another reason of use only as a likelihood.
DISCRETE = {
    **dict.fromkeys(["GammaPoisson", "NegativeBinomial2"], (lambda D, p: D(p.shape, p.scale), COUNTS)),
    **dict.fromkeys(["HurdlePoisson", "ZeroInflatedPoisson"], (lambda D, p: D(p.unit, p.shape), COUNTS)),
    **dict.fromkeys(
        ["HurdleGamma", "HurdleLogNormal"], (lambda D, p: D(p.unit, p.shape, p.scale), COUNTS / 2)
    ),
    **dict.fromkeys(
        ["HurdleLogits", "ZeroInflatedLogits"], (lambda D, p: D(d.Poisson(p.shape), p.real), COUNTS)
    ),
    **dict.fromkeys(
        ["HurdleProbs", "ZeroInflatedProbs"], (lambda D, p: D(d.Poisson(p.shape), p.unit), COUNTS)
    ),
    "BernoulliLogits": (lambda D, p: D(p.real), BINARY),
    "BernoulliProbs": (lambda D, p: D(p.unit), BINARY),
    "BetaBinomial": (lambda D, p: D(p.shape, p.scale, 9), COUNTS),
    "BetaNegativeBinomial": (lambda D, p: D(p.shape, p.scale, p.high), COUNTS),
    "BinomialLogits": (lambda D, p: D(p.real, 9), COUNTS),
    "BinomialProbs": (lambda D, p: D(p.unit, 9), COUNTS),
    "CategoricalLogits": (lambda D, p: D(p.reals), CLASSES),
    "CategoricalProbs": (lambda D, p: D(p.weights), CLASSES),
    "Delta": (lambda D, p: D(2.0, p.real), np.array(2.0)),
    "DirichletMultinomial": (lambda D, p: D(p.positives, 7), TALLIES),
    "DiscreteUniform": (lambda D, p: D(0, 9), COUNTS),
    "GeometricLogits": (lambda D, p: D(p.real), COUNTS),
    "GeometricProbs": (lambda D, p: D(p.unit), COUNTS),
    "IntervalCensoredDistribution": (
        lambda D, p: D(_normal(p), np.array([1, 0, 0]), np.array([0, 1, 0])),
        np.array([[-1.0, 0.5], [0.2, 3.0], [-0.5, 1.0]]),
    ),
    "LeftCensoredDistribution": (lambda D, p: D(_gamma(p), CENSORED), np.array([0.5, 1.0, 3.0])),
    "MultinomialLogits": (lambda D, p: D(p.reals, 7), TALLIES),
    "MultinomialProbs": (lambda D, p: D(p.weights, 7), TALLIES),
    "NegativeBinomialLogits": (lambda D, p: D(p.shape, p.real), COUNTS),
    "NegativeBinomialProbs": (lambda D, p: D(p.shape, p.unit), COUNTS),
    "OrderedLogistic": (lambda D, p: D(p.real, p.cuts), CLASSES),
    "Poisson": (lambda D, p: D(p.shape), COUNTS),
    "ProjectedNormal": (lambda D, p: D(p.reals), np.array([0.6, 0.0, -0.8])),
    "RightCensoredDistribution": (
        lambda D, p: D(d.Weibull(p.scale, p.shape), CENSORED),
        np.array([0.5, 1, 2]),
    ),
    "Unit": (lambda D, p: D(p.reals), np.zeros((3, 0))),
}


def case(name):
    build, observed = DISCRETE.get(name) or (CONTINUOUS[name], None)

    def distribution(z):
        return build(getattr(d, name), Parameters(z, jnp.exp, jnp.asarray))

    if observed is None:
        with jax.enable_x64():
            first = distribution(jnp.zeros(LATENTS))
            transform = d.biject_to(first.support)
            shape = transform.inverse_shape(first.shape())
            observed = np.asarray(transform(np.linspace(0.2, 0.9, np.prod(shape, dtype=int)).reshape(shape)))

    def model(y):
        given = distribution(numpyro.sample("z", d.Normal().expand([LATENTS])))
        if name in CONTINUOUS:
            numpyro.sample("x", given)
        numpyro.sample("y", given, obs=jnp.asarray(y))

    return numpyro_case(model, observed)
