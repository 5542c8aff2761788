"""Writes docs/stan-functions.md from the front end's own table of functions.

python -m tests.client.frontends.stan.function_table
"""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

from mixwell.frontends.stan.expression_checker import REDUCTIONS
from mixwell.frontends.stan.library import BUILTINS
from mixwell.frontends.stan.library.elementwise import DATA_ONLY
from mixwell.frontends.stan.library.solvers import ODE_FORMS

PAGE = Path(__file__).parents[4] / "docs/stan-functions.md"
INTRODUCTION = """# Stan functions

These are the built-in functions that a [Stan program](stan.md) may call. If it calls another, the error
names it. Mixwell has no gradient for the functions marked with a star, so in `transformed parameters` and
`model` their arguments must be data. In the other blocks they take any arguments. Of `wiener`, Mixwell has
only the form with four parameters.

`python -m tests.client.frontends.stan.function_table` writes this page.
"""


def listed(names):
    marked = (f"`{name}`" + "*" * (name in DATA_ONLY) for name in sorted(names, key=str.lower))
    return textwrap.fill(", ".join(marked), 120)


def page():
    families, forms = defaultdict(list), defaultdict(set)
    for name, (first, *_) in BUILTINS.items():
        if first.family == "Distributions" and (
            parts := re.fullmatch(r"(\w+)_(lp[dm]f|lc?cdf|cdf|rng)", name)
        ):
            forms[parts[1]].add(parts[2])
        elif name.isidentifier():
            families["Hidden Markov models" if name.startswith("hmm_") else first.family].append(name)
    families["Functions that take a function"] = [*ODE_FORMS, *REDUCTIONS, "map_rect"]
    lines = [INTRODUCTION, "## Distributions\n", "| Distribution | Density | CDFs and truncation | `_rng` |"]
    lines.append("|---|---|---|---|")
    for name, own in sorted(forms.items()):
        columns = [own & {"lpdf", "lpmf"}, own >= {"cdf", "lcdf", "lccdf"}, "rng" in own]
        lines.append(f"| `{name}` | " + " | ".join("Yes" if x else "No" for x in columns) + " |")
    for title, names in sorted(families.items()):
        lines += ["", f"## {title}", "", listed(names)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
