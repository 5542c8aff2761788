"""The manual's examples run, and its table of operations is complete."""

import re
from pathlib import Path

import pytest
import torch

import mixwell as mx
from mixwell_kernels.compiler.operations import OPERATIONS

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/models.md",
        "docs/graph.md",
        "docs/sampling.md",
        "docs/variational.md",
        "docs/importance.md",
        pytest.param("docs/pymc-numpyro.md", marks=pytest.mark.long),
    ],
)
def test_the_examples_run(page, servers, monkeypatch):
    monkeypatch.setenv("MIXWELL_ADDRESS", servers("cpu").address)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    with mx.connect() as mw:
        names = {"mx": mx, "mw": mw, "target": mx.Regression([[1.0], [2.0]], [0, 1])}
        names |= {"mean": torch.zeros(2), "variances": torch.ones(2), "positions": torch.zeros(5, 2)}
        for example in examples:
            exec(example, names)
        post = names["post"] if "post" in names else mw.sample(names["model"], seed=0)
    assert post.summary()["r_hat"].max() < 1.2


def test_the_table_of_operations_is_complete():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/graph.md").read_text()))
    assert {name for name, operation in OPERATIONS.items() if not operation.internal} <= documented
