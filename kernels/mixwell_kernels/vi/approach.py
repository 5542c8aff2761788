"""A fit's first step: a rough mean-field climb, run by the device alone (see approach.cu).

Far from the optimum, the Hessian of many coordinates costs much and says little. This covers that
distance with a few draws and no matrices.
"""

import numpy as np

from mixwell_kernels.runtime import Program
from mixwell_kernels.vi.evaluator import Evaluator
from mixwell_kernels.vi.family import Approximation
from mixwell_kernels.vi.objective import matched_noise

_LEAST_DIM = 17  # below it, Newton's steps are as cheap, and fewer
_DRAWS = 64
_MEMORY = 8
_TRIALS = 96
_QUEUED_TRIALS = 8  # on a GPU, between looks at whether it is done
_TOLERANCE = 5e-4  # nats for each coordinate
_CONTROL = 8  # doubles
_THREADS = {True: 256, False: 1}


def program(gpu: bool) -> Program:
    return Program.of("vi/approach.cu", THREADS=_THREADS[gpu], PAIRS=_DRAWS // 2, MEMORY=_MEMORY)


def is_worth_it(evaluator: Evaluator, q: Approximation) -> bool:
    fused = evaluator.density.path == "fused"
    return fused and len(q.logits) == 1 and evaluator.dim >= _LEAST_DIM and evaluator.rows >= _DRAWS


def approach(evaluator: Evaluator, q: Approximation, random: np.random.Generator) -> Approximation:
    """From a Gaussian without correlations, to another."""
    density, dim, backend = evaluator.density, evaluator.dim, evaluator.density.backend
    sizes = [_CONTROL, (4 + 2 * _MEMORY) * 2 * dim, _DRAWS // 2 * dim]
    host = np.zeros(sum(sizes))
    best = slice(_CONTROL, _CONTROL + 2 * dim)
    host[best] = np.concatenate([q.means, np.log(q.diagonals(q.scales))], None)
    host[-sizes[-1] :] = matched_noise(random, _DRAWS, dim).ravel()
    state = evaluator.to_device(host)
    control, vectors, noise = state.split_with_sizes(sizes)
    workspace = state.new_empty((2 * dim + 1) * _DRAWS)
    points, slopes, values = workspace.split_with_sizes([_DRAWS * dim, _DRAWS * dim, _DRAWS])
    points, slopes = points.view(_DRAWS, dim), slopes.view(_DRAWS, dim)
    decide = backend.kernel(program(backend.gpu), "approach").bind(
        1, _THREADS[backend.gpu], control=control, vectors=vectors, noise=noise,
        points=points, values=values, slopes=slopes, dim=dim, tolerance=_TOLERANCE * dim,
    )  # fmt: skip
    queued = min(_QUEUED_TRIALS, evaluator.rows // _DRAWS) if backend.gpu else 1
    decide()
    for _ in range(_TRIALS // queued):
        evaluator.check_cancelled()
        for _ in range(queued):
            density.evaluate_into(points, values, slopes)
            decide()
        if (found := state[: best.stop].cpu().numpy())[0]:
            break
    means, log_deviations = found[best].reshape(2, dim)
    return Approximation.around(means.copy(), np.exp(log_deviations), q.dense)
