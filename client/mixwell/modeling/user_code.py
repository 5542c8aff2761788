"""What a model's function reads besides its arguments: globals, closures and the user's other functions."""

import dis
import functools
import hashlib
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from mixwell.optional_types import from_torch, is_of

_LIBRARIES = (
    *(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_MAX_DEPTH = 8
_LENGTHS = frozenset(["len", "shape", "size", "numel", "nelement"])
_ENDS_OF_STATEMENTS = ("POP_TOP", "STORE_", "RETURN_", "JUMP_", "POP_JUMP_")


class UserCode:
    """All that can be reached from some functions without running them. Libraries are not entered."""

    def __init__(self, *functions: Any) -> None:
        self._code: list[CodeType] = []
        self._values: dict[str, list[Any]] = {}  # by the name of the variable through which they are reached
        self._seen: dict[int, Any] = {}  # each object is kept, so that its id stays its own
        for function in functions:
            self._visit("the model's function", function, _MAX_DEPTH)

    def digests(self) -> dict[str, bytes]:
        """By variable. One changes when the variable is assigned to, or is changed in place."""
        digests = {}
        for name, values in self._values.items():
            digest = hashlib.blake2b()
            for value in values:
                digest.update(content_of(value))
            digests[name] = digest.digest()
        return digests

    def may_branch_on_lengths(self, given_as_number: bool) -> bool:
        """Whether the code has a length at hand, and divides whole numbers or branches on a comparison."""
        has_length = given_as_number or any(_LENGTHS.intersection(code.co_names) for code in self._code)
        return has_length and any(map(_is_irregular, self._code))

    def _visit(self, name: str, value: Any, depth: int) -> None:
        self._values.setdefault(name, []).append(value)
        if not depth or id(value) in self._seen or isinstance(value, int | float | str | None):
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._visit_function(name, value, depth - 1)
        else:
            for part in _parts(value):
                self._visit(name, part, depth - 1)

    def _visit_function(self, name: str, function: FunctionType, depth: int) -> None:
        code = function.__code__
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:  # not yet assigned
                continue
            if _is_users(code.co_filename) or callable(value):  # a library's decorator holds the user's code
                self._visit(variable, value, depth)
        if not _is_users(code.co_filename):
            return
        self._visit(name, [function.__defaults__, function.__kwdefaults__], depth)
        for inner in _nested(code):
            self._code.append(inner)
            for variable in _globals_read(inner):
                value = function.__globals__.get(variable)
                if not isinstance(value, ModuleType):
                    self._visit(variable, value, depth)
                elif _is_users(getattr(value, "__file__", None)):
                    for attribute in inner.co_names:
                        self._visit(f"{variable}.{attribute}", vars(value).get(attribute), depth)


def _is_users(path: str | None) -> bool:
    return path is not None and not path.startswith(_LIBRARIES) and "site-packages" not in path


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or _is_users(getattr(module, "__file__", None))


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, type):
        classes = filter(_is_users_class, value.__mro__)
        return [x for kind in classes for key, x in vars(kind).items() if callable(x) or key[:1] != "_"]
    if isinstance(value, ModuleType):
        return []
    attributes = getattr(value, "__dict__", {})
    if _is_users_class(type(value)) or type(value).__name__ in ("SimpleNamespace", "Namespace"):
        return [type(value), *attributes.values()]
    # NumPyro's handlers, and wrappers such as `jax.jit`.
    return [attributes[key] for key in ("fn", "__wrapped__") if key in attributes]


def content_of(value: Any) -> bytes:
    """A container's own content is its length, since its parts are listed too."""
    if is_of(value, "pandas", "DataFrame") or is_of(value, "xarray", "Dataset"):
        return b"".join(content_of(label) + content_of(column) for label, column in value.items())
    if is_of(value, "scipy.sparse", "spmatrix", "sparray"):
        entries = value.tocoo()
        return b"".join(map(content_of, (entries.row, entries.col, entries.data)))
    if is_of(value, "torch", "Tensor"):
        value = from_torch(value.to_dense())
    elif is_of(value, "pandas", "Series") or is_of(value, "xarray", "DataArray"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray):
        cells = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
        return repr((value.shape, value.dtype.str)).encode() + cells
    if isinstance(value, int | float | str | np.generic | None):
        return repr(value).encode()
    return repr(len(value) if isinstance(value, dict | list | tuple | set) else id(value)).encode()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(256)
def _globals_read(code: CodeType) -> list[str]:
    return list(dict.fromkeys(x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"))


def _is_irregular(code: CodeType) -> bool:
    """Comparisons with text or of a number of axes do not count, and nor do those that only raise."""
    steps = [x for x in dis.get_instructions(code) if x.opname not in ("TO_BOOL", "EXTENDED_ARG")]
    for at, step in enumerate(steps):
        if step.opname == "BINARY_OP" and step.argrepr in ("%", "%=", "//", "//="):
            return True
        if step.opname not in ("COMPARE_OP", "CONTAINS_OP") or "JUMP" not in steps[at + 1].opname:
            continue
        with_text = steps[at - 1].opname == "LOAD_CONST" and isinstance(steps[at - 1].argval, str)
        branch = itertools.takewhile(lambda x: not x.opname.startswith(_ENDS_OF_STATEMENTS), steps[at + 2 :])
        only_raises = any(x.opname == "RAISE_VARARGS" for x in branch)
        if not (with_text or only_raises or steps[at - 2].argval == "ndim"):
            return True
    return False
