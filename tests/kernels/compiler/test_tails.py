"""Logarithms of distribution functions, far into both tails."""

import functools
import math

import mpmath as mp
import pytest
import torch
from torch import special

import mixwell as mx
from mixwell_kernels.compiler import ancestors
from mixwell_kernels.density.batched.density import BatchedDensity
from mixwell_kernels.density.probe import Probe
from mixwell_kernels.errors import InputError
from mixwell_kernels.runtime import backend_for
from tests.densities import assert_matches, by_autograd, compiled, density_of, interpreted, random_points
from tests.tails import assert_exact, interval, lower_gamma, sigmoid, upper_gamma

PLACES = [-900, -48, -9, -0.7, 0, 0.2, 3, 9, 48, 900]
LOG_PLACES = [-30, -6, -1, 0, 1, 2.5, 3.5, 4.4, 4.7, 5.5, 7, 12]
TWO, FORTY = torch.tensor([2.0, 40.0], dtype=torch.float64)


def ndtr(x):
    return 0.5 * (1 + torch.erf(x / math.sqrt(2)))


def log1mexp(x):
    return torch.where(x < -0.7, torch.log1p(-x.exp()), torch.log(-torch.expm1(x)))


def normal_interval(x):
    return mp.log(interval(mp.ncdf, x - 1, x + 0.5))


def gamma_interval(x):
    if x < 0:
        return mp.log(lower_gamma(2, 2 * mp.exp(x)) - lower_gamma(2, mp.exp(x)))
    return mp.log(upper_gamma(2, mp.exp(x)) - upper_gamma(2, 2 * mp.exp(x)))


CASES = {
    "normal": (lambda x: ndtr(x).log(), lambda x: mp.log(mp.ncdf(x))),
    "normal complement": (lambda x: (1 - ndtr(x)).log(), lambda x: mp.log(mp.ncdf(-x))),
    "normal by log1p": (lambda x: (-0.5 * x.erfc()).log1p(), lambda x: mp.log(mp.erfc(-x) / 2)),
    "normal from its log": (lambda x: log1mexp(special.log_ndtr(x)), lambda x: mp.log(mp.ncdf(-x))),
    "normal interval": (lambda x: (ndtr(x + 0.5) - ndtr(x - 1)).log(), normal_interval),
    "normal interval from logs": (
        lambda x: (high := special.log_ndtr(x + 0.5)) + log1mexp(special.log_ndtr(x - 1) - high),
        normal_interval,
    ),
    "logistic": (lambda x: (3 * x.sigmoid()).log(), lambda x: mp.log(3 * sigmoid(x))),
    "logistic complement": (lambda x: (1 - x.sigmoid()).log(), lambda x: mp.log(sigmoid(-x))),
    "logistic interval": (
        lambda x: ((x + 0.5).sigmoid() - (x - 1).sigmoid()).log(),
        lambda x: mp.log(interval(sigmoid, x - 1, x + 0.5)),
    ),
    "logistic interval by complement": (
        lambda x: ((x + 0.5).sigmoid() + (1 - x).sigmoid() - 1).log(),
        lambda x: mp.log(interval(sigmoid, x - 1, x + 0.5)),
    ),
}
LOG_CASES = {
    "survival": (lambda x: log1mexp(log1mexp(-x.exp())), lambda x: -mp.exp(x)),
    "gamma": (lambda x: special.gammainc(FORTY, x.exp()).log(), lambda x: mp.log(lower_gamma(40, mp.exp(x)))),
    "gamma complement": (
        lambda x: (1 - special.gammainc(TWO + 0.5, x.exp())).log(),
        lambda x: mp.log(upper_gamma(2.5, mp.exp(x))),
    ),
    "gamma from its log": (
        lambda x: log1mexp(special.gammainc(FORTY, x.exp()).log()),
        lambda x: mp.log(upper_gamma(40, mp.exp(x))),
    ),
    "gamma interval": (
        lambda x: (special.gammainc(TWO, 2 * x.exp()) - special.gammainc(TWO, x.exp())).log(),
        gamma_interval,
    ),
    "narrow interval at zero": (
        lambda x: (x.exp().erf() - (-2 * x.exp()).erf()).log(),
        lambda x: mp.log(mp.erf(mp.exp(x)) + mp.erf(2 * mp.exp(x))),
    ),
    "no exposure": (
        lambda x: (torch.tensor([0.0, 2.0]) * (torch.tensor([0.0, 3.0]) * x.exp()).log()).sum(),
        lambda x: 2 * (mp.log(3) + x),
    ),
}


def density(log_prob):
    return density_of(mx.Model(log_prob, {"x": mx.real()}))


@pytest.mark.parametrize("name", CASES | LOG_CASES)
def test_values_and_slopes_are_exact_in_both_tails(name):
    log_prob, exact = (CASES | LOG_CASES)[name]
    assert_exact(density(log_prob), exact, PLACES if name in CASES else LOG_PLACES)


