"""Arrays that remember their seed."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


class SeededArray(np.ndarray):
    """A random result that reports its seed. Slices and arithmetic give plain arrays."""

    seed: int

    @classmethod
    def of(cls, array: NDArray[Any], seed: int) -> Self:
        result = array.view(cls)
        result.seed = seed
        return result

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __array_finalize__(self, source: Any) -> None:
        vars(self).update(getattr(source, "__dict__", ()))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array if array is self else np.asarray(array)[()]

    def __reduce__(self) -> Any:
        return np.ndarray.view, (np.asarray(self), type(self)), vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)
