"""The NumPy evaluator against JAX's own evaluation, on every primitive that it has a rule for."""

import numpy as np
import pytest

jax, _ = pytest.importorskip("jax"), pytest.importorskip("numpyro")

from mixwell.frontends.numpyro import equations  # noqa: E402
from mixwell.frontends.numpyro.evaluate import evaluate_jaxpr  # noqa: E402
from mixwell.frontends.numpyro.numpy_rules import NUMPY_RULES  # noqa: E402

jnp, lax = jax.numpy, jax.lax
INF, NAN = np.inf, np.nan
REALS = np.array([-INF, -7.3, -2.5, -2, -1, -0.5, -0.0, 0, 0.3, 0.5, 1, 1.5, 2.5, 30.2, INF, NAN])
INTEGERS = np.array([-(2**31), -7, -3, -1, 0, 1, 2, 5, 2**31 - 1])
BLOCK = np.random.default_rng(0).normal(size=(3, 4, 4)) * 5
ROWS = np.array([2, 0, 2, 1])
UNARY = "neg abs sign square stop_gradient".split()  # noqa: SIM905
BINARY = "add sub mul max min lt le gt ge eq ne".split()  # noqa: SIM905
REAL_UNARY = """sqrt rsqrt cbrt exp exp2 expm1 log log1p floor ceil sin cos tan sinh cosh tanh asin acos atan
    asinh acosh atanh is_finite logistic erf erfc erf_inv lgamma bessel_i0e bessel_i1e
    """.split()  # noqa: SIM905


def pairs(x):
    return jnp.broadcast_arrays(x[:, None], x)


def any_numbers(x):
    return [
        *(getattr(lax, name)(x) for name in UNARY),
        *(getattr(lax, name)(*pairs(x)) for name in BINARY),
        *(x**3, x**0, lax.clamp(x[2], x, x[-3]), x.astype(bool), x.astype("float32"), x.astype("float64")),
        *(x.max(), x.min(), x.argmax(), x.argmin(), lax.cummax(x), lax.cummin(x, reverse=True)),
        *(x.sum(), x.prod(), lax.sort(x[::-1]), jnp.argsort(x[::-1])),
    ]


def reals(x):
    return [
        *(getattr(lax, name)(x) for name in REAL_UNARY),
        *(function(*pairs(x)) for function in (lax.div, lax.rem, lax.pow, lax.atan2)),
        *(lax.round(x), jnp.round(x), x**-2, lax.pow(x, jnp.arange(len(x)) - 3), x[1:-2].astype("int32")),
        lax.digamma(jnp.where(x == 0, 4, x)),
        lax.nextafter(x[1:5], x[-3]),
        jax.vmap(jax.grad(lambda y: jnp.tanh(y) + jnp.arcsin(y) + y))(x[5:10]),
    ]


