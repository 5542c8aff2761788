"""A graph is ready with no compile, and its probe comes later from the model as it was when traced."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mixwell as mx
from mixwell.modeling.targets import encode_target, encode_target_without_probe
from tests.densities import InlineSender, message_of

numpyro, jax = pytest.importorskip("numpyro"), pytest.importorskip("jax")
jnp, dist, sample = jax.numpy, numpyro.distributions, numpyro.sample
SEND = InlineSender()
CHECKS_IN_LOOPS = pytest.mark.skipif(
    numpyro.__version__.startswith("0.21"), reason="0.21 makes no such check"
)


@pytest.fixture
def compiles():
    seen = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def grouped(y):
    root = sample("root", dist.LKJCholesky(3, 2.0))
    with numpyro.plate("group", 4):
        effects = sample("effects", dist.MultivariateNormal(jnp.zeros(3), scale_tril=root))
    mean = effects[jnp.arange(len(y)) % 4] @ sample("mix", dist.Dirichlet(jnp.ones(3)))
    sample("y", dist.NegativeBinomial2(jnp.exp(mean), sample("shape", dist.Gamma(2, 1))), obs=jnp.round(y))


def correlated(y):
    x = jnp.linspace(0, 1, len(y))
    cov = jnp.exp(-(((x[:, None] - x) / sample("length", dist.LogNormal())) ** 2)) + jnp.eye(len(y))
    sample("y", dist.MultivariateNormal(jnp.linalg.solve(cov, x), cov), obs=y)


def looped(y):
    from numpyro.contrib.control_flow import scan

    scale = sample("scale", dist.HalfNormal())

    def step(level, value):
        level = sample("level", dist.Normal(level, scale))
        return level, sample("y", dist.Normal(level), obs=value)

    scan(step, 0.0, y)


@pytest.mark.parametrize("model", [grouped, correlated, looped])
def test_only_the_probe_is_compiled(model, compiles):
    target = mx.from_numpyro(model, y := np.arange(9.0))
    message, pending = encode_target_without_probe("target", target, SEND)
    assert not compiles and not message.graph.HasField("probe")
    np.testing.assert_array_equal(target._labels().observed["y"], y)
    probe = pending(SEND)
    assert len({details["fun_name"] for details in compiles}) == 1  # XLA may refuse the first options
    compiles.clear()
    assert encode_target("target", target, SEND).graph.probe == probe and not compiles


def test_a_target_with_no_probe_has_none_pending():
    assert encode_target_without_probe("target", mx.Gaussian([0.0]), SEND)[1] is None


def plain(x, calls):
    return lambda slope: slope * x


def jitted(x, calls):
    return jax.jit(lambda slope: slope * x)


def with_own_gradient(x, calls):
    function = jax.custom_jvp(lambda slope: slope * x)
    function.defjvps(lambda change, *_: calls.append("gradient") or change * x)
    return function


def with_callback(x, calls):
    fetch = lambda: calls.append("callback") or x.astype("float32")  # noqa: E731
    return lambda slope: slope * jax.pure_callback(fetch, jax.ShapeDtypeStruct(x.shape, "float32"))


@pytest.mark.parametrize("predictor", [plain, jitted, with_own_gradient, with_callback])
def test_a_numpyro_probe_runs_no_user_code_and_ignores_later_changes(predictor):
    def target_of(x, y):
        def model():
            calls.append("model")
            sample("y", dist.Normal(predictor(x, calls)(sample("slope", dist.Normal()))), obs=y)

        return mx.from_numpyro(model)

    calls, x, y = [], np.arange(5.0), np.ones(5)
    wanted = message_of(target_of(x.copy(), y.copy())).graph.probe
    _, pending = encode_target_without_probe("target", target_of(x, y), SEND)
    x[:], y[:], calls[:] = 7, 8, []
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(pending, SEND).result() == wanted
    assert not calls


def test_a_pymc_probe_ignores_later_changes():
    pm = pytest.importorskip("pymc")
    x = np.arange(5.0)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("slope") * x, observed=pm.Data("data", np.ones(5)))
    wanted = message_of(mx.from_pymc(model)).graph.probe
    _, pending = encode_target_without_probe("target", mx.from_pymc(model), SEND)
    x[:] = 7
    pm.set_data({"data": np.zeros(5)}, model)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(pending, SEND).result() == wanted


def test_an_ill_conditioned_factor_of_data_passes_the_probe(mw):
    def model():
        x = jnp.linspace(0, 1, 40)
        cov = jnp.exp(-((x[:, None] - x) ** 2)) + 1e-12 * jnp.eye(40)
        sample("y", dist.Normal(jnp.linalg.solve(cov, jnp.cos(40 * x)) * sample("x", dist.Normal())), obs=x)

    assert np.isfinite(mw.log_density(mx.from_numpyro(model), [0.1])[0])


def checked(fn, *args):
    return lambda: sample("y", fn(*args, validate_args=True), obs=sample("x", dist.Normal()))


def negative_at_every_point():
    sample("y", dist.Normal(0, -jnp.exp(sample("x", dist.Normal())), validate_args=True), obs=1.0)


def negative_in_a_loop():
    scale = -jnp.exp(sample("x", dist.Normal()))
    step = lambda total, y: (total + dist.Normal(0, scale, validate_args=True).log_prob(y), None)  # noqa: E731
    numpyro.factor("y", jax.lax.scan(step, 0.0, np.ones(3))[0])


def negatively_scaled():
    with numpyro.handlers.scale(scale=-jnp.ones(())):
        sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (checked(dist.Normal, 0, -1.0), "Normal distribution got invalid scale"),
        (checked(dist.Normal, np.array([0, np.nan]), 1), "Normal distribution got invalid loc"),
        (negative_at_every_point, "Normal distribution got invalid scale"),
        pytest.param(negative_in_a_loop, "Normal distribution got invalid scale", marks=CHECKS_IN_LOOPS),
        (negatively_scaled, "'scale' argument should be positive"),
        (
            lambda: sample("y", dist.Normal(sample("x", dist.Normal())), obs=np.array([0, np.nan])),
            r"y\[1\] is NaN",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_bad_arguments_and_data_are_refused_at_once(model, message):
    with pytest.raises(mx.ModelError, match=message):
        mx.from_numpyro(model)


def test_a_bad_first_point_is_replaced_with_no_compile(compiles):
    def model():
        sample("y", dist.Normal(0, 0.2 - sample("x", dist.Normal()), validate_args=True), obs=1.0)

    assert list(mx.from_numpyro(model).layout) == ["x"] and not compiles
    with pytest.raises(ValueError, match="invalid scale"):
        dist.Normal(0, -1.0, validate_args=True)
