"""NUTS on GARCH(1,1) and a hidden Markov model against NumPyro, in smallest bulk ESS per second.

Mixwell's time is the whole call, of 500 iterations of warm-up and 500 draws. NumPyro's warm-up of many chains
through a scan takes minutes, so it is left out of its time, which favours it: its chains start in the
posterior with a tuned step size and metric. Compiling is left out on both sides.
"""

import argparse
import contextlib
import sys
import warnings
from pathlib import Path

import torch

import mixwell as mx
from benchmarks.nuts import Terms, ours, peer, torch_model
from benchmarks.posteriors import SERIES, load
from mixwell_kernels.runtime import select_device


class SeriesTerms(Terms):
    xp, scan, logsumexp = torch, staticmethod(mx.scan), staticmethod(torch.logsumexp)

    def uniform(self, name, *shape):
        self.params[name] = mx.interval(0, 1, *shape)
        return self.values[name] if self.values else torch.full(shape, 0.5, dtype=torch.float64)

    def factor(self, log_likelihood):
        self.terms["y"] = log_likelihood


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with posteriordb's JSON data files")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", choices=SERIES, default=list(SERIES))
    parser.add_argument("--chains", type=int, help="by default 1,024 on a GPU, and 4 on the CPU")
    parser.add_argument("--peer-draws", type=int, default=200)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has NumPyro")
    options = parser.parse_args()
    device = select_device(options.device)
    on_gpu = device.type == "cuda"
    chains, precision = options.chains or (1024 if on_gpu else 4), "float32" if on_gpu else "float64"
    warnings.simplefilter("ignore", mx.MixwellWarning)
    with contextlib.ExitStack() as stack:
        settings = chains, on_gpu, precision, options.peer_draws
        started = [stack.enter_context(peer(options, "tuned-numpyro", x, *settings)) for x in options.models]
        mw = stack.enter_context(mx.connect(device=str(device)))
        ready = [compiled() for compiled in started]
        print(mw.info().device)
        for name, peer_run in zip(options.models, ready, strict=True):
            run, delivered, used = ours(
                mw, torch_model(name, load(options.data, name), SeriesTerms), chains, device
            )
            rate = run.rate * run.seconds / delivered
            print(
                f"{name:14}{chains:5} chains {used} {rate:11,.0f}/s in {delivered:6.3f} s",
                end="",
                flush=True,
            )
            other = peer_run(device)
            print(
                f" | numpyro {precision} {other.rate:7,.0f}/s in {other.seconds:5.2f} s, "
                f"z {run.disagreement(other):.1f} | {rate / other.rate:.1f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