def integers(x):
    a, b = pairs(x)
    divisor = jnp.where(b == 0, 4, b)
    return [lax.div(a, divisor), lax.rem(a, divisor), a // divisor, a % divisor, a & b, a | b, a ^ b, ~x]


def layout(x):
    return [
        *(x.T, x.reshape(6, 8), lax.reshape(x, (48,), (2, 0, 1)), x[1], x[::2, 1:, ::3], x[::-1], x.copy()),
        *(jnp.concatenate([x, x], 1), jnp.stack([x, x], 1), jnp.tile(x, (2, 1, 2)), jax.device_put(x)),
        *(
            *jnp.split(x, [1], 2),
            *jnp.unstack(x),
            lax.pad(x, x[0, 0, 0], [(1, -1, 0), (0, 2, 1), (-1, 0, 2)]),
        ),
        *(lax.select_n(ROWS, x[0, 0], x[1, 0], x[2, 0]), jnp.tril(x), jnp.diagonal(x[0]), jnp.diag(x[0, 0])),
        *(x.sum((0, 2)), (x > 0).all(1), (x > 0).any(), x.cumsum(1), lax.cumprod(x, 2, reverse=True)),
        *(x @ x[0], jnp.einsum("bij,bki->kbj", x, x), x[0, 0] @ x[0, 1], x[:, :0].sum(1)),
        *lax.sort([x > 0, x, -x], 1, num_keys=2),
    ]


def indexing(x):
    beyond = np.array([0, 7, 1])
    return [
        *(
            x[ROWS],
            x[ROWS, :, ROWS],
            jnp.take_along_axis(x, jnp.argsort(x), 2),
            x.at[beyond].get(mode="clip"),
        ),
        *(lax.dynamic_slice(x, (1, 9, 0), (2, 2, 3)), lax.dynamic_update_slice(x, x[:2, :2, :1], (5, 1, 2))),
        *(getattr(x.at[:, ROWS], name)(x) for name in ("add", "subtract", "multiply", "max", "min")),
        *(x.at[beyond].set(-x), x.at[beyond].add(x, mode="clip"), x.at[1, 1:3].set(0)),
        *(jnp.tril_indices(4, -1), jax.vmap(lambda rows, at: rows.at[at].add(1))(x, beyond)),
    ]


def matrices(x):
    positive = x @ x.mT + 50 * jnp.eye(4, dtype=x.dtype)
    settings = [
        dict(zip(("left_side", "lower", "transpose_a", "unit_diagonal"), map(bool, flags), strict=True))
        for flags in np.ndindex(2, 2, 2, 2)
    ]
    return [
        *(jnp.linalg.cholesky(positive), jnp.linalg.eigvalsh(positive), *lax.linalg.lu(x[:, :3])),
        *(jnp.linalg.solve(x, positive), jnp.linalg.inv(positive), *jnp.linalg.slogdet(x)),
        *(lax.linalg.triangular_solve(x + positive, x, **flags) for flags in settings),
    ]


def control(x):
    def step(state, row):
        total, previous, count = state
        return (total + previous, row, count + 1), (total * count, row[0])

    return [
        lax.scan(step, (x[0], x[1], 0), x, reverse=True),
        lax.scan(step, (x[0], x[1], 0), x)[0][0],
        lax.scan(step, (x[0], x[1], 0), x[:0]),
        lax.switch(ROWS[0], [jnp.negative, jnp.abs, jnp.square], x),
        jax.checkpoint(jax.nn.relu)(x),
    ]


def left_to_jax(x):
    whole = x.astype(int)
    return [
        *(lax.div(whole, 0 * whole), lax.rem(whole, 0 * whole), (x * 1e30).astype("int32")),
        *(jnp.take(x, ROWS + 2, 0), x[ROWS + 2], jnp.linalg.cholesky(-x @ x.mT), jnp.linalg.eigh(x)[1]),
        *(
            jax.random.normal(jax.random.key(0), (3,)),
            jnp.fft.fft(x).real,
            x.astype("bfloat16").astype(x.dtype),
        ),
        lax.digamma(0 * x),
        lax.fori_loop(0, 50_000, lambda _, total: total + 1, x),
    ]


FLOATS, WHOLE = ["float64", "float32"], ["int64", "int32"]
CASES = [
    (function, values.astype(dtype))
    for function, values, dtypes in [
        (any_numbers, REALS, FLOATS),
        (any_numbers, INTEGERS, WHOLE),
        (reals, REALS, FLOATS),
        (integers, INTEGERS, [*WHOLE, "uint8"]),
        (layout, BLOCK, [*FLOATS, "int32"]),
        (indexing, BLOCK, [*FLOATS, "int32"]),
        (matrices, BLOCK, FLOATS),
        (control, BLOCK, ["float64", "int32"]),
    ]
    for dtype in dtypes
]


@pytest.fixture(autouse=True)
def _in_64_bits():
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        yield


def assert_matches_jax(function, x):
    ours = evaluate_jaxpr(jax.make_jaxpr(function)(x), [x])
    tolerance = 1e-5 if x.dtype == "float32" else 1e-12
    for place, (got, wanted) in enumerate(zip(ours, jax.tree.leaves(jax.jit(function)(x)), strict=True)):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"output {place}"
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=f"output {place}")
        else:
            np.testing.assert_array_equal(got, wanted, f"output {place}")


@pytest.mark.parametrize(("function", "x"), CASES, ids=[f"{f.__name__}-{x.dtype}" for f, x in CASES])
def test_numpy_alone_gives_jax_s_results(function, x, monkeypatch):
    monkeypatch.setattr(equations, "bind", lambda equation, *_: pytest.fail(f"JAX ran {equation}"))
    assert_matches_jax(function, x)


def test_jax_computes_what_numpy_would_not_match():
    assert_matches_jax(left_to_jax, BLOCK)


def test_every_rule_has_a_case():
    jaxprs = [jax.make_jaxpr(function)(x).jaxpr for function, x in CASES]
    seen = {equation.primitive.name for jaxpr in jaxprs for equation in equations.nested(jaxpr.eqns)}
    absent = {"one_minus_square"} if jax.__version_info__ < (0, 11) else set()
    assert set(NUMPY_RULES) - seen == absent
