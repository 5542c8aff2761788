"""Bessel, quantile and incomplete functions: values against SciPy, slopes against its differences."""

import itertools

import numpy as np
import pytest
import torch
from scipy import special

import mixwell as mx
from tests.densities import compiled, density_of, interpreted

SHAPES = [0.03, 0.7, 1.0, 3.0, 11.5, 140.0]
GAMMA = [*itertools.product(SHAPES, [1e-6, 0.2, 2.5, 13.0, 139.0, 190.0]), (3e4, 3.01e4), (3e4, 2.99e4)]
GAMMA += [(a, a + gap) for a in (0.03125, 0.75, 3.0) for gap in (0.5, 0.50001, 1)]  # where the method changes
BESSEL = [[x] for x in (-300, -20.5, -3, 1e-4, 0.5, 8, 19.9, 20.1, 1e5)]
CASES = {
    "erfinv": [[y] for y in (-0.9999, -0.6, -1e-9, 0.01, 0.49, 0.9)],
    "ndtri": [[p] for p in (1e-30, 1e-8, 0.02, 0.4, 0.51, 0.97)],
    "i0e": BESSEL,
    "i1e": BESSEL,
    "gammainc": GAMMA,
    "gammaincc": GAMMA,
    "betainc": list(itertools.product(SHAPES, SHAPES, [1e-3, 0.3, 0.52, 0.98])),
}


def differences(name, arguments, place):
    """Of the smaller tail, whose digits SciPy keeps."""
    step = 1e-6 * np.abs(arguments[place]) * (0.01 if name == "erfinv" else 1)
    other = {"gammainc": special.gammaincc, "gammaincc": special.gammainc, "betainc": special.betaincc}
    function, step = getattr(special, name), step if name != "erfinv" else np.maximum(step, 1e-9)

    def slope(f):
        moved = [[x + k * step * (at == place) for at, x in enumerate(arguments)] for k in (-2, -1, 1, 2)]
        return np.dot([1, -8, 8, -1], [f(*each) for each in moved]) / (12 * step)

    small = function(*arguments) < 0.5
    return np.where(small, slope(function), -slope(other[name])) if name in other else slope(function)


@pytest.mark.parametrize("form", ["compiled", "interpreted"])
def test_values_and_slopes_in_every_argument(form, device, dtype):
    """Each function is weighted by a parameter, whose slope is then the function's value."""
    if form == "interpreted" and (dtype, device.type) != (torch.float64, "cpu"):
        pytest.skip("the interpreter has one form")
    graph, rows = mx.Graph(), {}
    for name, cases in CASES.items():
        arguments = np.array(cases, np.float32).T.astype(float)
        rows[name] = np.vstack([arguments, np.ones(len(cases))])
        x = graph.parameter(name, mx.real(*rows[name].shape))
        graph.term(name, graph.apply(name, *(x[at] for at in range(len(arguments)))) * x[-1])
    point = torch.from_numpy(np.concatenate([x.ravel() for x in rows.values()]))[None]
    density = density_of(graph)
    _, slopes = (
        compiled(density, point, device, 32, dtype) if form == "compiled" else interpreted(density, point)
    )
    for (name, x), got in zip(rows.items(), slopes[0].split([x.size for x in rows.values()]), strict=True):
        *got_slopes, values = got.reshape(x.shape).numpy()
        double = dtype == torch.float64
        wanted = getattr(special, name)(*x[:-1])
        np.testing.assert_allclose(
            values, wanted, 1e-10 if double else 1e-6, 1e-300 if double else 1e-37, err_msg=name
        )
        for place, ours in enumerate(got_slopes if double else got_slopes[:-1]):
            np.testing.assert_allclose(
                ours, differences(name, x[:-1], place), 2e-6, 1e-290 if double else 1e-37, err_msg=name
            )


def test_the_ends_of_the_domains():
    graph = mx.Graph()
    a = graph.parameter("a", mx.real())
    ends = {
        "gammainc": (a, [0, np.inf, -1]),
        "gammaincc": (a, [0, np.inf, np.nan]),
        "betainc": (a, 2, [0, 1, 1.5]),
    }
    for name, arguments in ends.items():
        value = graph.apply(name, *arguments)
        graph.term(name, value[:2] * [3.0, 5.0] + value[2].apply("equal", value[2]) * 100)
    density, point = density_of(graph), torch.tensor([[1.7]], dtype=torch.float64)
    for values, _ in compiled(density, point, torch.device("cpu")), interpreted(density, point):
        assert values.item() == 5 + 3 + 5
