"""Tells whether a target is still what it was when it was fitted. Targets follow changes to their data."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from mixwell.errors import PreconditionError
from mixwell.modeling.targets import Target
from mixwell.modeling.user_code import UserCode, content_of


class Fingerprint(NamedTuple):
    """Digests by name."""

    code: dict[str, bytes]  # of the globals and closure values that the model's functions read
    data: dict[str, bytes]

    def require_same_data(self, target: Target, call: str) -> None:
        if changed := self.data and _changed(self.data, _data_digests(target)):
            raise PreconditionError(
                f"{call} needs the data that were fitted, but {changed} changed after the job was submitted; "
                "put them back, or submit targets from with_data, which keep their own"
            )

    def code_warnings(self, target: Target, call: str) -> list[str]:
        if not (changed := _changed(self.code, _code_digests(target))):
            return []
        return [
            f"The model's function reads {changed}, which changed after the fit, and {call} used the new "
            "value. To fix a value for each target, pass it as data."
        ]


def code_fingerprint(target: Target) -> Fingerprint:
    return Fingerprint(_code_digests(target), {})


def fingerprints(targets: Iterable[Target]) -> Iterator[Fingerprint]:
    code: dict[Hashable, dict[str, bytes]] = {}
    for target in targets:
        if (key := tuple(map(id, target._functions()))) not in code:
            code[key] = _code_digests(target)
        yield Fingerprint(code[key], _data_digests(target))


def _code_digests(target: Target) -> dict[str, bytes]:
    return UserCode(*target._functions()).digests()


def _data_digests(target: Target) -> dict[str, bytes]:
    return {name: hashlib.sha1(content_of(x)).digest() for name, x in target._named_data().items()}


def _changed(before: dict[str, bytes], now: dict[str, bytes]) -> str:
    return ", ".join(repr(name) for name, digest in before.items() if now.get(name) != digest)
