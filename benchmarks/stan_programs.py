"""Stan programs against CmdStan and stanli, each side on its own defaults.

FOLDER holds pairs of files, NAME.stan and NAME.json. The wait runs from the source to a summary, with empty
caches, and leaves out imports and the server's start. The rate is the parameters' smallest bulk ESS per
second of a run that needs no compiling: for Mixwell, a second whole call of `sample`.

CmdStan's four chains run side by side. Its compile is timed by --build-stan, which may run on another
machine, after one compile that is not timed has made CmdStan's own precompiled header. With 16 cores or more,
each peer has four of them, and runs while Mixwell does.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

import mixwell as mx
from benchmarks import cmdstan
from benchmarks.cold import cold_runs, cold_server

PEER_CHAINS = 4
WAIT_BAR, RATE_BAR = 10, 30
SLOW_STANLI_SECONDS = 5
SIDE_BY_SIDE_CORES = 16


def least_ess(draws: np.ndarray) -> float:
    """Of draws shaped (chains, draws, dim)."""
    import arviz  # here, as pandas is, so that Mixwell's wait includes its own import of that

    return float(np.nanmin([arviz.ess(x) for x in np.moveaxis(draws, 2, 0)]))


def ours(source: Path, device: str) -> tuple[float, float, str]:
    """The wait, the rate, and the device's name."""
    with cold_server(device) as mw:
        began = time.perf_counter()
        target = mx.from_stan(source, source.with_suffix(".json"))
        mw.sample(target, seed=1, progress=False).summary()
        waited, began = time.perf_counter() - began, time.perf_counter()
        post = mw.sample(target, seed=2, progress=False).load()
        seconds = time.perf_counter() - began
        return waited, post.summary(list(target.layout))["ess_bulk"].min() / seconds, post.device


def with_cmdstan(source: Path, built: Path) -> tuple[float, float]:
    """The wait and the rate. Reading its files and making its summary are not timed."""
    import pandas as pd

    names = list(mx.from_stan(source, source.with_suffix(".json")).layout)
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(PEER_CHAINS) as pool:
        shutil.copy(source.with_suffix(".json"), Path(work, "data.json"))

        def chain(number: int) -> None:
            arguments = f"sample id={number} data file=data.json random seed=1 output file={number}.csv"
            cmdstan.run(built / source.stem, arguments, Path(work))

        began = time.perf_counter()
        list(pool.map(chain, range(1, PEER_CHAINS + 1)))
        seconds = time.perf_counter() - began
        tables = [pd.read_csv(path, comment="#") for path in Path(work).glob("*.csv")]
    columns = [x for x in tables[0] if x.partition(".")[0] in names]
    compiling = float((built / f"{source.stem}.seconds").read_text())
    return compiling + seconds, least_ess(np.stack([x[columns] for x in tables])) / seconds


def with_stanli(source: Path) -> float:
    import stanli

    began = time.perf_counter()
    model = stanli.Model(stan_file=source, data=json.loads(source.with_suffix(".json").read_text()))
    model.sample(refresh=0).summary()
    return time.perf_counter() - began


def build_all(sources: list[Path], cmdstan_folder: Path, built: Path) -> None:
    cmdstan.build(cmdstan_folder, sources[0], built)
    for source in sources:
        seconds = cmdstan.build(cmdstan_folder, source, built)
        (built / f"{source.stem}.seconds").write_text(f"{seconds:.1f}")


def on_cores(cores: list[int], function: Callable, cases: list[tuple]) -> list[Future]:
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.sched_setaffinity, (0, cores))
    futures = [pool.submit(function, *case) for case in cases]
    pool.shutdown(wait=False)
    return futures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--stan", type=Path, default=Path("build/stan"), help="the compiled Stan programs")
    parser.add_argument(
        "--build-stan", type=Path, metavar="CMDSTAN", help="only compile them, with this CmdStan"
    )
    options = parser.parse_args()
    sources = sorted(options.folder.glob("*.stan"))
    if options.build_stan:
        return build_all(sources, options.build_stan, options.stan)
    warnings.simplefilter("ignore")
    cores = sorted(os.sched_getaffinity(0))
    own, peers = cores, []
    for function, more in (with_cmdstan, [options.stan]), (with_stanli, []):
        cases = [(source, *more) for source in sources]
        peers.append(on_cores(own[-PEER_CHAINS:], function, cases))
        if len(cores) >= SIDE_BY_SIDE_CORES:
            own = own[:-PEER_CHAINS]
        else:
            wait(peers[-1])
    os.sched_setaffinity(0, own)
    runs = list(cold_runs(ours, [(source, options.device) for source in sources], len(own)))
    waits, rates, against_slow_stanli = [], [], []
    for source, (waited, rate, _), *theirs in zip(sources, runs, *peers, strict=True):
        (peer_wait, peer_rate), stanli_wait = (future.result() for future in theirs)
        waits.append(peer_wait / waited)
        rates.append(rate / peer_rate)
        against_slow_stanli += [stanli_wait / waited] * (stanli_wait > SLOW_STANLI_SECONDS)
        print(
            f"{source.stem:45}{waited:6.2f} s, CmdStan {peer_wait:6.1f} s, stanli {stanli_wait:6.2f} s | "
            f"{rate:9,.0f}/s, CmdStan {peer_rate:7,.0f}/s",
            flush=True,
        )
    print(f"On {runs[0][2]}, with {len(cores)} cores")
    print(f"The median wait is {statistics.median(waits):.1f}x as short as CmdStan's; bar {WAIT_BAR}x")
    print(f"The rate is {statistics.geometric_mean(rates):.1f}x CmdStan's; bar {RATE_BAR}x on a GPU")
    print(f"Where stanli takes over {SLOW_STANLI_SECONDS} s:", *(f"{x:.1f}x" for x in against_slow_stanli))


if __name__ == "__main__":
    main()
