"""From a prior check to forecasts for many stores. `python examples/workflow.py [STORES]` draws plots."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import mixwell as mx

STORES = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
DISCOUNT = np.log(0.8)  # the price to forecast for, as the log of its ratio to the usual one

# Weekly units sold. Each store has its own level, its own response to price, and 20 to 80 weeks of data.
random = np.random.default_rng(0)
levels, elasticities = random.normal(3, 0.6, STORES), random.normal(-1.5, 0.6, STORES)
stores = []
for level, elasticity in zip(levels, elasticities, strict=True):
    price = random.normal(0, 0.2, random.integers(20, 81))
    stores.append({"price": price, "units": random.poisson(np.exp(level + elasticity * price))})


def demand(level_sd=1.0, uses_price=True):
    with pm.Model() as model:
        price, units = (pm.Data(name, values) for name, values in stores[0].items())
        log_rate = pm.Normal("level", 3, level_sd)
        if uses_price:
            log_rate += pm.Normal("elasticity", -1, 1) * price
        pm.Poisson("sold", pm.math.exp(log_rate), observed=units, shape=price.shape)
    return mx.from_pymc(model)


target = demand()
with mx.connect() as mw:
    # 1. What does the prior expect?
    priors = {sd: mw.sample_prior(demand(sd), seed=1)["sold"] for sd in (5, 1)}

    # 2. Can the model be fitted, on data that it made itself?
    calibration = mw.calibrate(target, seed=1)
    print(calibration)

    # 3. Does price matter, in the first store?
    fits = {"price": mw.sample(target, seed=1), "constant": mw.sample(demand(uses_price=False), seed=1)}
    comparison = mx.compare(fits)
    print(comparison.round(2))

    # 4. Fit every store, as one job.
    job = mw.submit_sample_batch([target.with_data(**store) for store in stores], seed=1)
    posts, summary = job.result(), job.summary()
    job.delete()
    print(summary.head().round(2))

# 5. Forecast a week at a discount. This needs no server.
discounted = target.with_data(price=[DISCOUNT])
forecasts = [post.predict(discounted, seed=number)["sold"] for number, post in enumerate(posts)]
low, middle, high = np.array([np.quantile(sold, [0.05, 0.5, 0.95]) for sold in forecasts]).T
actual = random.poisson(np.exp(levels + elasticities * DISCOUNT))
covered = np.mean((low <= actual) & (actual <= high))
print(f"The 90% intervals hold {covered:.1%} of {STORES:,} stores' sales in a new week.")

figure, axes = plt.subplots(figsize=(6, 2.6), layout="constrained")
for sd, sold in priors.items():
    axes.hist(np.log10(1 + sold.mean(-1).ravel()), np.linspace(0, 8, 49), alpha=0.6, label=f"level sd = {sd}")
axes.set(xlabel="log10(1 + mean weekly units)", ylabel="Prior draws")
axes.legend(frameon=False)
figure.savefig("workflow_prior.png", dpi=80)

calibration.plot().savefig("workflow_calibration.png", dpi=80)

figure, (slopes, sales) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained", width_ratios=(1, 2))
slopes.plot(elasticities, summary.xs("elasticity", level="variable")["mean"], ".", markersize=2)
slopes.axline((0, 0), slope=1, color="0.5", linewidth=0.8)
slopes.set(xlabel="True elasticity", ylabel="Posterior mean")
order = np.argsort(middle)
sales.fill_between(range(STORES), low[order], high[order], color="C0", alpha=0.3, label="90% interval")
sales.plot(actual[order], ".", color="0.2", markersize=2, label="Sold")
sales.set(xlabel="Stores, by forecast", ylabel="Units at 20% off", yscale="log")
sales.legend(frameon=False)
figure.savefig("workflow_forecasts.png", dpi=80)
