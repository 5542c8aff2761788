"""Chooses a polynomial's degree by its evidence, with VI fits as proposals, and draws importance.png."""

import matplotlib.pyplot as plt
import numpy as np

import mixwell as mx

random = np.random.default_rng(0)
x = np.sort(random.uniform(-2, 2, 80))
y = 1 + x - 0.7 * x**2 + random.normal(0, 0.8, 80)

results = []
with mx.connect() as mw:
    for degree in range(1, 5):
        model = mx.Regression(np.vander(x, degree + 1), y, "normal", prior_scale=2)
        fit = mw.fit_vi(model, "fullrank", seed=0)
        result = mw.importance(model, fit, n=100_000, resample=60, seed=0)
        print(
            degree,
            f"{result.log_evidence:.3f} +/- {result.log_evidence_error:.3f}, k-hat {result.pareto_k:.2f}",
        )
        results.append(result)
        fit.delete()
best = max(results, key=lambda result: result.log_evidence)
print(best.smoothed.summary().round(4))

figure, (evidence, curves) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
evidence.plot(range(1, 5), [result.log_evidence for result in results], "o-")
evidence.set(xlabel="Degree", ylabel="Nats", xticks=range(1, 5), title="Log evidence")
for beta in best.draws["beta"][0]:
    curves.plot(x, np.polyval(beta, x), color="C0", alpha=0.15)
curves.plot(x, y, ".", color="0.2")
curves.set(xlabel="x", ylabel="y", title="Resampled curves of the best degree")
figure.savefig("importance.png", dpi=90)
