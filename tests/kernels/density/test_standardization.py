"""Each kind of hierarchy is found, and its change of variables keeps the density, whatever its tuning."""

import math

import pytest
import torch
from torch import distributions as d

import mixwell as mx
from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.density.standardization import Standardization, UserCoordinates
from mixwell_kernels.runtime import backend_for, nvrtc
from tests.densities import assert_matches, density_of, interpreted, random_points
from tests.emulator import EmulatedGpu
from tests.hierarchies import CASES, FACTOR

QUICK = "walk with an unknown error", "correlated rows", "gamma"
NAMES = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.long) for name in CASES]


def any_tuning(change):
    tuned = 3 * random_points(1, change.size, 1)[0].abs()
    for switch, *_ in change.parts(tuned):
        switch.fill_(1)
    return tuned


def inner_density(change, device, dtype=torch.float64):
    backend = backend_for(device)
    return FusedDensity(change.inner, backend, 32 if backend.gpu else 1, dtype)


def check_interpreted(target, change, tuned):
    model, inner = change.inner.model, random_points(3, target.dim) / 2
    inner[:, 0] = torch.tensor([-1, 0.2, 1.3])  # log s
    points, log_jacobians = change.to_user(inner, tuned, model.host.evaluate)
    torch.testing.assert_close(change.to_inner(points, change.effects(points), tuned), inner)
    values = {x: tuned[x.offset : x.offset + x.size].view(1, *x.shape) for x in model.tuned}
    (found,) = model.host.evaluate_with([model.log_density()], inner, values)
    wanted = interpreted(target, points)[0] + log_jacobians
    torch.testing.assert_close(found, wanted, equal_nan=True)
    assert wanted.isfinite().any()


@pytest.mark.parametrize("name", CASES)
def test_the_density_is_kept_whether_the_change_is_on_or_off(name):
    change = Standardization.of(target := density_of(CASES[name].model()))
    tuned = any_tuning(change)
    assert change.names(tuned) == ["x"]
    check_interpreted(target, change, tuned)
    check_interpreted(target, change, tuned * 0)


