import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.ops.indexing import Vindex

from tests.gallery import assert_classifies, assert_recovers, markov_chain

pytestmark = pytest.mark.long
ENUMERATE = {"enumerate": "parallel"}


def test_capture_and_recapture(fit_numpyro, random):
    def model(histories):
        survival, capture = (
            numpyro.sample("survival", dist.Uniform()),
            numpyro.sample("capture", dist.Uniform()),
        )

        def season(carry, caught):
            marked, alive = carry
            with numpyro.plate("birds", len(caught)), numpyro.handlers.mask(mask=marked):
                chance = dist.util.clamp_probs(jnp.where(marked, survival * alive, 1.0))
                alive = numpyro.sample("alive", dist.Bernoulli(chance), infer=ENUMERATE)
                numpyro.sample("caught", dist.Bernoulli(dist.util.clamp_probs(capture * alive)), obs=caught)
            return (marked | caught.astype(bool), alive), None

        start = histories[:, 0].astype(bool), jnp.ones(len(histories), dtype=jnp.int32)
        scan(season, start, jnp.swapaxes(histories[:, 1:], 0, 1))

    alive = np.cumprod(random.random((100, 5)) < [1, 0.8, 0.8, 0.8, 0.8], axis=1)
    post = fit_numpyro(model, random.binomial(1, 0.6 * alive))
    assert_recovers(post["survival"], 0.8, max_sd=0.08)
    assert_recovers(post["capture"], 0.6, max_sd=0.1)


def test_raters_who_disagree(fit_numpyro, random):
    def model(ratings):
        cases, raters = ratings.shape
        with numpyro.plate("rater", raters, dim=-2), numpyro.plate("class", 3):
            confusion = numpyro.sample("confusion", dist.Dirichlet(1 + 4 * jnp.eye(3)))
        prevalence = numpyro.sample("prevalence", dist.Dirichlet(jnp.ones(3)))
        with numpyro.plate("case", cases, dim=-2):
            truth = numpyro.sample("truth", dist.Categorical(prevalence), infer=ENUMERATE)
            with numpyro.plate("rating", raters):
                chances = Vindex(confusion)[jnp.arange(raters), truth, :]
                numpyro.sample("ratings", dist.Categorical(chances), obs=ratings)

    truth = random.choice(3, (80, 1), p=[0.5, 0.3, 0.2])
    ratings = np.where(random.random((80, 5)) < 0.75, truth, random.integers(3, size=(80, 5)))
    post = fit_numpyro(model, ratings)
    assert_recovers(post["prevalence"], [0.5, 0.3, 0.2], max_sd=0.1)
    assert_classifies(post["truth"], truth, share=0.85)


def test_hidden_markov_sequences_of_different_lengths(fit_numpyro, random):
    def model(counts, lengths):
        moves = numpyro.sample("moves", dist.Dirichlet(jnp.ones((2, 2))).to_event(1))
        increasing = dist.ImproperUniform(dist.constraints.positive_ordered_vector, (), (2,))
        rates = numpyro.sample("rates", increasing)
        numpyro.factor("prior", dist.Gamma(2, 0.5).log_prob(rates).sum())

        def step(carry, count):
            state, t = carry
            with numpyro.plate("sequences", len(lengths)), numpyro.handlers.mask(mask=t < lengths):
                state = numpyro.sample("state", dist.Categorical(moves[state]), infer=ENUMERATE)
                numpyro.sample("count", dist.Poisson(rates[state]), obs=count)
            return (state, t + 1), None

        scan(step, (jnp.zeros(len(lengths), dtype=jnp.int32), 0), counts.T)

    moves, lengths = np.array([[0.85, 0.15], [0.3, 0.7]]), np.array([40, 25, 33, 40])
    states = np.array([markov_chain(random, moves, 41)[1:] for _ in lengths])
    counts = random.poisson(np.array([1, 7])[states]) * (np.arange(40) < lengths[:, None])
    post = fit_numpyro(model, counts, lengths)
    assert_recovers(post["moves"], moves, max_sd=0.12)
    assert_recovers(post["rates"], [1, 7], max_sd=0.7)
    assert_classifies(post["state"][:, :, :25], states.T[:25], share=0.85)


def test_mixture_of_clusters_in_a_plane(fit_numpyro, random):
    def model(points):
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(2)))
        with numpyro.plate("clusters", 2):
            centres = numpyro.sample("centres", dist.Normal(0, 3).expand([2]).to_event(1))
            widths = numpyro.sample("widths", dist.LogNormal(0, 0.5))
        clusters = dist.MultivariateNormal(centres, widths[:, None, None] ** 2 * jnp.eye(2))
        with numpyro.plate("rows", len(points)):
            numpyro.sample("points", dist.MixtureSameFamily(dist.Categorical(weights), clusters), obs=points)
        order = jnp.argsort(centres[:, 0])
        numpyro.deterministic("sorted_centres", centres[order])
        numpyro.deterministic("sorted_weights", weights[order])

    centres = np.array([[-1.5, 1], [1.5, 0]])
    post = fit_numpyro(model, random.normal(centres[random.binomial(1, 0.65, 100)], 0.6))
    assert_recovers(post["sorted_centres"], centres, max_sd=0.2)
    assert_recovers(post["sorted_weights"], [0.35, 0.65], max_sd=0.08)
