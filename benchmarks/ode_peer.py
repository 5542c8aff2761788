"""One chain of CmdStan or of NumPyro on a model of ode_models.py, for a given time, with no warm-up."""

import contextlib
import io
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import cmdstan
from benchmarks.ode_models import MODELS, simulate

PROGRAMS = Path(__file__).with_name("stan")


class Tuned(NamedTuple):
    """What a warm-up would have found."""

    layout: dict[str, tuple[int, ...]]
    position: np.ndarray
    variances: np.ndarray
    step_size: float

    def named(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.layout.values()])
        parts = zip(self.layout.items(), np.split(flat, ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}


class Chain(NamedTuple):
    draws: np.ndarray  # (draws, dim)
    seconds: float
    gradients: int
    acceptance: float


def build_stan(cmdstan_folder: Path, folder: Path) -> None:
    for name in MODELS:
        cmdstan.build(cmdstan_folder, PROGRAMS / f"{name}.stan", folder, cmdstan.QUICKEST)


def run_cmdstan(name: str, tuned: Tuned, seconds: float, folder: Path) -> Chain:
    data = simulate(name)
    files = {
        "data": data | {"T": len(data["times"]), "S": len(data.get("doses", ()))},
        "init": tuned.named(tuned.position),
        "metric": {"inv_metric": tuned.variances},
    }
    with tempfile.TemporaryDirectory() as work:
        for kind, content in files.items():
            Path(work, f"{kind}.json").write_text(json.dumps(content, default=np.ndarray.tolist))
        arguments = (
            "sample num_warmup=0 num_samples=100000000 adapt engaged=0 algorithm=hmc metric_file=metric.json "
            f"stepsize={tuned.step_size} data file=data.json init=init.json random seed=1 output refresh=0"
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            cmdstan.run(folder / name, arguments, Path(work), seconds)
        whole_lines = Path(work, "output.csv").read_text().rpartition("\n")[0]
    table = pd.read_csv(io.StringIO(whole_lines), comment="#")
    columns = [
        ".".join([variable, *(str(k + 1) for k in at)])
        for variable, shape in tuned.layout.items()
        for at in np.ndindex(shape)
    ]
    return Chain(
        table[columns].to_numpy(), seconds, table["n_leapfrog__"].sum(), table["accept_stat__"].mean()
    )


def run_numpyro(name: str, tuned: Tuned, seconds: float) -> Chain:
    """In a process of its own, on one core."""
    flags = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1", "OMP_NUM_THREADS": "1"}
    flags["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    given, command = pickle.dumps((name, tuple(tuned), seconds)), [sys.executable, "-m", __name__]
    done = subprocess.run(command, input=given, env=os.environ | flags, stdout=subprocess.PIPE, check=True)
    return Chain(*pickle.loads(done.stdout))


def _numpyro_chain(name: str, tuned: Tuned, seconds: float) -> Chain:
    import jax
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import potential_energy

    data = simulate(name)

    def energy(position):
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in tuned.layout.values()])
        parts = zip(tuned.layout.items(), jax.numpy.split(position, ends[:-1]), strict=True)
        return potential_energy(MODELS[name], (), data, {key: x.reshape(shape) for (key, shape), x in parts})

    start, transition = hmc(energy, algo="NUTS")
    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "rng_key": jax.random.key(1)}
    state = jax.jit(
        lambda x: start(x, 0, step_size=tuned.step_size, inverse_mass_matrix=tuned.variances, **fixed)
    )(tuned.position)
    advance, rows = jax.jit(transition).lower(state).compile(), []
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        state = advance(state)
        rows.append((np.asarray(state.z), int(state.num_steps), float(state.accept_prob)))
    draws, steps, acceptances = zip(*rows, strict=True)
    return Chain(np.stack(draws), elapsed, sum(steps), float(np.mean(acceptances)))


if __name__ == "__main__":
    model, settings, budget = pickle.load(sys.stdin.buffer)
    pickle.dump(tuple(_numpyro_chain(model, Tuned(*settings), budget)), sys.stdout.buffer)
