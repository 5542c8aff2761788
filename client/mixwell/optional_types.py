"""Recognises the objects of libraries that the client does not import itself."""

import sys
from typing import Any

from numpy.typing import NDArray


def is_of(value: Any, module: str, *classes: str) -> bool:
    """Like `isinstance`. A module that another thread is still importing may lack some of its classes."""
    library = sys.modules.get(module)
    return library is not None and any(isinstance(value, getattr(library, name, ())) for name in classes)


def from_torch(tensor: Any) -> NDArray[Any]:
    """On the host. NumPy has no bfloat16, so that becomes float32."""
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy(force=True)
