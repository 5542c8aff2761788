"""Differential equations, each as a flow for torch or NumPy, with SciPy's tight solution and its slopes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.integrate import solve_ivp

import mixwell as mx


@dataclass(frozen=True)
class Equation:
    """`flow(t, y, p)` and `start(p)` return lists. `values` has a column of parameters for each subject."""

    flow: Callable
    start: Callable
    values: np.ndarray
    times: np.ndarray
    settings: dict = field(default_factory=dict)
    scales: tuple = (1.0,)  # of the states

    def weights(self):
        """Of the sum over all outputs that stands for a density."""
        shape = len(self.times), len(self.start(self.values)), *self.values.shape[1:]
        scales = np.reshape(self.scales, (-1, *[1] * (self.values.ndim - 1)))
        return np.random.default_rng(0).uniform(0.5, 1.5, shape) / scales

    def model(self, **settings):
        """Its parameters are the logarithms of the values."""

        def solution(x):
            return mx.ode(self.flow, self.start(x.exp()), self.times, x.exp(), **(self.settings | settings))

        weights = torch.from_numpy(self.weights())
        return mx.Model(
            lambda x: (weights * solution(x)).sum(),
            {"x": mx.real(*self.values.shape)},
            derived=lambda x: {"y": solution(x)},
        )

    def exact(self):
        """The states, and their slopes in the logarithms of the values, which a complex step gives."""
        count, batch = len(self.values), self.values.shape[1:]
        p = self.values[:, None] * np.exp(1e-30j * np.eye(count).reshape(count, count, *[1] * len(batch)))
        y0 = np.stack([np.broadcast_to(x, p.shape[1:]) for x in self.start(p)]).astype(complex)

        def packed(y):
            return np.concatenate([y.real[:, :1], y.imag * 1e30], 1)

        def rates(t, z):
            z = z.reshape(len(y0), 1 + count, *batch)
            return packed(
                np.stack(np.broadcast_arrays(*self.flow(t, z[:, :1] + 1e-30j * z[:, 1:], p)))
            ).ravel()

        method = "LSODA" if self.settings.get("stiff") else "DOP853"
        span = 0, self.times[-1]
        found = solve_ivp(rates, span, packed(y0).ravel(), method, self.times, rtol=1e-12, atol=1e-16)
        z = found.y.T.reshape(len(self.times), len(y0), 1 + count, *batch)
        return z[:, :, 0], z[:, :, 1:]


def predators(t, y, p):
    return [(p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]]


def epidemic(t, y, p):
    return [-p[0] * y[0] * y[1] / 800, p[0] * y[0] * y[1] / 800 - p[1] * y[1], p[1] * y[1]]


def two_compartments(t, y, p):
    absorbed, exchanged = p[0] * y[0], p[2] * y[1] - p[3] * y[2]
    return [-absorbed, absorbed - p[1] * y[1] - exchanged, exchanged]


def robertson(t, y, p):
    first, second, third = p[0] * y[0], p[1] * y[1] ** 2, p[2] * y[1] * y[2]
    return [third - first, first - second - third, second]


_SUBJECTS = np.array([1.2, 0.25, 0.4, 0.15, 10])[:, None] * np.random.default_rng(1).lognormal(
    0, 0.4, (5, 100)
)
EQUATIONS = {
    "lotka_volterra": Equation(
        predators,
        lambda p: [p[4], p[5]],
        np.array([0.6, 0.03, 0.8, 0.025, 33, 6]),
        np.arange(0.0, 21),
        scales=(30,),
    ),
    "sir": Equation(
        epidemic,
        lambda p: [800 - p[2], p[2], 0.0],
        np.array([1.7, 0.5, 2]),
        np.arange(1.0, 41) / 2,
        scales=(300,),
    ),
    "dosing": Equation(
        two_compartments,
        lambda p: [p[4], 0.0, 0.0],
        _SUBJECTS,
        np.array([0.25, 0.5, 1, 2, 4, 8, 12, 24]),
        scales=(5,),
    ),
    "robertson": Equation(
        robertson,
        lambda p: [p[3], 0.0, 0.0],
        np.array([0.04, 3e7, 1e4, 1]),
        np.geomspace(4e-3, 4e5, 9),
        {"stiff": True, "atol": 1e-11},
        scales=(1, 3e-5, 1),
    ),
}
