"""Seeded legal requests of every kind. Their sizes run from tiny to far past a gibibyte.

Each does little arithmetic for its memory. Widths come from short lists, so that few programs are compiled.
"""

import numpy as np

import mixwell as mx
from tests.server.workloads import GAUSSIAN, WIDE


def size(random, least, most):
    """Of any magnitude between the two, and more often a small one."""
    return int(least * (most / least) ** (random.random() ** 2))


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def rows(random, count, columns):
    return random.random((count, columns), np.float32)


def pairwise_model(points):
    """Its data are small, and the kernel that is folded from them has their square."""
    graph = mx.Graph()
    x, slope = graph.data("x", np.linspace(0, 1, points)), graph.parameter("slope", mx.real())
    distances = x.reshape([points, 1]) - x
    smoothed = (-distances * distances).exp().sum(1)
    graph.term("y", -((smoothed * slope - x) ** 2))
    return graph


def matrix_model(points):
    """Its folded matrix is read by the compiled code, and so is copied into its tables."""
    graph = mx.Graph()
    x, scale = graph.data("x", np.linspace(0, 1, points)), graph.parameter("scale", mx.real())
    graph.term("y", -(((x.reshape([points, 1]) * x).tanh() * scale).tanh() ** 2))
    return graph


def regression(random, count):
    return mx.Regression(rows(random, count, 3) - 0.5, random.random(count) < 0.5)


def upload(mw, random):
    return mw.upload(np.zeros(size(random, 1 << 16, 1 << 30), np.uint8))


def folding(mw, random):
    mw.log_density(pick(random, pairwise_model, matrix_model)(size(random, 500, 16_000)), [0.5])


def densities(mw, random):
    mw.log_density(WIDE, np.zeros((size(random, 100, 1 << 20), 64)))


def stepping(mw, random):
    chains = mw.create_chains(WIDE, size(random, 4, 1 << 24), mx.HMC(num_steps=1), np.zeros(64), seed=0)
    try:
        chains.step()
    except mx.LimitError:
        chains.delete()
        raise
    return chains


def sampling(mw, random):
    chains, draws = size(random, 4, 4096), pick(random, size(random, 10, 200), size(random, 10**5, 10**8))
    post = mw.sample(WIDE, chains, draws, pick(random, 0, 20), mx.HMC(num_steps=1), seed=0)
    post.keep()
    return post


def streaming(mw, random):
    chains, block = mw.create_chains(WIDE, 64, mx.HMC(num_steps=1), seed=0), size(random, 1, 10**6)
    try:
        next(chains.stream(block, block=block))
    finally:
        chains.delete()


def smc(mw, random):
    particles = pick(random, size(random, 32, 2000), size(random, 1 << 18, 1 << 21))
    mw.sample(GAUSSIAN, 4, 32, sampler=mx.SMC(particles, target_ess=0.5), seed=0).delete()


def loo(mw, random):
    post = mw.sample(regression(random, size(random, 100, 20_000)), 4, 50, 0, mx.HMC(1e-3, 1), seed=0)
    try:
        post.loo()
    finally:
        post.delete()


def _finished(job):
    try:
        for result in job.result():
            if isinstance(result, mx.MixwellError):
                raise result
    except mx.LimitError:
        job.delete()
        raise
    return job


def sampling_job(mw, random):
    model, count = regression(random, 20), size(random, 1, 12)
    targets = [model.with_data(y=random.random(20) < 0.5) for _ in range(count)]
    draws = pick(random, size(random, 10, 20_000), size(random, 10**6, 10**8))
    options = {"sampler": mx.HMC(num_steps=1), "variables": pick(random, None, []), "seed": 0}
    return _finished(mw.submit_sample_batch(targets, 4, draws, 0, **options))


def mixture_job(mw, random):
    tables = [rows(random, size(random, 100, 1 << 20), 8)] * size(random, 1, 6)
    return _finished(mw.submit_gmm_batch(tables, 4, n_init=1, max_iter=1, seed=0))


def mixture_fit(mw, random):
    table = rows(random, size(random, 100, 1 << 23), 8)
    gmm = mw.fit_gmm(table, 4, n_init=1, max_iter=1, seed=0)
    pick(random, gmm.predict_proba, gmm.score_samples, gmm.step)(table)
    return gmm


def mixture_draws(mw, random):
    gmm = mw.create_gmm([0.5, 0.5], np.zeros((2, 8)), np.ones(2), "spherical")
    gmm.sample(size(random, 100, 1 << 32), seed=0)
    return gmm


def importance(mw, random):
    n = pick(random, size(random, 100, 10**7), size(random, 10**8, 1 << 27))
    mw.importance(GAUSSIAN, GAUSSIAN, n=n, resample=n, return_weights=pick(random, True, False), seed=0)


def variational(mw, random):
    fit = mw.fit_vi(WIDE, pick(random, "meanfield", "fullrank"), max_steps=1, seed=0)
    fit.sample(pick(random, size(random, 10, 10**5), size(random, 10**6, 10**9)), seed=0).delete()
    return fit


def autoencoder(mw, random):
    vae = mw.create_vae(512, size(random, 8, 1 << 20), 4, seed=0)
    try:
        pick(random, vae.elbo, vae.reconstruct, lambda x: vae.fit(x, 1))(rows(random, 32, 512))
        vae.sample(pick(random, 10, 10**8), seed=0)
    except mx.LimitError:
        vae.delete()
        raise
    return vae


def latent_draws(mw, random):
    mw.reparameterize(*[np.zeros((size(random, 10, 1 << 21), 32), np.float32)] * 2, seed=0)


KINDS = (
    upload, folding, densities, stepping, sampling, streaming, smc, loo, sampling_job, mixture_job,
    mixture_fit, mixture_draws, importance, variational, autoencoder, latent_draws,
)  # fmt: skip
