"""Starts chains from a VI fit, on a regression whose predictor is a year, and draws vi_chains.png."""

import matplotlib.pyplot as plt
import numpy as np

import mixwell as mx

random = np.random.default_rng(0)
year = random.uniform(2000, 2025, 200)
counts = random.poisson(np.exp(1 + 0.05 * (year - 2010)))
model = mx.Regression(np.column_stack([np.ones(200), year]), counts, "poisson", prior_scale=1000)
figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")

with mx.connect() as mw:
    fit = mw.fit_vi(model, "fullrank", seed=0)
    for axes, (title, init) in zip(panels, [("random points", None), ("the fit", fit)], strict=True):
        post = mw.sample(model, chains=4, warmup=30, draws=300, init=init, seed=0)
        print(f"From {title}: ESS {post.min_ess:.0f} for {post.gradient_evaluations:,} gradients")
        axes.plot(post["beta"][..., 1].T, linewidth=0.6)
        axes.set(xlabel="Draw, after a warm-up of 30", title=f"From {title}: ESS {post.min_ess:.0f}")
    fit.delete()
panels[0].set_ylabel("Growth per year")
figure.savefig("vi_chains.png", dpi=90)
