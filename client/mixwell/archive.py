"""The files that results are saved in: a zip of NumPy arrays, and a JSON header that says where each belongs.

Nothing in one is pickled, so opening it runs no code. `numpy.load` reads the arrays too.
"""

import contextlib
import datetime
import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import DataLossError, InvalidArgumentError, NotFoundError, PreconditionError, emit
from mixwell.version import __version__

FORMAT = 1  # a new entry that readers may ignore needs no new format
_HEADER = "mixwell.json"
_ZIP_START = b"PK\x03\x04"
_NAME_OFFSET = 30  # of the first member's name, in a zip
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, ValueError, TypeError, RuntimeError

FilePath = str | os.PathLike[str]


def write(path: FilePath, kind: str, state: Mapping[str, Any]) -> None:
    """`state` holds numbers, text, dates, arrays, and lists, tuples and dicts of those."""
    path, encoder = _as_path(path), _Encoder()
    header = {"format": FORMAT, "written_by": __version__, "kind": kind, "state": encoder.encode(state)}
    partial = path.parent / f".mixwell-{secrets.token_hex(8)}.partial"  # so that a failure spares an old file
    try:
        with zipfile.ZipFile(partial, "x") as archive:
            archive.writestr(_HEADER, json.dumps(header))
            for place, array in enumerate(encoder.arrays):
                with archive.open(f"{place}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        partial.replace(path)
    except OSError as error:
        raise InvalidArgumentError(
            f"path {str(path)!r} cannot be written: {error.strerror}; name a file in a writable folder"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    if encoder.as_text:
        emit([f"Coordinate labels of type {', '.join(sorted(encoder.as_text))} are saved as text."])


@contextlib.contextmanager
def reading(path: FilePath) -> Iterator[tuple[str, dict[str, Any]]]:
    """The kind and the state. If the block finds that they do not make a result, the file is damaged."""
    name = str(path := _as_path(path))
    try:
        with path.open("rb") as file:
            start = file.read(_NAME_OFFSET + len(_HEADER))
    except FileNotFoundError:
        raise NotFoundError(f"path {name!r} does not exist; name a file that save() wrote") from None
    except OSError as error:
        raise InvalidArgumentError(f"path {name!r} cannot be read: {error.strerror}; name another") from None
    if not (start.startswith(_ZIP_START) and start[_NAME_OFFSET:] == _HEADER.encode()):
        raise InvalidArgumentError(
            f"path {name!r} is not a file of Mixwell's; name one that save() wrote. Open a pickle with "
            "pickle.load, and netCDF with ArviZ"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read(_HEADER))
            if header["format"] > FORMAT:
                raise PreconditionError(
                    f"path {name!r} has format {header['format']}, from Mixwell {header['written_by']}, "
                    f"and this is {__version__}, which reads up to format {FORMAT}; upgrade Mixwell"
                )
            yield header["kind"], _decode(header["state"], archive)
    except (*_DAMAGE, AttributeError) as error:
        raise DataLossError(
            f"path {name!r} is damaged or cut short ({error!r}); restore it from a copy, or save it again"
        ) from None


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidArgumentError(f"path is {path!r}; it must be the name of a file")
    return Path(path).expanduser()


class _Encoder:
    """What JSON lacks becomes an object with one key, which names its type."""

    def __init__(self) -> None:
        self.arrays: list[NDArray[Any]] = []
        self.as_text: set[str] = set()  # the types that have no other form

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            return value.item()
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.encode(list(value))}
        if isinstance(value, Mapping):
            return {"dict": [self.encode([key, item]) for key, item in value.items()]}
        if isinstance(value, datetime.date):
            return {"datetime" if isinstance(value, datetime.datetime) else "date": value.isoformat()}
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return {"objects": [value.shape, self.encode(list(value.flat))]}
        if isinstance(value, np.ndarray | np.generic):
            self.arrays.append(np.asarray(value))
            return {"array" if isinstance(value, np.ndarray) else "scalar": len(self.arrays) - 1}
        self.as_text.add(type(value).__name__)
        return str(value)


def _decode(value: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    match kind:
        case "tuple":
            return tuple(_decode(content, archive))
        case "dict":
            return dict(_decode(content, archive))
        case "date":
            return datetime.date.fromisoformat(content)
        case "datetime":
            return datetime.datetime.fromisoformat(content)
        case "objects":
            return np.fromiter(_decode(content[1], archive), object).reshape(content[0])
        case "array" | "scalar":
            array = _read_array(archive, f"{content}.npy")
            return array if kind == "array" else array[()]
    raise ValueError(f"a value of the unknown type {kind!r}")


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    # The checksum comes first: from a damaged array's header, NumPy could allocate any amount of memory.
    with archive.open(name) as member:
        while member.read(1 << 24):
            pass
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)
