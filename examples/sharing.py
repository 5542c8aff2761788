"""Shows how a running server shares its device between two owners, and draws sharing.png.

Run `python examples/sharing.py TOKEN_FILE [SECONDS]`, with MIXWELL_ADDRESS naming the server.
It connects as the first two owners in the file, and deletes the jobs that it submits.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import mixwell as mx

lines = Path(sys.argv[1]).read_text().splitlines()
seconds = float(sys.argv[2]) if len(sys.argv) > 2 else 20  # for each of the two phases
tokens = dict(line.split(":", 1) for line in lines if line.strip() and not line.startswith("#"))
first, second = list(tokens)[:2]
table = np.random.default_rng(0).normal(size=(1000, 4))  # on a GPU, raise this if the jobs finish early
jobs = {first: [], second: []}
finished = {}  # each owner's count of fits, by the seconds since the start


def submit(owner, cleanup):
    """Starts a long job. All fits are the same, so their count measures the owner's share of the device."""
    mw = cleanup.enter_context(mx.connect(os.environ["MIXWELL_ADDRESS"], token=tokens[owner]))
    uploaded = mw.upload(table)
    cleanup.callback(uploaded.delete)
    job = mw.submit_gmm_batch([uploaded] * 20_000, n_components=3, n_init=1, seed=0)
    cleanup.callback(job.delete)
    jobs[owner].append(job)


def count_fits():
    counts = pd.Series({owner: sum(job.status().done for job in jobs[owner]) for owner in jobs})
    finished[time.monotonic() - began] = counts
    return counts


def watch():
    """Returns how many fits each owner finishes in one phase."""
    before, end = count_fits(), time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.2)
        count_fits()
    return count_fits() - before


with contextlib.ExitStack() as cleanup:
    for _ in range(3):
        submit(first, cleanup)
    began = time.monotonic()
    alone = watch()
    submit(second, cleanup)
    together = watch()

print(f"Fits finished in {seconds:g} s:")
print(pd.DataFrame({f"{first} runs 3 jobs": alone, f"{second} adds 1 job": together}).T)
axes = pd.DataFrame(finished).T.plot(xlabel="seconds", ylabel="fits finished", figsize=(6, 3.2))
axes.figure.savefig("sharing.png", dpi=100, bbox_inches="tight")
