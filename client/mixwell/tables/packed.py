"""Unpacks a compressed file, up to a limit."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from mixwell.errors import InvalidArgumentError

MAX_UNPACKED_BYTES = 512 << 20
ZIP_SIGNATURE = b"PK\x03\x04"
_STREAMS: dict[bytes, Callable[[io.BytesIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_DAMAGE = OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error, lzma.LZMAError


def unpacked(content: bytes) -> bytes:
    """What is not compressed comes back as it is, and so does a workbook, once its size is checked."""
    try:
        for signature, opened in _STREAMS.items():
            if re.match(signature, content):
                _check_size(len(content := opened(io.BytesIO(content)).read(MAX_UNPACKED_BYTES + 1)))
                break
        return _only_member(content) if content.startswith(ZIP_SIGNATURE) else content
    except InvalidArgumentError:
        raise
    except _DAMAGE as error:
        raise InvalidArgumentError(
            f"it cannot be unpacked ({error}); unpack it yourself, or pack it again"
        ) from None


def _only_member(content: bytes, nested: bool = False) -> bytes:
    archive = zipfile.ZipFile(io.BytesIO(content))
    _check_size(sum(member.file_size for member in archive.infolist()))  # zipfile reads no more than these
    if {"[Content_Types].xml", "mimetype"} & {*archive.namelist()}:
        return content
    names = [
        name
        for name in archive.namelist()
        if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")  # as macOS adds
    ]
    if len(names) != 1 or nested:
        raise InvalidArgumentError(f"it is an archive of {names[:12]}; unpack it, and name the files to read")
    with archive.open(names[0]) as member:
        content = member.read(MAX_UNPACKED_BYTES)
    return _only_member(content, nested=True) if content.startswith(ZIP_SIGNATURE) else content


def _check_size(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InvalidArgumentError(
            f"it unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB, the limit; save the table as Parquet"
        )
