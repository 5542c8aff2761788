"""Opens saved results."""

from typing import Any

from mixwell import archive
from mixwell.calls.gmm import GMM
from mixwell.calls.vi import ViFit
from mixwell.errors import PreconditionError
from mixwell.posterior import Posterior

_KINDS: dict[str, type[Posterior | GMM | ViFit]] = {"posterior": Posterior, "gmm": GMM, "vi_fit": ViFit}


def load(path: archive.FilePath) -> Any:
    """The Posterior, GMM or ViFit that `save` wrote. It needs no server, and unpickles nothing."""
    with archive.reading(path) as (kind, state):
        if kind not in _KINDS:
            raise PreconditionError(
                f"path {str(path)!r} holds a {kind!r}, which this release does not know; upgrade Mixwell"
            )
        return _KINDS[kind]._from_saved(state)
