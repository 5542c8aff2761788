"""Coaching effects in eight schools (Rubin 1981). Run it, or `mixwell sample examples/eight_schools.py`."""

from torch.distributions import HalfCauchy, Normal

import mixwell as mx


def log_prob(mu, tau, offsets, effect, error):
    return {
        "mu": Normal(0, 5).log_prob(mu),
        "tau": HalfCauchy(5).log_prob(tau),
        "offsets": Normal(0, 1).log_prob(offsets),
        "effect": Normal(mu + tau * offsets, error).log_prob(effect),
    }


model = mx.Model(
    log_prob,
    params={"mu": mx.real(), "tau": mx.positive(), "offsets": mx.real(8)},
    data={"effect": [28.0, 8, -3, 7, -1, 1, 18, 12], "error": [15.0, 10, 16, 11, 9, 11, 10, 18]},
    derived=lambda mu, tau, offsets: {"theta": mu + tau * offsets},
)

if __name__ == "__main__":
    with mx.connect() as mw:
        post = mw.sample(model, sampler=mx.NUTS(target_accept=0.95))
    print(post.summary().round(2))
