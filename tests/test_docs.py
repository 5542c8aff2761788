"""The manual's examples run, its links lead somewhere, and its table of operations is complete."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import mixwell as mx
from benchmarks import chart
from mixwell_kernels.compiler import OPERATIONS
from tests.client.frontends.stan import function_table
from tests.server.restarts import restartable

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/models.md",
        "docs/graph.md",
        "docs/sampling.md",
        "docs/server.md",
        pytest.param("docs/batches.md", marks=pytest.mark.long),
        pytest.param("docs/discrete.md", marks=pytest.mark.long),
        pytest.param("docs/hard-posteriors.md", marks=pytest.mark.long),
        pytest.param("docs/mixtures.md", marks=pytest.mark.long),
        pytest.param("docs/odes.md", marks=pytest.mark.long),
        pytest.param("docs/stan.md", marks=pytest.mark.long),
        pytest.param("docs/start-models.md", marks=pytest.mark.long),
        pytest.param("docs/start-tables.md", marks=pytest.mark.long),
        "docs/variational.md",
        "docs/importance.md",
        pytest.param("docs/pymc-numpyro.md", marks=pytest.mark.long),
        pytest.param("docs/results.md", marks=pytest.mark.long),
        pytest.param("docs/workflow.md", marks=pytest.mark.long),
    ],
)
def test_the_examples_run(page, servers, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIXWELL_ADDRESS", servers("cpu").address)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names: dict[str, Any] = {}  # so that a page runs as pasted
    for example in examples:
        exec(example, names)
    with names["mw"] as mw:
        if page not in ("docs/mixtures.md", "docs/server.md", "docs/start-tables.md"):
            post = names["post"] if "post" in names else mw.sample(names["model"], seed=0)
            assert post.summary()["r_hat"].max() < 1.2


@pytest.mark.long
def test_the_workflow_example_runs(servers, monkeypatch, tmp_path):
    monkeypatch.setenv("MIXWELL_ADDRESS", servers("cpu").address)
    monkeypatch.setattr(sys, "argv", ["workflow.py", "40"])
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "examples/workflow.py"))
    assert names["comparison"].index[0] == "price" and names["calibration"].passed
    assert names["covered"] > 0.7 and len(list(tmp_path.glob("workflow_*.png"))) == 3


def run_commands(page: str, heading: str) -> str:
    """Runs the first block of shell commands under a heading, and returns what it prints."""
    section = (ROOT / page).read_text().partition(f"## {heading}\n")[2]
    commands = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[0]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.check_output(["sh", "-ec", commands], env=os.environ | {"PATH": path}, text=True)


@pytest.mark.long
def test_the_commands_for_tables_find_the_three_species(servers, monkeypatch, tmp_path):
    monkeypatch.setenv("MIXWELL_ADDRESS", servers("cpu").address)
    monkeypatch.chdir(tmp_path)
    printed = run_commands("docs/start-tables.md", "From the shell")
    assert printed.partition("\n\n")[0] in (ROOT / "docs/start-tables.md").read_text()
    counts = pd.crosstab(pd.read_csv("penguins.csv")["species"], pd.read_csv("labels.csv")["label"])
    assert counts.shape == (3, 3) and counts.max().sum() > 0.9 * 342 and Path("fit.png").exists()


@pytest.mark.long
def test_the_sharing_example_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    tokens = {"ada": "a" * 32, "bob": "b" * 32}
    Path("tokens").write_text("".join(f"{owner}:{token}\n" for owner, token in tokens.items()))
    monkeypatch.setattr(sys, "argv", ["sharing.py", "tokens", "10"])
    with restartable("--token-file", str(tmp_path / "tokens")) as server:
        monkeypatch.setenv("MIXWELL_ADDRESS", server.start().address)
        with mx.connect(token=tokens["ada"]) as mw:
            mw.fit_gmm(np.random.default_rng(0).normal(size=(1000, 4)), 3).delete()  # compiles beforehand
            names = runpy.run_path(str(ROOT / "examples/sharing.py"))
            assert mw.resources() == []
    assert names["alone"]["bob"] == 0 and names["together"].min() > 0 and Path("sharing.png").exists()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_the_links_lead_somewhere(page: Path) -> None:
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings}, path


def test_the_chart_shows_every_ratio_of_the_performance_page():
    page = chart.PAGE.read_text()
    bars = chart.bars(page)
    assert len(bars) == len(re.findall(r"\dx \|", page))
    drawn = [element.text for element in ElementTree.parse(chart.CHART).findall(".//{*}text")]
    remedy = "run python -m benchmarks.chart"
    assert [text for text in drawn if " / " in text] == [bar.label for bar in bars], remedy
    assert [text for text in drawn if text.endswith("x")] == [bar.text for bar in bars], remedy


def test_the_table_of_operations_is_complete():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/graph.md").read_text()))
    assert {name for name, operation in OPERATIONS.items() if not operation.internal} <= documented


def test_the_table_of_stan_functions_is_current():
    assert function_table.PAGE.read_text() == function_table.page(), (
        f"run python -m {function_table.__name__}"
    )


def test_the_architecture_page_names_files_that_exist():
    paths = ["/" + str(x) + "/" * x.is_dir() for top in ROOT.glob("[a-z]*/") for x in [top, *top.rglob("*")]]
    named = re.findall(
        r"`([a-z_/.0-9]+(?:/|\.py|\.cuh?|\.proto))`", (ROOT / "docs/architecture.md").read_text()
    )
    assert len(named) > 50 and [x for x in named if not any(path.endswith("/" + x) for path in paths)] == []
