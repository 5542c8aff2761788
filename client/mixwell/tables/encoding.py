"""Turns a text file's bytes into text."""

from mixwell.errors import InvalidArgumentError

# A table has too few letters to tell one single-byte encoding from another, so only the commonest is listed.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def decode(content: bytes, encoding: str | None, notes: list[str]) -> str:
    """Detects the encoding if none is given. Adds to `notes` where the result is only a guess."""
    errors = "strict"
    if not encoding:
        import chardet

        # The only accent may be in the last row. Trailing NULs or Ctrl-Z would look like binary data.
        length = len(content.rstrip(b"\0\x1a")) or 1
        found = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=length, compat_names=False)
        if not (encoding := found["encoding"]):
            raise InvalidArgumentError(
                "it does not look like text; save the table as plain CSV or as Parquet, or pass --encoding"
            )
        if encoding == "cp1252":
            notes.append(
                "it is not UTF-8, and was read as Windows-1252; if names look wrong, pass --encoding"
            )
            errors = "backslashreplace"  # five bytes are undefined; escapes keep different names different
    try:
        return content.decode(encoding, errors).lstrip("\ufeff").rstrip("\x1a")
    except (UnicodeError, LookupError) as error:
        raise InvalidArgumentError(
            f"it cannot be read as {encoding} ({error}); pass another --encoding"
        ) from None
