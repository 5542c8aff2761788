"""Fits each variational family to a tilted target with two modes, and draws vi_families.png."""

import matplotlib.pyplot as plt
import numpy as np

import mixwell as mx

target = mx.Mixture([0.3, 0.7], [[-3, 1.5], [2, 0]], [[[0.5, -0.3], [-0.3, 0.5]], [[1, 0.9], [0.9, 1]]])
grid = np.stack(np.meshgrid(np.linspace(-6, 6, 120), np.linspace(-4, 4, 80)), -1)
figure, panels = plt.subplots(1, 3, figsize=(11, 3.1), sharey=True, layout="constrained")

with mx.connect() as mw:
    density = np.exp(mw.log_density(target, grid.reshape(-1, 2))[0]).reshape(grid.shape[:2])
    for axes, (family, count) in zip(
        panels, [("meanfield", 1), ("fullrank", 1), ("mixture", 2)], strict=True
    ):
        fit = mw.fit_vi(target, family, count, seed=0)
        print(fit, "weights", fit.weights.round(3))
        axes.plot(*fit.sample(1500, seed=0)["x"][0].T, ".", markersize=2, alpha=0.5)
        axes.contour(*grid.transpose(2, 0, 1), density, [0.005, 0.03, 0.1], colors="0.3", linewidths=0.7)
        axes.set(title=f"{family}: ELBO {fit.elbo:z.2f}, warnings {len(fit.warnings)}", aspect="equal")
        fit.delete()
figure.savefig("vi_families.png", dpi=90)