@pytest.mark.parametrize("name", NAMES)
def test_the_compiled_change_has_the_right_jacobian_and_gradient(device, name):
    change = Standardization.of(target := density_of(CASES[name].model()))
    tuned, inner = any_tuning(change).to(device), random_points(2, target.dim).to(device)
    to_user, density = UserCoordinates(change, backend_for(device)), inner_density(change, device)
    points, log_jacobians = to_user(inner, tuned)
    torch.testing.assert_close(change.to_inner(points, change.effects(points), tuned), inner)
    steps = 1e-6 * torch.eye(target.dim, dtype=torch.float64, device=device)
    up, down = (to_user(inner[:, None] + sign * steps, tuned) for sign in (1, -1))
    jacobians, jacobian_slopes = ((x - y).cpu() / 2e-6 for x, y in zip(up, down, strict=True))
    torch.testing.assert_close(jacobians.slogdet()[1], log_jacobians.cpu(), rtol=1e-6, atol=1e-6)
    values, slopes = interpreted(target, points.cpu())
    wanted = values + log_jacobians.cpu(), (jacobians @ slopes[..., None])[..., 0] + jacobian_slopes
    density.tune(tuned)
    assert_matches([x.cpu() for x in density.evaluate(inner)], wanted, 1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_float32_keeps_its_digits_deep_in_the_neck(real_device, name):
    """There the data say nothing, so the density falls as a standard normal's does."""
    change = Standardization.of(target := density_of(CASES[name].model()))
    inner = random_points(4, target.dim).to(real_device)
    inner[:, 0], inner[:, [1, 7]] = -14, 0.5  # log s, and the starts of walks
    density = inner_density(change, real_device, torch.float32)
    density.tune(change.non_centred().to(real_device))
    rest = density.evaluate(inner)[0] + inner[:, 2:].square().sum(1) / 2
    assert rest.max() - rest.min() < 0.01


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_it_compiles_for_the_gpu(name):
    change = Standardization.of(density_of(CASES[name].model()))
    for target in change.inner, change.mapping:
        density = FusedDensity(target, EmulatedGpu(), 32, torch.float32)
        assert nvrtc.compile_cubin(density.program(density.evaluate_kernel), "sm_90").startswith(b"\x7fELF")


def solved(s, right):
    return -torch.linalg.solve_triangular(s * torch.tensor(FACTOR), right, upper=False).square().sum()


@pytest.mark.parametrize(
    "prior",
    [
        lambda s, x: solved(s, x.T + x.T.sin()),
        lambda s, x: solved(s, x.T + x.T.flip(0)),
        lambda s, x: solved(s, x.T - x.mean()),
        lambda s, x: solved(s, 2 - x.T),
        lambda s, x: (
            -(torch.linalg.solve_triangular(s * torch.tensor(FACTOR), x[:3], upper=False) @ x.T).square()
        ),
        lambda s, x: d.Normal(x[:-1].tanh(), s).log_prob(x[1:]),
        lambda s, x: d.Normal(x[:-1] * x[0], s).log_prob(x[1:]),
        lambda s, x: d.Normal(2 * x[1:-1] - x[:-2], s).log_prob(x[2:]),
        lambda s, x: d.Normal(x[:-1], s * x[:-1].exp()).log_prob(x[1:]),
        lambda s, x: d.StudentT(3, x[:-1] * s, s).log_prob(x[1:]),
        lambda s, x: d.Gamma(s, 2).log_prob(x.exp()) + x + torch.where(s > 3, x.sin(), 0),
    ],
)
def test_a_prior_that_only_resembles_one_of_these_keeps_its_density(prior):
    model = mx.Model(lambda s, x: {"x": prior(s, x)}, {"s": mx.positive(), "x": mx.real(4, 3)})
    target = density_of(model)
    if change := Standardization.of(target):
        check_interpreted(target, change, any_tuning(change))


def normal(x, location, scale):
    return -(((x - location) / scale).square()) / 2 - torch.log(scale)


def walk(s, x):
    return normal(x[1:], x[:-1], s)


def correlated(s, x, means):
    return d.MultivariateNormal(means, scale_tril=s * torch.tensor(FACTOR), validate_args=False).log_prob(x)


def check_on_and_off(terms, y):
    target = density_of(mx.Model(terms, {"s": mx.positive(), "x": mx.real(4, 3)}, {"y": y}))
    change = Standardization.of(target)
    assert change.hierarchies[0].coupling
    for tuned in any_tuning(change), any_tuning(change) * 0:
        check_interpreted(target, change, tuned)


@pytest.mark.parametrize(
    "terms",
    [
        lambda s, x, y: {"x": normal(x[1:], x[:-1] + (s - 1).log(), s)},
        lambda s, x, y: {"x": normal(x[1:], x[:-1] * (s - 1).sqrt(), s)},
        lambda s, x, y: {"x": normal(x, torch.cat([(s - 1).log().expand(1, 3), x[:-1]]), s)},
        lambda s, x, y: {"x": walk(s, x), "y": normal(y, x + (s - 1).log(), s)},
        lambda s, x, y: {"x": correlated(s, x, (s - 1).log().expand(3))},
    ],
)
def test_a_point_at_which_a_location_is_undefined_stays_ruled_out(terms):
    check_on_and_off(terms, random_points(4, 3))


KEPT = torch.tensor([True, False, True, True])[:, None].expand(4, 3)


@pytest.mark.parametrize(
    ("filler", "terms"),
    [
        (1e20, lambda s, x, y: {"x": walk(s, x), "y": normal(y, x, s).where(KEPT, 0)}),
        (1e20, lambda s, x, y: {"x": walk(s, x), "y": torch.where(y > 1e9, 0, normal(y, x, s))}),
        (1e20, lambda s, x, y: {"x": walk(s, x), "y": normal(y, x, s).sum(1).where(KEPT[:, 0], 0)}),
        (1e20, lambda s, x, y: {"x": walk(s, x), "y": d.StudentT(3, x, s).log_prob(y) * (y < 1e9)}),
        (
            1e20,
            lambda s, x, y: {
                "x": normal(x[1:], x[:-1] + y[1:], s).where(KEPT[1:], 0),
                "y": normal(y.sin(), x, s),
            },
        ),
        (1e20, lambda s, x, y: {"x": normal(x, torch.cat([y[1:2], x[:-1]]), s).where(KEPT.roll(-1, 0), 0)}),
        (math.nan, lambda s, x, y: {"x": correlated(s, x, y).where(KEPT[:, 0], 0)}),
        (0, lambda s, x, y: {"x": normal(x[1:], x[:-1], s * y[1:]).where(KEPT[1:], 0)}),
    ],
)
def test_what_the_data_hold_at_masked_elements_does_not_matter(filler, terms):
    check_on_and_off(terms, (1 + random_points(4, 3).abs()).where(KEPT, filler))


@pytest.mark.parametrize(
    ("at_joins", "is_a_step"),
    [(lambda s, x: normal(x[1:], 0, torch.ones(())), False), (lambda s, x: -(x.diff(dim=0) / s).abs(), True)],
)
def test_a_walk_starts_again_only_where_the_model_has_no_step(at_joins, is_a_step):
    def log_prob(s, x):
        return {"x": walk(s, x).where(KEPT[1:], at_joins(s, x))}

    change = Standardization.of(density_of(mx.Model(log_prob, {"s": mx.positive(), "x": mx.real(4, 3)})))
    points = random_points(2, 13)
    (effects,) = change.effects(points)
    torch.testing.assert_close(effects.prior_locations[:, 3:6], points[:, 1:4] * is_a_step)
    torch.testing.assert_close(effects.prior_locations[:, 6:], points[:, 4:10])


@pytest.mark.parametrize("mean", [1e12, pytest.param(1e-12, marks=pytest.mark.long)])
def test_float32_finds_the_peak_of_a_gamma_prior_in_any_units(real_device, mean):
    def log_prob(s, x):
        return {"x": d.Gamma(s**-2, s**-2 / mean).log_prob(x)}

    change = Standardization.of(density_of(mx.Model(log_prob, {"s": mx.positive(), "x": mx.positive(3)})))
    inner = random_points(4, 4).to(real_device)
    inner[:, 0] = -7
    density = inner_density(change, real_device, torch.float32)
    density.tune(change.non_centred().to(real_device))
    rest = density.evaluate(inner)[0] + inner[:, 1:].square().sum(1) / 2
    torch.testing.assert_close(
        rest.cpu(), torch.full((4,), -7 - 1.5 * math.log(2 * math.pi)), rtol=0, atol=0.01, check_dtype=False
    )
