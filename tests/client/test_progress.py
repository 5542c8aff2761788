import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import mixwell as mx
from mixwell import progress
from mixwell.progress import Phase, progress_bar, waiting
from tests.serving import eventually


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_progress_shows_in_a_notebook_and_on_request_in_a_terminal(monkeypatch, capsys):
    with progress_bar("Sampling", 10, None) as update:
        update(3, "")
    assert not capsys.readouterr().err
    with progress_bar("Sampling", 10, True) as update:
        update(7, "2 divergences")
    assert "7/10" in capsys.readouterr().err
    shown = []
    area = SimpleNamespace(update=lambda bundle, raw: shown.append(bundle["text/html"]))
    display = SimpleNamespace(display=lambda *args, **kwargs: area)
    notebook = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1), display=display)
    monkeypatch.setitem(sys.modules, "IPython", notebook)
    with progress_bar("Sampling", 10, None) as update:
        update(4, "")
    assert '<progress value="4" max="10">' in shown[0]


def test_a_wait_shows_only_if_it_lasts_and_then_ticks_with_no_updates(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with monkeypatch.context() as patch:
        patch.setattr(progress, "_DELAY_SECONDS", 1e9)
        with waiting("Tracing"):
            pass
    assert not terminal.getvalue()
    with waiting("Compiling"):
        eventually(lambda: terminal.getvalue().count("\rCompiling") >= 2)
    assert terminal.getvalue().endswith("\n")


@pytest.mark.parametrize("show", [True, False])
def test_a_phase_within_another_is_not_shown(capsys, show):
    with waiting("Outer", show), waiting("Inner", True):
        pass
    assert capsys.readouterr().err.split()[:1] == ["Outer"] * show


def test_the_time_left_follows_the_recent_rate_and_counts_down():
    phase = Phase("Warm-up", 1000)
    phase.began = 0
    phase.update(0, "", 0)
    assert phase.seconds_left(1) is None
    phase.update(100, "", 100)
    assert phase.text(110) == "100/1,000  1:50, 14:50 left"
    for second in range(1, 21):
        phase.update(100 + 10 * second, "", 100 + second)
    assert phase.seconds_left(120) == 70 and phase.seconds_left(200) is None
    phase.update(0, "", 201)
    assert phase.seconds_left(201) is None


def test_calls_name_their_phases(mw, capsys):
    def phases():
        return [line.split()[0] for line in capsys.readouterr().err.splitlines()]

    target = mx.Gaussian(np.zeros(3))
    mw.sample(target, 16, 3000, 100, seed=0, progress=True)
    assert phases() == ["Tracing", "Compiling", "Warm-up", "Sampling", "Summary", "Fetching"]
    mw.fit_vi(target, seed=0, progress=True)
    assert phases() == ["Tracing", "Compiling", "Fitting"]
    mw.importance(target, target, n=1000, seed=0, progress=True)
    assert phases() == ["Tracing", "Compiling"]
