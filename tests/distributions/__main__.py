"""Checks every distribution class as compiled code, and writes docs/distributions.md."""

import argparse
import warnings

from mixwell_kernels.runtime import select_device
from tests.distributions import table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("libraries", nargs="*", default=table.LIBRARIES, help="the sections to make anew")
parser.add_argument("--device", default="cpu")
options = parser.parse_args()
warnings.simplefilter("ignore")
for library in options.libraries:
    problems = {}
    for name in table.exported(library):
        problems[name] = table.problem(library, name, select_device(options.device))
        print(library, name, problems[name] or "works", flush=True)
    _, *earlier = table.PAGE.read_text().split("\n## ") if table.PAGE.exists() else [""]
    sections = {text.split()[0].lower(): f"## {text}" for text in earlier}
    sections[library] = table.section(library, problems)
    table.PAGE.write_text(
        "\n".join([table.INTRODUCTION, *(sections[x] for x in table.LIBRARIES if x in sections)])
    )
