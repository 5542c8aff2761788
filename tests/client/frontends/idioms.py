"""Expressions of a vector v (5), a matrix m (3, 4) and a scalar s, as each library's users write them."""

import numpy as np

ROWS, COLUMNS = np.array([2, 0, 0, 1, 2, 2]), np.array([3, 3, 1, 0, 2, 1])
MASK = np.array([True, False, True, True, False])
SERIES = np.sin(np.arange(9.0))


def square(x, m):
    return m[:, :3] + 4 * x.eye(3)


def covariance(x, m):
    return m @ m.T + x.eye(3)


def spectral(x, values, vectors):
    """Whatever the signs of the eigenvectors."""
    return (vectors * x.log(values)) @ vectors.T + vectors**2


def joined(x, *results):
    return x.concatenate([result.ravel() for result in results])


# `x` is jax.numpy or pytensor.tensor.
SHARED = {
    "strides": lambda x, v, m, s: v[::-2] * m[1:, ::3].sum(),
    "rows": lambda x, v, m, s: m[ROWS] + v[-1],
    "pairs": lambda x, v, m, s: m[ROWS, COLUMNS],
    "outer index": lambda x, v, m, s: m[ROWS[:, None], COLUMNS[:2]][None, ..., 1],
    "split index": lambda x, v, m, s: (m[:, None] * v[:, None])[ROWS, 1:, COLUMNS],
    "negative index": lambda x, v, m, s: v[ROWS - 3],
    "mask": lambda x, v, m, s: v[MASK],
    "layout": lambda x, v, m, s: x.concatenate([m.T.reshape((2, 6)), x.stack([v[:2], v[3:]], 1)], 1),
    "repeats": lambda x, v, m, s: x.repeat(v, 2) + x.tile(v, 2) + x.roll(x.concatenate([v, v]), 3),
    "diagonals": lambda x, v, m, s: x.diag(v[:3]) @ x.tril(m) + x.diagonal(m, 1)[:, None],
    "padding": lambda x, v, m, s: x.pad(m, ((1, 0), (0, 2))),
    "products": lambda x, v, m, s: x.einsum("ij,kj,k->i", m, m, v[:3]) + x.outer(v[:3], v).sum(1),
    "kron": lambda x, v, m, s: x.kron(m[:2, :2], m) if hasattr(x, "kron") else x.linalg.kron(m[:2, :2], m),
    "reductions": lambda x, v, m, s: m.max(0) * m.min() + m.prod(0) + m.mean(0) * v.std() + m.prod(),
    "running": lambda x, v, m, s: x.cumsum(m, 0) + x.cumprod(m, 1) + x.diff(v),
    "long product": lambda x, v, m, s: x.cumprod(1 + 0.1 * x.concatenate([m.ravel(), v, v])),
    "powers": lambda x, v, m, s: v**3 + v**5 / 9 + 2.1**v + x.abs(v) ** 1.7 + (v**2 + 1) ** -2,
    "choices": lambda x, v, m, s: x.where((v > 0) & ~(v > s) | (s < -1), v, -2 * v) + x.clip(v, -0.3, 0.4),
    "circular": lambda x, v, m, s: (
        x.arctan2(v, s) + x.arcsin(x.tanh(v) / 2) + x.arccosh(2 + v**2) + x.tan(v / 4)
    ),
    "rounding": lambda x, v, m, s: v * (x.round(3 * v) + x.ceil(v) + (3 * v) // 0.7) + v % 0.6,
    "whole numbers": lambda x, v, m, s: s * ((n := 49 * x.argsort(v) - 98) // 49 + n % 49 + n // -5 + n % 3),
    "sorted": lambda x, v, m, s: x.sort(m, axis=0)[0] * v[x.argsort(v)][1:],
    "largest": lambda x, v, m, s: m[x.argmax(v[:3])] + v[x.argmin(v)],
    "solve": lambda x, v, m, s: x.linalg.solve(square(x, m), m) + x.linalg.inv(square(x, m)) @ m,
    "determinant": lambda x, v, m, s: x.linalg.det(square(x, m)) / 50 + x.linalg.slogdet(-square(x, m))[1],
    "factor": lambda x, v, m, s: x.linalg.cholesky(covariance(x, m)) @ v[:3] / x.linalg.norm(v),
    "eigenvectors": lambda x, v, m, s: spectral(x, *x.linalg.eigh(covariance(x, m))),
}


def in_jax():
    import jax
    from jax import lax
    from jax.scipy import linalg, special

    def seasons(x, v, m, s):
        def step(levels, t):
            return levels.at[t % 4].set(0.5 * x.tanh(levels[(t + 1) % 4]) + s), levels[t % 4]

        return lax.scan(step, m[0], x.arange(9))[1]

    def lagged(x, v, m, s):
        def step(state, y):
            earlier, last, count = state
            return (last, x.tanh(s * last + v[count % 5] * earlier + y), count + 1), last * y

        (_, last, _), outputs = lax.scan(step, (v[0], 0.5, 0), SERIES, reverse=True)
        return outputs + last

    return SHARED | {
        "updates": lambda x, v, m, s: m.at[1].set(v[:4]).at[ROWS, COLUMNS].add(s).at[:, 2].set(0.0),
        "scattered": lambda x, v, m, s: x.zeros((3, 3)).at[x.tril_indices(3, -1)].set(v[:3]),
        "segments": lambda x, v, m, s: jax.ops.segment_sum(m[ROWS], COLUMNS, 5),
        "along": lambda x, v, m, s: x.take_along_axis(m, COLUMNS.reshape(3, 2), 1),
        "clipped": lambda x, v, m, s: x.take(v, ROWS * 4, mode="clip"),
        "mapped": lambda x, v, m, s: jax.vmap(x.logaddexp, (0, None))(v[:4], m[0]),
        "mapped solve": lambda x, v, m, s: jax.vmap(lambda b: x.linalg.solve(square(x, m), b))(m[:, :3]),
        "network": lambda x, v, m, s: jax.nn.softmax(jax.nn.gelu(m)) + jax.nn.log_sigmoid(jax.nn.relu(m) - 9),
        "special": lambda x, v, m, s: (
            special.erfinv(x.tanh(v) / 2) + special.i0(v) + special.xlogy(v, 1 + s**2)
        ),
        "from bits": lambda x, v, m, s: (
            special.ndtr(v) * special.gamma(1 + v**2) + x.log2(1 + v**2) * x.sinc(v)
        ),
        "beta function": lambda x, v, m, s: joined(
            x,
            special.betaln(1 + v[:4] ** 2, 1 + x.outer(m[0], m[1]) ** 2),
            jax.vmap(special.betaln)(1 + v[:4] ** 2, 1 + x.outer(m[0], m[1]) ** 2),
        ),
        "triangular": lambda x, v, m, s: (
            linalg.solve_triangular(square(x, m), m, trans="T")
            + linalg.cho_solve(linalg.cho_factor(covariance(x, m)), m)
            + linalg.solve(covariance(x, m), m, assume_a="pos")
        ),
        "convolution": lambda x, v, m, s: x.convolve(SERIES, v, "same") + x.convolve(v, v),
        "interpolation": lambda x, v, m, s: x.interp(v, x.linspace(-1, 1, 9), SERIES * s),
        "searched": lambda x, v, m, s: (
            s * (x.searchsorted(x.sort(v), m, "right") + x.digitize(m, x.arange(3.0)))
        ),
        "searched rows": lambda x, v, m, s: s * jax.vmap(x.searchsorted)(x.sort(m), v[:3]),
        "interpolated data": lambda x, v, m, s: s * x.interp(SERIES, x.linspace(-1, 1, 9), SERIES),
        "upper eigenvalues": lambda x, v, m, s: x.linalg.eigh(covariance(x, m), "U", symmetrize_input=False)[
            0
        ],
        "qr": lambda x, v, m, s: joined(x, *x.linalg.qr(m.T), x.linalg.qr(square(x, m), "r")),
        "exponential": lambda x, v, m, s: jax.vmap(lambda t: linalg.expm(t * m[:, 1:] / 3))(v),
        "branches": lambda x, v, m, s: lax.cond(s > 0, lambda: x.sqrt(s) * v, lambda: -v),
        "counted": lambda x, v, m, s: lax.fori_loop(0, 4, lambda i, a: x.sin(a) + v[i], s),
        "halted": lambda x, v, m, s: v * lax.stop_gradient(s),
        "seasons": seasons,
        "lagged": lagged,
    }


def in_pytensor():
    import pymc as pm
    import pytensor
    import pytensor.sparse
    import scipy.sparse
    from pytensor.ifelse import ifelse
    from pytensor.tensor.signal import convolve1d

    def scan(*args, **kwargs):
        return pytensor.scan(*args, **kwargs, return_updates=False)

    def tapped(x, v, m, s):
        states, doubled = scan(
            lambda y, before, third, last, s: (x.tanh(s * last - third + y * before), 2 * last),
            sequences={"input": x.as_tensor(SERIES), "taps": [0, -1]},
            outputs_info=[{"initial": v[:3], "taps": [-3, -1]}, None],
            non_sequences=s,
        )
        return states + doubled

    def counted(x, v, m, s):
        return scan(lambda t, a, v: x.sin(a) + v[t], x.arange(4), m[0], v, go_backwards=True)[-1]

    sparse = scipy.sparse.csr_matrix(np.tri(4, 5, 1) * MASK)
    return SHARED | {
        "updates": lambda x, v, m, s: m[1].set(v[:4])[ROWS, COLUMNS].inc(s)[:, 2].set(0.0),
        "scattered": lambda x, v, m, s: pm.expand_packed_triangular(3, m[:2, :3].ravel()),
        "segments": lambda x, v, m, s: x.zeros((5, 4))[COLUMNS].inc(m[ROWS]),
        "filled by mask": lambda x, v, m, s: m[v[:3] > 0].set(s) + m[m > s].inc(2.0),
        "filled": lambda x, v, m, s: x.fill_diagonal(m, s),
        "blocks": lambda x, v, m, s: x.linalg.block_diag(m, v[None]),
        "batches": lambda x, v, m, s: x.linalg.cholesky(v[:2, None, None] ** 2 + covariance(x, m)) @ m,
        "network": lambda x, v, m, s: pm.math.softmax(m, -1) + pm.math.logaddexp(m, s) + pm.math.invprobit(m),
        "special": lambda x, v, m, s: pm.math.probit(x.sigmoid(v)) + x.i0(v) + pm.math.log1mexp(-x.exp(v)),
        "triangular": lambda x, v, m, s: (
            x.linalg.solve_triangular(square(x, m), m, trans=1)
            + x.linalg.cholesky(covariance(x, m), lower=False) @ m
            + x.linalg.solve(covariance(x, m), m, assume_a="pos")
        ),
        "convolution": lambda x, v, m, s: convolve1d(SERIES, v, "valid") + convolve1d(v[:3], m[:, :3]),
        "interpolation": lambda x, v, m, s: x.interp(v, np.linspace(-1, 1, 9), SERIES * s),
        "branches": lambda x, v, m, s: ifelse(s > 0, s * v, -v),
        "generalized eigenvalues": lambda x, v, m, s: x.linalg.eigvalsh(
            m[:, :3], covariance(x, m), lower=False
        ),
        "qr": lambda x, v, m, s: joined(
            x, *x.linalg.qr(m.T, "economic"), *x.linalg.qr(m), x.linalg.qr(square(x, m), "r")
        ),
        "exponential": lambda x, v, m, s: x.linalg.expm(v[:2, None, None] * m[:, :3] / 2),
        "lyapunov": lambda x, v, m, s: joined(
            x,
            x.linalg.solve_discrete_lyapunov(m[:, :3] / 5, covariance(x, m)),
            x.linalg.solve_discrete_lyapunov(square(x, m), m[:, 1:]),
            x.linalg.solve_discrete_lyapunov(m[:, 1:] / 5, x.eye(3), method="direct"),
        ),
        "sylvester": lambda x, v, m, s: joined(
            x,
            x.linalg.solve_continuous_lyapunov(square(x, m), covariance(x, m)),
            x.linalg.solve_sylvester(square(x, m), v[:4].reshape((2, 2)) + 3 * x.eye(2), m[:, :2]),
        ),
        "sparse": lambda x, v, m, s: pytensor.sparse.dot(pytensor.sparse.as_sparse(sparse), v[:, None]),
        "halted": lambda x, v, m, s: v * pytensor.gradient.disconnected_grad(s),
        "tapped": tapped,
        "counted": counted,
    }
