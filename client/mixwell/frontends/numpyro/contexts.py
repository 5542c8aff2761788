"""Context managers within which a NumPyro model is traced."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax._src.dtypes
import numpy as np
from numpyro.primitives import Messenger

_conversion_lock = threading.RLock()


@contextlib.contextmanager
def private_views() -> Iterator[None]:
    """JAX remembers its copy of a NumPy array by identity, whichever precision it was made in.

    The user's 32-bit runs and this 64-bit one would break each other, so JAX is shown views here.
    """
    dtypes: Any = jax._src.dtypes
    with _conversion_lock:
        convert = dtypes.canonicalize_value
        dtypes.canonicalize_value = lambda x: convert(x.view() if type(x) is np.ndarray else x)
        try:
            yield
        finally:
            dtypes.canonicalize_value = convert


class NoKeys(Messenger):
    """With a fixed seed, the model's own random numbers would be the same at every draw."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "prng_key":
            raise ValueError(
                "numpyro.prng_key() makes the model random at fixed parameters. Make that draw a sample "
                "site, or leave it to Predictive"
            )
