"""A small regression, and results as the entries of a batch arrive."""

import numpy as np

import mixwell as mx
from mixwell.v1 import draws_pb2

_RANDOM = np.random.default_rng(5)
X = _RANDOM.normal(size=(30, 2))
Y = X @ [1.0, -0.5] + 0.7 * _RANDOM.normal(size=30)
REGRESSION = mx.Regression(X, Y, "normal")


def sampled(mw, target=REGRESSION, **options):
    return mw.sample(target, 4, 200, 200, mx.NUTS(), seed=1, precision="float64", **options)


def arrived_whole(post, names, target, stats=False):
    reply = post._transport.call(draws_pb2.GetDrawsRequest(id=post.id))
    reply.ClearField("resource")
    values = {name: post[name] for name in names}
    return mx.Posterior._from_reply(post._transport, reply, values, post.stats if stats else {}, target)


def two_terms(x=X[:, 0], extra=None):
    """Terms of shapes (30,) and (2, 3), a parameter with a bound, and a derived variable."""
    graph = mx.Graph()
    slope, rate = graph.parameter("slope", mx.real()), graph.parameter("rate", mx.positive())
    mean = slope * graph.data("x", x)
    graph.derived("mean", mean * rate)
    graph.term("prior", -0.5 * slope**2 - rate)
    graph.term("y", -0.5 * (graph.data("y", Y[: len(x)]) - mean) ** 2, likelihood=True)
    waits = graph.data("waits", np.abs(X[:3].T))
    graph.term("waits", rate.apply("log") - rate * waits, likelihood=True)
    if extra:
        graph.term(extra, -(graph.parameter(extra, mx.real()) ** 2))
    return graph
