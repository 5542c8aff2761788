"""One of every public object that pickles, and what a user can read from each."""

import dataclasses
import json
import pickle
import warnings
from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch

import mixwell as mx
import mixwell_kernels as mk

ROWS = np.array([[0.1, 0.2], [0.3, 0.1], [0.2, 0.4], [0.0, 0.3], [0.9, 0.8], [0.7, 0.9], [0.8, 0.6], [1, 1]])
TABLE = pd.DataFrame(ROWS, columns=["a", "b"])
STAN = """
data { vector[2] y; }
parameters { real mu; }
model { mu ~ normal(0, 1); y ~ normal(mu, 1); }
generated quantities { real again = normal_rng(mu, 1); }
"""


def log_prob(mu, y):
    """Pickles refer to this function by its name."""
    return {"y": -0.5 * (y - mu) ** 2}


def record(mw, folder):
    """Pickles each object, saves those that have a file form, and writes their contents as pickles.json."""
    with warnings.catch_warnings(action="ignore"):
        objects = _targets() | _results(mw) | _errors() | _kernel_results()
    (folder / "pickles").mkdir(parents=True)
    (folder / "files").mkdir()
    lines = []
    for name, value in sorted(objects.items()):
        stored = pickle.dumps(value)
        (folder / f"pickles/{name}.pickle").write_bytes(stored)
        if hasattr(value, "save"):
            value.save(folder / f"files/{name}.mixwell")
        lines.append(f"{json.dumps(name)}: {json.dumps(contents(pickle.loads(stored)))}")
    (folder / "pickles.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def contents(value):
    """As plain JSON: every public attribute and property, and the results of methods that only read."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    found = {"type": type(value).__name__}
    if isinstance(value, pd.DataFrame):
        return found | contents({"index": list(value.index), **{x: value[x].to_numpy() for x in value}})
    if isinstance(value, np.ndarray | torch.Tensor):
        found |= {"dtype": str(value.dtype), "values": value.tolist()}
    elif isinstance(value, Mapping):
        found |= {f"[{key}]": contents(item) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        found["items"] = [contents(item) for item in value]
    elif isinstance(value, Exception):
        found |= {"message": str(value), "code": getattr(value, "code", None)}
    if type(value).__module__.startswith("mixwell"):
        found |= {name: contents(getattr(value, name)) for name in _readable(value)}
    if isinstance(value, mx.Posterior):
        found |= {
            "summary()": contents(value.summary()),
            "log_likelihood()": contents(value.log_likelihood()),
        }
    if isinstance(value, mx.WeightedEstimates):
        found["summary()"] = contents(value.summary())
    return found


def _readable(value):
    ours = [kind for kind in type(value).__mro__ if kind.__module__.startswith("mixwell")]
    names = [name for kind in ours for name, member in vars(kind).items() if isinstance(member, property)]
    names += [*getattr(value, "__dict__", ()), *getattr(value, "_fields", ())]
    names += [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return [name for name in names if not name.startswith("_")]


def normal_graph():
    graph = mx.Graph()
    mu, scale = graph.parameter("mu", mx.real(2)), graph.parameter("scale", mx.positive())
    graph.term("prior", -0.5 * mu**2 - scale)
    graph.term("y", -0.5 * (graph.data("y", ROWS[0]) - mu) ** 2 * 1.25, likelihood=True)
    return graph


def _targets():
    graph = normal_graph()
    supports = [mx.real(2), mx.positive(), mx.interval(0, [1, 2]), mx.interval(1, np.inf), mx.simplex(3)]
    return {
        "hmc": mx.HMC(0.2, 7, 0.9),
        "nuts": mx.NUTS(0.9, 7, 0.2),
        "adaptive_nuts": mx.AdaptiveNUTS(0.9, 7, 0.2),
        "smc": mx.SMC(32, 0.9, 2, 0.7),
        "mixture_prior": mx.MixturePrior("dirichlet_distribution", 0.1, mean=[1.0, 2.0]),
        "stan": mx.from_stan(STAN, {"y": ROWS[0]}),
        "tls": mx.Tls("ca.pem", server_name="mixwell"),
        "supports": [*supports, mx.ordered(2), mx.positive_ordered(2), mx.corr_cholesky(2)],
        "gaussian": mx.Gaussian([1.0, 2.0], [0.5, 3.0]),
        "mixture": mx.Mixture([0.4, 0.6], ROWS[3:5], [1.0, 2.0], "spherical"),
        "regression": mx.Regression(ROWS, ROWS[:, 0], "normal", 2.0, 3.0),
        "model": mx.Model(log_prob, {"mu": mx.real(2)}, {"y": ROWS[0]}),
        "graph": graph,
        "graph_value": graph.data("more", ROWS[1]),
    }


def _labelled_model():
    import pymc as pm

    with pm.Model(coords={"school": ["north", "south"]}) as model:
        mu = pm.Normal("mu", pm.Data("centre", [0.5, 1.5], dims="school"), dims="school")
        pm.Normal("y", mu, observed=ROWS[0], dims="school")
    return mx.from_pymc(model)


def _results(mw):
    gaussian, wide = mx.Gaussian([1.0, 2.0]), mx.Gaussian([1.0, 2.0], [2.0, 2.0])
    posteriors = {
        "posterior": mw.sample(normal_graph(), 2, 8, 50, seed=1),
        "posterior_with_labels": mw.sample(_labelled_model(), 2, 8, 50, seed=1),
        "posterior_of_a_fit": mw.fit_vi(gaussian, seed=1).sample(8, seed=1),
        "posterior_of_particles": mw.sample(gaussian, 2, 8, sampler=mx.SMC(32), seed=1),
        "posterior_of_stan": mw.sample(mx.from_stan(STAN, {"y": ROWS[0]}), 2, 8, 50, seed=1),
    }
    for posterior in posteriors.values():
        posterior.log_likelihood()
    chains, vae = mw.create_chains(gaussian, 2, seed=1), mw.create_vae(2, 3, 1, seed=1)
    job = mw.submit_gmm_batch([ROWS], 1, seed=1)
    job.result()
    bayesian = mx.BayesianGaussianMixture(n_components=2, random_state=1, server=mw)
    return posteriors | {
        "step": chains.step(),
        "draws": next(chains.stream(3)),
        "estimator": mx.GaussianMixture(2, random_state=1, server=mw).fit(TABLE).set_params(server=None),
        "bayesian_estimator": bayesian.fit(TABLE).set_params(server=None),
        "gmm": mw.fit_gmm(TABLE, [1, 2], "diag", seed=1),
        "bayesian_gmm": mw.fit_gmm(TABLE, 2, prior=mx.MixturePrior(), seed=1),
        "vi_fit": mw.fit_vi(gaussian, seed=1),
        "loo": posteriors["posterior"].loo(),
        "simulation": mw.sample_prior(_labelled_model(), 4, seed=1),
        "calibration": mw.calibrate(_labelled_model(), 20, seed=1, draws=100, warmup=100),
        "seeded_array": mw.fit_gmm(ROWS, 1, seed=1).sample(3, seed=2),
        "job_status": job.status(),
        "importance": mw.importance(gaussian, wide, n=30, resample=3, return_weights=True, seed=1),
        "latent_draws": mw.reparameterize(ROWS[:2], ROWS[2:4], seed=1),
        "vae_fit": vae.fit(ROWS, 2, validation=ROWS, seed=1),
        "vae_history": vae.history(),
        "vae_elbo": vae.elbo(ROWS, seed=1),
        "vae_encoding": vae.encode(ROWS),
        "vae_sample": vae.sample(2, seed=1),
        "vae_log_likelihood": vae.log_likelihood(ROWS, 4, seed=1),
        "info": dataclasses.replace(mw.info(), limits={"chains": 4}),
        "resource_info": mw.resources()[0],
    }


def _errors():
    exported = [getattr(package, name) for package in (mx, mk) for name in package.__all__]
    errors = [kind("why") for kind in exported if isinstance(kind, type) and issubclass(kind, Exception)]
    try:
        mx.Draws({}, {})["absent"]
    except KeyError as error:
        errors.append(error)
    return {"errors": errors}


def _kernel_results():
    rows = torch.tensor(ROWS)
    gaussian = mk.Mixture.gaussian(rows[0], rows[4])
    weights = mk.VaeWeights.initial(2, 3, 1, seed=1, dtype=torch.float64)
    return {
        "kernels_mixture": gaussian,
        "kernels_hmc_step": mk.hmc_step(rows, seed=1),
        "kernels_em_step": mk.em_step(rows, rows[:1], torch.eye(2).double()[None], torch.zeros(1).double()),
        "kernels_importance": mk.importance(gaussian, gaussian, rows),
        "kernels_psis": mk.psis(rows[:, 0], rows, resample=2),
        "kernels_vae_weights": weights,
        "kernels_elbo": mk.elbo(weights, rows, seed=1),
        "kernels_latent_draws": mk.reparameterize(rows, rows, seed=1),
    }
