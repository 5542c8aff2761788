"""What Ray costs: two workers on this machine's CPUs against one server with two threads."""

import time
import warnings
from collections.abc import Callable

import numpy as np

import mixwell as mx
from tests.server.cluster.local import ADDRESS, isolated_cluster


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(4):  # the first compiles
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def clusters(random: np.random.Generator, rows: int, dim: int, count: int) -> np.ndarray:
    centres = 3 * random.normal(size=(count, dim))
    return (centres[random.integers(count, size=rows)] + random.normal(size=(rows, dim))).astype("f4")


def measure(mw: mx.Connection) -> dict[str, float]:
    random = np.random.default_rng(0)

    def iteration(rows: int, dim: int, count: int, extra: int) -> float:
        x = clusters(random, rows, dim, count)
        init, held = (
            mx.Mixture(np.full(count, 1 / count), x[:count], np.ones((count, dim)), "diag"),
            mw.upload(x),
        )
        short, long = (
            seconds(lambda n=n: mw.fit_gmm(held, init=init, max_iter=n, tol=0)) for n in (1, 1 + extra)
        )
        return (long - short) / extra

    tables = [clusters(random, 2048, 8, 5) for _ in range(512)]
    return {
        "an iteration, N 1,000, D 2, K 2": iteration(1000, 2, 2, 200),
        "an iteration, N 2M, D 16, K 32, diagonal": iteration(2_000_000, 16, 32, 10),
        "a job of 512 fits, N 2,048, D 8, K 5": seconds(
            lambda: mw.submit_gmm_batch(tables, 5, n_init=1, seed=0).result()
        ),
    }


def main() -> None:
    warnings.simplefilter("ignore")  # runs of a fixed length do not converge
    with isolated_cluster() as cluster:
        cluster.env.pop("OMP_NUM_THREADS", None)
        cluster.start_node(cpus=2)
        cluster.env["OMP_NUM_THREADS"] = "2"
        spread = cluster.serve("--device", "cpu", "--ray", ADDRESS, "--ray-split-rows", "1")
        alone = cluster.serve("--device", "cpu", name="alone")
        with spread.connect() as first, alone.connect() as second:
            print(first.info().device)
            found, exact = measure(first), measure(second)
    for name, time_taken in found.items():
        print(f"{name}: {1e3 * time_taken:.3g} ms with Ray, {1e3 * exact[name]:.3g} ms without")


if __name__ == "__main__":
    main()
