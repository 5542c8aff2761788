"""Models of the kinds in PyMC's and NumPyro's example galleries, written as their users write them.

Each is fitted to simulated data through a server, and must find the truth or an exact answer.
"""

import numpy as np

SHORT_RUN = {"chains": 2, "warmup": 300, "draws": 300, "seed": 1}


def assert_recovers(draws, truth, max_sd):
    """Each chain has the truth within four of its own standard deviations.

    The prior alone would pass that, so the draws must also be narrower than `max_sd`, which the prior is not.
    """
    assert draws.shape[2:] == np.shape(truth)
    np.testing.assert_array_less(draws.std((0, 1)), max_sd)
    np.testing.assert_array_less(np.abs(draws.mean(1) - truth) / draws.std(1), 4)


def assert_exact_mean(post, name, exact):
    summary = post.summary([name])
    assert summary["ess_bulk"].min() > 100
    np.testing.assert_array_less(np.abs(summary["mean"] - np.ravel(exact)) / summary["mcse_mean"], 4)


def assert_classifies(draws, labels, share):
    """At least this share of a discrete latent's draws are the simulated labels."""
    assert draws.shape[2:] == labels.shape
    assert (draws == labels).mean() > share


def markov_chain(random, moves, length):
    states = [0]
    for _ in range(length - 1):
        states.append(random.choice(len(moves), p=moves[states[-1]]))
    return np.array(states)
