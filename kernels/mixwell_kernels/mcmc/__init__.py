"""Markov chain Monte Carlo. `Chains` move by a `Sampler`, which a driver runs on their density's path."""
