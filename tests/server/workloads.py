"""Seeded clients. Each is an endless generator of what the server acknowledged, one call at a time."""

import itertools
from dataclasses import dataclass, field

import numpy as np
from torch.distributions import Normal

import mixwell as mx
from tests.moments import covariance

GAUSSIAN = mx.Gaussian(np.array([1.0, -20.0, 3.0]), covariance(3, 4))
WIDE = mx.Gaussian(np.zeros(64))


def table(seed, rows=300):
    random = np.random.default_rng(seed)
    return (random.normal(size=(rows, 3)) + 6 * random.integers(2, size=(rows, 1))).astype("f4")


def line(beta, x, y):
    return Normal(0.0, 10.0).log_prob(beta).sum() + Normal(beta[0] + beta[1] * x, 1.0).log_prob(y).sum()


def regressions(seed, count):
    """One model with `count` data sets, of several sizes."""
    random = np.random.default_rng(seed)
    model = mx.Model(line, {"beta": mx.real(2)}, {"x": np.zeros(12), "y": np.zeros(12)})
    sets = (random.normal(size=(2, 9 + at % 8)) for at in range(count))
    return [model.with_data(x=x, y=2 * x + noise) for x, noise in sets]


def pixels(seed, rows=64):
    return np.random.default_rng(seed).random((rows, 13), np.float32)


@dataclass
class Client:
    """`kept` has, by id, how to read each resource that should exist, and what that should give."""

    mw: mx.Connection
    kept: dict = field(default_factory=dict)

    def keep(self, handle, read, expected):
        self.kept[handle.id] = read, expected
        return expected

    def drop(self, handle):
        handle.delete()
        del self.kept[handle.id]


def positions(mw, id):
    step = mw.chains(id).step(0)
    return step.iteration, step.positions, step.accepted


def stepping(client, target=GAUSSIAN, count=16, sampler=None, lengths=(1, 3, 400)):
    chains = client.mw.create_chains(target, count, sampler, seed=1)
    for n in itertools.cycle(lengths):
        step = chains.step(n)
        yield client.keep(chains, positions, (step.iteration, step.positions, step.accepted))


def stepping_wide(client):
    """Its positions are too large for a message, and travel by id."""
    return stepping(client, WIDE, 4200, mx.HMC(), (1, 2))


def sampling(client):
    for seed in itertools.count():
        chains = client.mw.create_chains(GAUSSIAN, 16, seed=seed)
        step_size, post = chains.warmup(300).step_size, chains.sample(150, thin=7)
        post.keep()
        post.extend(50)
        chains.delete()
        yield step_size, client.keep(post, lambda mw, id: mw.draws(id)["x"], post["x"])


def tempering(client):
    for seed in itertools.count():
        post = client.mw.sample(GAUSSIAN, 4, 150, sampler=mx.SMC(100), seed=seed)
        post.keep()
        yield post.log_evidence, client.keep(post, lambda mw, id: mw.draws(id)["x"], post["x"])


def streaming(client):
    chains = client.mw.create_chains(GAUSSIAN, 16, seed=2)
    while True:
        draws = np.concatenate([block["x"] for block in chains.stream(205, block=10, thin=3)], 1)
        yield draws, client.keep(chains, positions, positions(client.mw, chains.id))


def uploading(client):
    held = []
    for seed in itertools.count():
        array = np.random.default_rng(seed).integers(256, size=(3 << 20) >> (seed % 3 * 6), dtype=np.uint8)
        held.append(client.mw.upload(array))
        client.keep(held[-1], lambda mw, id: mw.data(id).download(), array)
        yield held[-1].shape
        if len(held) > 4:
            client.drop(held.pop(seed % 4))


def updating(client):
    gmm = client.mw.fit_gmm(table(0), 2, seed=3)
    for seed in itertools.count(1):
        gmm.partial_fit(table(seed))
        yield client.keep(gmm, lambda mw, id: mw.gmm(id).covariances, gmm.covariances)


def job_results(mw, id):
    return [(fit.log_likelihood, fit.covariances) for fit in mw.job(id).result()]


def batching(client):
    for seed in itertools.count():
        tables = [table(seed + at, 200 + at) for at in range(40)]
        job = client.mw.submit_gmm_batch(tables, 2, seed=seed, tol=1e-8)  # which makes its first turn small
        done = [status.done for status in job.watch()]
        assert done == sorted(done), "a job went backwards"
        yield client.keep(job, job_results, job_results(client.mw, job.id))


def sample_results(mw, id):
    return [
        str(post)
        if isinstance(post, mx.MixwellError)
        else (post["beta"], dict(post.stats), post.summary().values)
        for post in mw.job(id).result()
    ]


def sampling_in_jobs(client):
    for seed in itertools.count():
        job = client.mw.submit_sample_batch(regressions(seed, 40), draws=50, warmup=100, seed=seed)
        yield client.keep(job, sample_results, sample_results(client.mw, job.id))


def training(client):
    vae = client.mw.create_vae(13, 9, 4, seed=4)
    for seed in itertools.count():
        vae.fit(pixels(seed), epochs=20, seed=seed)
        yield client.keep(vae, lambda mw, id: mw.vae(id).state_dict(), vae.state_dict())


def approximating(client):
    for seed in itertools.count():
        fit = client.mw.fit_vi(GAUSSIAN, "fullrank", seed=seed)
        yield client.keep(fit, lambda mw, id: mw.vi_fit(id).elbo_trace, fit.elbo_trace)


SCRIPTS = (
    stepping,
    stepping_wide,
    sampling,
    tempering,
    streaming,
    uploading,
    updating,
    batching,
    sampling_in_jobs,
    training,
    approximating,
)
