"""Pickles the user's functions and models, which plain `pickle` often cannot."""

import importlib.util
import pickle
from typing import Any

from mixwell.errors import PreconditionError


class Portable:
    """Stands in a target's pickled state for `value`, and is unpickled as `value` itself."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Like a function, it is not copied."""
        return self.value

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return pickle.loads, (pickle.dumps(self.value),)
        except Exception as error:  # a user's object may raise anything
            cause, remedy = error, "Define it at the top level of a module, or run `pip install cloudpickle`"
        if importlib.util.find_spec("cloudpickle"):
            try:
                return pickle.loads, (importlib.import_module("cloudpickle").dumps(self.value),)
            except Exception as error:
                cause, remedy = (
                    error,
                    "Remove that object from it, or pickle the data and make the target anew",
                )
        raise PreconditionError(f"{self.name} cannot be pickled: {cause}. {remedy}") from cause


def unwrapped(state: dict[str, Any]) -> dict[str, Any]:
    """`copy.copy` hands a target's state over as it is."""
    return {key: x.value if isinstance(x, Portable) else x for key, x in state.items()}
