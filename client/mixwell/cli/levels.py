"""The numbers that `--index` gives to a column's labels."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mixwell.export import label_text
from mixwell.tables.delimited import normalize_name
from mixwell.tables.numerals import read_number
from mixwell.tables.reader import loose_name

_INDEX_SUFFIX = re.compile(r" (idx|ix|index|ids?|codes?)$")


class Levels(NamedTuple):
    labels: list[str]  # the one that each number stands for
    dim: str | None  # the model's dim whose coords these are


def find_levels(name: str, column: str, labels: Collection[str], coords: Mapping[str, Any]) -> Levels:
    """In the order of the model's coords where it has some for these labels, and otherwise sorted.

    A dim is found by its name or, unless the labels are numbers, which any dim may share, by the labels.
    """
    numbers = {label: _number(label) for label in labels}
    numeric = None not in numbers.values()
    names = {_INDEX_SUFFIX.sub("", loose_name(x)) for x in (name, column)}
    candidates = []
    for dim, own in coords.items():
        texts = [normalize_name(label_text(x)) for x in own]
        shared = len(set(texts).intersection(labels))
        is_named = _INDEX_SUFFIX.sub("", loose_name(str(dim))) in names
        if shared and (is_named or not numeric) and len(set(texts)) == len(texts):
            candidates.append(((is_named, shared, -len(texts)), Levels(texts, dim)))
    best = [levels for merit, levels in candidates if merit == max(x for x, _ in candidates)]
    if best and all(levels.labels == best[0].labels for levels in best):
        return best[0]
    return Levels(sorted(labels, key=lambda label: (numbers[label] if numeric else 0, label)), None)


def numbering_notes(levels: Mapping[str, Levels]) -> list[str]:
    """Two columns may hold labels of one kind, such as the home team and the away team."""
    numbers = {
        name: {label: at for at, label in enumerate(each.labels) if _number(label) is None}
        for name, each in levels.items()
    }
    return [
        f"{one} and {other} share labels, but number them differently; if they index one variable, give the "
        "model coords for it, or number the labels in the file"
        for one, other in itertools.combinations(numbers, 2)
        if any(numbers[other].get(label, at) != at for label, at in numbers[one].items())
    ]


def look_alike_notes(labels: Iterable[str]) -> list[str]:
    """Labels that differ only in case, width, spaces or marks at their end may be typing slips."""
    spellings: dict[str, list[str]] = {}
    for label in dict.fromkeys(labels):
        plain = re.sub(r"[.,\0]+$", "", "".join(unicodedata.normalize("NFKC", label).casefold().split()))
        spellings.setdefault(re.sub(r"^(-?\d+)[.,]0+$", r"\1", plain), []).append(label)
    return [
        f"{' and '.join(map(repr, alike))} are taken as different labels; if they are one, spell them alike"
        for alike in spellings.values()
        if len(alike) > 1
    ]


def _number(label: str) -> float | None:
    number = read_number(label, ".")
    return number if number is not None and np.isfinite(number) else None
