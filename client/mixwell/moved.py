"""Keeps the module names of earlier releases importable, since pickles and programs hold them."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec

_IN_CALLS = "chains", "gmm", "importance", "jobs", "seeded", "vae", "vae_results", "vi"
# Each old module, and where its names are. Those in `mixwell.__all__` are found wherever they live, so
# only a move of one of the others, such as `SeededArray`, needs an edit here.
MOVED = {
    **{name: f"mixwell.calls.{name}" for name in _IN_CALLS},
    **{name: f"mixwell.modeling.{name}" for name in ("graph", "supports", "targets")},
    **{name: f"mixwell.wire.{name}" for name in ("channel", "data")},
    "model": "mixwell.frontends",
    "variational": "mixwell.calls.latent_draws",
}


def _register(old: str, new: str) -> None:
    package = sys.modules["mixwell"]

    def find(name: str) -> object:
        if name.startswith("__"):  # tools ask every loaded module for `__file__` and the like
            raise AttributeError(f"module 'mixwell.{old}' has no attribute {name!r}")
        return getattr(package if name in package.__all__ else importlib.import_module(new), name)

    module = importlib.util.module_from_spec(ModuleSpec(f"mixwell.{old}", None))
    vars(module)["__getattr__"] = find
    sys.modules[module.__name__] = vars(package)[old] = module


for _old, _new in MOVED.items():
    _register(_old, _new)
