"""Under a simulated limit of 1 GiB, every legal request is served or refused, and the limit holds."""

import contextlib
import functools
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mixwell as mx
from tests.server.cgroups import Meter, use_cgroup, write_cgroup
from tests.server.random_requests import KINDS
from tests.server.restarts import restartable

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]

LIMIT = 1 << 30
REQUESTS = 512
KEPT = 12  # resources at once, so that free memory comes and goes


def start_limited(paths, variables):
    use_cgroup(paths)
    os.environ.update(variables)


@contextlib.contextmanager
def limited(folder, **variables):
    prepare = functools.partial(start_limited, write_cgroup(folder, LIMIT), variables)
    with (
        restartable(durable=False, prepare=prepare) as server,
        server.start().connect(retry_seconds=0) as mw,
        Meter(folder, server.process) as meter,
    ):
        assert mw.info().total_memory == LIMIT
        yield mw, meter


def test_random_requests_are_served_or_refused_within_the_limit(tmp_path):
    served, refused, kept = Counter(), Counter(), []
    with limited(tmp_path) as (mw, meter):
        for seed in range(REQUESTS):
            kind = KINDS[seed % len(KINDS)]
            try:
                kept += filter(lambda made: made is not None, [kind(mw, np.random.default_rng(seed))])
                served[kind] += 1
            except mx.LimitError as refusal:
                # The copy of a result is the last thing to be refused, when the work has been done.
                assert "GiB" in str(refusal) and not str(refusal).startswith("the result would")
                refused[kind] += 1
            assert meter.peak < LIMIT, f"{kind.__name__} with seed {seed}"
            while len(kept) > KEPT:
                kept.pop(0).delete()
    assert all(served[kind] for kind in KINDS) and refused.total() > REQUESTS / 10
    assert meter.peak > LIMIT / 2


def test_many_cold_models_at_once_share_the_memory_for_compilers(tmp_path):
    def evaluate(dim):
        return mw.log_density(mx.Gaussian(np.zeros(dim)), np.zeros(dim))

    with (
        limited(tmp_path, MIXWELL_CACHE_DIR=str(tmp_path / "cache")) as (mw, meter),
        ThreadPoolExecutor(12) as threads,
    ):
        assert len(list(threads.map(evaluate, range(1, 13)))) == 12
    assert meter.peak < LIMIT and 1 < meter.most_compilers <= 4
