"""A state folder with what `tests/server/format_1` is too old to hold, and what each resource gives."""

import numpy as np

import mixwell as mx
from mixwell_server.jobs.kinds.sample_batch import SampleBatch
from tests.server.folders import copy_in_mid_job
from tests.server.restarts import restartable
from tests.server.workloads import GAUSSIAN, positions, regressions, table

FUNNEL = """
parameters { real<lower=0> tau; vector[3] theta; }
model { tau ~ normal(0, 1); theta ~ normal(0, tau); [0.3, -1, 2]' ~ normal(theta, 5); }
"""
UNFINISHED = {"targets": regressions(1, 6), "chains": 2, "draws": 100, "warmup": 100, "seed": 0}
READERS = {
    "chains with changed variables": lambda mw, id: positions(mw, id)[1],
    "particles": lambda mw, id: positions(mw, id)[1],
    "draws with changed variables": lambda mw, id: mw.draws(id)["theta"],
    "draws of particles": lambda mw, id: mw.draws(id).group_log_evidences,
    "bayesian mixture": lambda mw, id: mw.gmm(id).score_samples(table(1, 5).astype(float)),
    "sampling job": lambda mw, id: [post["beta"] for post in mw.job(id).result()],
}


def take_one_fit_at_first():
    SampleBatch.first_turn_entries = lambda *_: 1


def record(folder):
    with restartable(prepare=take_one_fit_at_first) as server, server.start().connect() as mw:
        chains = mw.create_chains(mx.from_stan(FUNNEL), 2, seed=0).warmup(300)
        particles = mw.create_chains(GAUSSIAN, 2, mx.SMC(32), seed=0).warmup()
        assert chains.reparameterized
        made = {
            "chains with changed variables": chains,
            "particles": particles,
            "draws with changed variables": chains.sample(4),
            "draws of particles": particles.sample(4),
            "bayesian mixture": mw.fit_gmm(table(0, 40).astype(float), 3, prior=mx.MixturePrior(), seed=0),
            "sampling job": mw.submit_sample_batch(regressions(0, 2), 2, 4, 30, seed=0),
        }
        for name in "draws with changed variables", "draws of particles":
            made[name].keep()
        ids = {name: handle.id for name, handle in made.items()}
        expected = {name: np.asarray(READERS[name](mw, id)).tolist() for name, id in ids.items()}
        job = mw.submit_sample_batch(**UNFINISHED)
        copy_in_mid_job(server, job, folder, ids | {"unfinished job": job.id}, expected)
