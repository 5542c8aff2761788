#!/usr/bin/env python3
"""Checks the deployment files with real tools. Every server that it starts listens on loopback.

Each part also plants faults and fails unless they are caught.
docs/deployment.md says where the tools come from.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from deploy.checks import chart, compose, contract, image, kuberay, monitoring
from deploy.checks.tools import Failure

PARTS = {
    "contract": contract,
    "monitoring": monitoring,
    "compose": compose,
    "chart": chart,
    "kuberay": kuberay,
    "image": image,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="work here, and leave the logs and images")
    parser.add_argument("--no-build", action="store_true", help="check the image that --keep holds")
    parser.add_argument("--base-image", help="by default, one is made with debootstrap")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    names = options.parts or list(PARTS)
    if missing := {tool for name in names for tool in PARTS[name].TOOLS if not shutil.which(tool)}:
        sys.exit(f"not on PATH: {', '.join(sorted(missing))}; docs/deployment.md says how to install them")
    for variable in [name for name in os.environ if name.startswith("MIXWELL_")]:
        if variable != "MIXWELL_CACHE_DIR":
            del os.environ[variable]

    failed = []
    with tempfile.TemporaryDirectory(prefix="mixwell-check-") as scratch:
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=True)
        options.store = (options.keep or Path(scratch)).resolve()
        for name in names:
            print(name, flush=True)
            start = time.monotonic()
            try:
                PARTS[name].check(Path(tempfile.mkdtemp(prefix=f"{name}-", dir=options.store)), options)
            except (Failure, AssertionError) as failure:
                print(f"  FAILED: {failure}")
                failed.append(name)
            print(f"  ({time.monotonic() - start:.0f} s)", flush=True)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
    print("all passed")


if __name__ == "__main__":
    main()
