"""Changes to a library's behaviour that only the tracing thread sees, and only while it traces.

They are a last resort, for what a library offers no hook or no per-thread setting.
tests/client/frontends/test_patches.py fails when a library changes one of the things that are patched.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# One thread patches at a time, so that each restores what it found.
_lock = threading.RLock()


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    with _lock:
        original = vars(owner)[name]
        setattr(owner, name, replace(original))
        try:
            yield
        finally:
            setattr(owner, name, original)


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """This thread's calls of a module's function or a class's method go to `wrapper(original, ...)`."""
    thread = threading.get_ident()

    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            here = threading.get_ident() == thread
            return wrapper(original, *args, **kwargs) if here else original(*args, **kwargs)

        return call

    return _replaced(owner, name, replace)


@contextlib.contextmanager
def overridden(settings: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """This thread reads `values` from an object whose settings are descriptors of its class."""
    thread, owner = threading.get_ident(), type(settings)

    def override(name: str) -> contextlib.AbstractContextManager[None]:
        def replace(original: Any) -> property:
            def read(instance: Any) -> Any:
                return values[name] if threading.get_ident() == thread else original.__get__(instance, owner)

            return property(read, original.__set__)

        return _replaced(owner, name, replace)

    with contextlib.ExitStack() as stack:
        for name in values:
            stack.enter_context(override(name))
        yield
