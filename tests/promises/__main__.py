"""Records the installed Mixwell as a release."""

import json
import sys

import mixwell as mx
from tests.promises import RELEASES, pickles, state_folder, surface
from tests.serving import running_server

if __name__ == "__main__":  # the server of the state folder imports this module again
    folder = RELEASES / mx.__version__
    if folder.exists():
        sys.exit(f"{folder} exists, and a release is recorded only once; raise the version first")
    with running_server("--device", "cpu") as server, mx.connect(server.address) as mw:
        sections = {name: dict(sorted(read(server).items())) for name, read in surface.SECTIONS.items()}
        pickles.record(mw, folder)
    state_folder.record(folder / "state")
    (folder / "surface.json").write_text(json.dumps(sections, indent=1) + "\n")
    print(f"recorded {folder}")