@pytest.mark.parametrize(
    ("function", "exact"), [(special.gammainc, lower_gamma), (special.gammaincc, upper_gamma)]
)
def test_the_fractions_hold_for_a_large_shape(function, exact):
    shape = torch.tensor(5000.0, dtype=torch.float64)
    target = density(lambda x: function(shape, x).log())
    assert_exact(target, lambda x: mp.log(exact(5000, x)), [1000, 4100, 4200, 4300, 5800, 5900, 6000, 20000])


def test_differences_of_lgamma_are_exact_for_large_arguments():
    counts, places = [0, 3, 20000], [-20, 0, 5, 9.2, 9.3, 10, 12, 25, 40, 80]
    y = torch.tensor(counts, dtype=torch.float64)
    assert_exact(
        density(lambda x: ((y + x.exp()).lgamma() - y * x - x.exp().lgamma()).sum()),
        lambda x: sum(mp.log(mp.rf(mp.exp(x), n)) - n * x for n in counts),
        places[:-1],
    )
    assert_exact(
        density(lambda x: torch.distributions.StudentT(x.exp()).log_prob(TWO)),
        lambda x: (
            mp.log(mp.rf(mp.exp(x) / 2, 0.5) / mp.sqrt(mp.pi * mp.exp(x)))
            - (mp.exp(x) + 1) / 2 * mp.log1p(4 / mp.exp(x))
        ),
        places,
    )


@pytest.mark.long
@pytest.mark.parametrize("cases", [CASES, LOG_CASES])
def test_compiled_code_is_exact_too(real_device, cases):
    assert_exact(
        density(lambda x: sum(log_prob(x) for log_prob, _ in cases.values())),
        lambda x: sum(exact(x) for _, exact in cases.values()),
        PLACES if cases is CASES else LOG_PLACES,
        functools.partial(compiled, device=real_device),
    )


@pytest.mark.long
def test_the_batched_path_agrees(real_device):
    column = random_points(1, 300)[0]
    target = density(lambda x: (ndtr(x * column + 0.5) - ndtr(x * column - 1)).log().sum())
    backend, points = backend_for(real_device), torch.tensor([[-40.0], [0.3], [40.0]], dtype=torch.float64)
    batched = BatchedDensity(target, backend, 32 if backend.gpu else 1, torch.float64, 3)
    assert_matches([x.cpu() for x in batched.evaluate(points)], interpreted(target, points))


@pytest.mark.parametrize(
    "log_prob",
    [
        lambda x: (x.exp() + 1).log() + x.sigmoid() * ndtr(x),
        lambda x: (0.1 + 0.8 * x.sigmoid()).log(),
        lambda x: (ndtr(x) - 0.5 * ndtr(x - 1)).log(),
        lambda x: (ndtr(x + 9) - x.sigmoid()).log(),
        lambda x: log1mexp(-x.exp()),
        lambda x: (2 * x.exp() + 1).lgamma() - x.exp().lgamma() - 2 * (x.exp() + 1).lgamma() * x,
        lambda x: (torch.tensor([0.0, 2.0]) * (torch.tensor([1.0, 3.0]) * x.exp()).log()).sum(),
    ],
)
def test_other_forms_are_left_alone(log_prob):
    assert density(log_prob).model.as_written is None


def test_what_has_no_density_still_has_none():
    for log_prob in (
        lambda x: (ndtr(x - 1) - ndtr(x)).log(),
        lambda x: ((x - 1).sigmoid() - x.sigmoid()).log(),
        lambda x: log1mexp(log1mexp(x.exp())),
        lambda x: (torch.tensor([0.0, 2.0]) * (torch.tensor([1.0, 0.0]) * x.exp()).log()).sum(),
    ):
        assert not interpreted(density(log_prob), random_points(5, 1))[0].isfinite().any()


def test_shared_subgraphs_are_visited_once():
    def log_prob(x):
        p = x.sigmoid()
        for step in range(100):
            p = torch.where(x < step, p, 1 - p)
        return p.log()

    model = density(log_prob).model
    assert len(model.graph) < 3000 and len(ancestors([model.log_density()])) < 1500


class Interpreted:
    def __init__(self, target):
        self.target, self.evaluate = target, functools.partial(interpreted, target)


def test_the_probe_allows_for_overflow_and_for_nothing_else():
    def log_prob(x):
        return (1 - ndtr(x)).log().sum()

    def verify(library, places, ours=log_prob):
        points = torch.tensor(places, dtype=torch.float64)[:, None]
        checked = Interpreted(density(log_prob))
        checked.evaluate = functools.partial(interpreted, density(ours))
        Probe(points, *by_autograd(library, points), 1e-7).verify(checked)

    verify(log_prob, [0.0, 1, 40])
    verify(log_prob, [7.5, 7.9, 40])
    for library, places in [
        (lambda x: log_prob(x) + 1e-3, [0.0, 1, 40]),
        (lambda x: log_prob(x) + (x - 0.5).log().sum() * 0, [0.0, 1, 2]),
    ]:
        with pytest.raises(InputError, match="at a test point"):
            verify(library, places)
    with pytest.raises(InputError, match="at a test point"):
        verify(log_prob, [0.0, 1, 40], ours=lambda x: log_prob(x) + 1e-3)
