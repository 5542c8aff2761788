"""Keeps the module names of earlier releases importable, since pickles and programs hold them."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec

# Each old module, and where its names are. Those in `mixwell.__all__` are found wherever they live, so
# only a move of one of the others, such as `SeededArray`, needs an edit here.
MOVED = {
    "chains": "mixwell.calls.chains",
    "channel": "mixwell.wire.channel",
    "data": "mixwell.wire.data",
    "gmm": "mixwell.calls.gmm",
    "graph": "mixwell.modeling.graph",
    "importance": "mixwell.calls.importance",
    "jobs": "mixwell.calls.jobs",
    "model": "mixwell.frontends",
    "seeded": "mixwell.calls.seeded",
    "supports": "mixwell.modeling.supports",
    "targets": "mixwell.modeling.targets",
    "vae": "mixwell.calls.vae",
    "vae_results": "mixwell.calls.vae_results",
    "variational": "mixwell.calls.latent_draws",
    "vi": "mixwell.calls.vi",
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
