"""Finds each library's classes, tries each, and writes the page."""

import importlib
import inspect
import re
from pathlib import Path

import numpy as np

from tests import references

PAGE = Path(__file__).parents[2] / "docs/distributions.md"
LIBRARIES = "torch", "pymc", "numpyro"
TOLERANCE = 1e-8
SCALES = [0.01, 0.3, 0.3, 0.7]
INTRODUCTION = """\
# Distributions

`python -m tests.distributions` makes this page. It builds a small model for every distribution class that
each library exports, leaving out only abstract bases and second names. The class's parameters depend on
latents where the library can differentiate them. A continuous class is both a prior and a likelihood, unless
the library allows only one. A discrete class is a likelihood here; [some can be latents too](discrete.md).

A class *works* if Mixwell's compiled value and gradient match the library's own to 1e-8 x (1 + size), in
float64, at four points, of which one may have no finite density in either. Functions that return one of these
classes, such as NumPyro's `Bernoulli`, work if that class does.
"""


def catalogue(library):
    return importlib.import_module(f"tests.distributions.in_{library}")


def exported(library):
    """Each class once, under its own name."""
    cases, names = catalogue(library), {}
    for name in cases.MODULE.__all__:
        kind = getattr(cases.MODULE, name)
        distribution = inspect.isclass(kind) and (
            library == "pymc" or issubclass(kind, cases.MODULE.Distribution)
        )
        if distribution and name not in cases.ABSTRACT and (kind not in names or name == kind.__name__):
            names[kind] = name
    return sorted(names.values())


def problem(library, name, device):
    """Why a class does not work; empty if it does."""
    try:
        errors = references.errors(catalogue(library).case(name), SCALES, device)
    except Exception as error:
        if found := re.search(r"\w+'s operation '\w+'", str(error)):
            return f"Needs {found[0]}"
        return "Refused: " + re.sub(r"^\S+:\d+: ", "", re.split("[;\n]", str(error))[0])[:150]
    if np.isnan(errors).sum() > 1:
        return "The library's own density or gradient is not finite"
    return "" if (worst := np.nanmax(errors)) <= TOLERANCE else f"Differs from the library by {worst:.0e}"


def section(library, problems):
    working = [name for name, found in problems.items() if not found]
    share = f"{len(working)} of {len(problems)} classes work ({len(working) / len(problems):.0%})."
    rows = [f"| `{name}` | {f'No. {found}.' if found else 'Yes'} |" for name, found in problems.items()]
    return "\n".join(
        [f"## {catalogue(library).VERSION}", "", share, "", "| Class | Works |", "|---|---|", *rows, ""]
    )


def read_page():
    """For each library, whether each class works."""
    _, *sections = PAGE.read_text().split("\n## ")
    return {
        text.split()[0].lower(): {
            name: works == "Yes" for name, works in re.findall(r"\| `(\w+)` \| (Yes|No)", text)
        }
        for text in sections
    }
