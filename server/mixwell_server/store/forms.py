"""Declares how a value is saved. One `Form` both writes it to a snapshot and reads it back.

A key that a snapshot lacks is left to the constructor's default, so a new attribute needs no new format.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Protocol

import torch

from mixwell_server.base.memory import HOST, require_memory
from mixwell_server.store.snapshot import CHANGING, LazyParts, Snapshot

_ABSENT = object()

Span = tuple[int, int]  # a first index, and the one after the last


@dataclass
class Scope:
    """One JSON object of a snapshot. Tensors are not nested: `prefix` begins the names of this one's."""

    fields: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    device: torch.device = HOST
    prefix: str = ""
    to_copy: list[str] = field(default_factory=list)  # names of tensors
    fixed_parts: LazyParts = field(default_factory=dict)
    added_parts: LazyParts = field(default_factory=dict)

    def inner(self, fields: dict[str, Any], prefix: str) -> "Scope":
        return dataclasses.replace(self, fields=fields, prefix=self.prefix + prefix)


class Form(Protocol):
    def write(self, value: Any, key: str, scope: Scope) -> None: ...

    def read(self, key: str, scope: Scope) -> Any: ...


def parts_of(form: Form, value: Any, key: str = "") -> LazyParts:
    """In the order of writing, which rebuild.py relies on: CHANGING comes before the parts that it adds."""
    form.write(value, key, scope := Scope())
    require_memory(HOST, sum(scope.tensors[name].nbytes for name in scope.to_copy), "a copy to save")
    scope.tensors |= {name: scope.tensors[name].to(HOST, copy=True) for name in scope.to_copy}
    return {**scope.fixed_parts, CHANGING: lambda: Snapshot(scope.fields, scope.tensors), **scope.added_parts}


def _one_part(form: Form, value: Any, key: str) -> Snapshot:
    return parts_of(form, value, key)[CHANGING]()


class Json:
    def write(self, value: Any, key: str, scope: Scope) -> None:
        scope.fields[key] = value

    def read(self, key: str, scope: Scope) -> Any:
        return scope.fields.get(key, _ABSENT)


@dataclass
class Tensor:
    copied: bool = False  # it is on the device, or may change after it is saved
    to_device: bool = False  # otherwise it is read back to the host

    def write(self, value: torch.Tensor, key: str, scope: Scope) -> None:
        scope.tensors[scope.prefix + key] = value
        if self.copied:
            scope.to_copy.append(scope.prefix + key)

    def read(self, key: str, scope: Scope) -> Any:
        if (tensor := scope.tensors.get(scope.prefix + key)) is None:
            return _ABSENT
        return tensor.to(scope.device, copy=True) if self.to_device else tensor


@dataclass
class TensorDict:
    """Host tensors that never change, under whatever names they have."""

    prefix: str

    def write(self, value: dict[str, torch.Tensor], key: str, scope: Scope) -> None:
        scope.tensors.update({scope.prefix + self.prefix + name: tensor for name, tensor in value.items()})

    def read(self, key: str, scope: Scope) -> dict[str, torch.Tensor]:
        prefix = scope.prefix + self.prefix
        return {name.removeprefix(prefix): x for name, x in scope.tensors.items() if name.startswith(prefix)}


@dataclass
class Via:
    """`form`, of a value that is converted on its way, or that is saved under another key than its name."""

    form: Form
    dump: Callable[[Any], Any] = lambda value: value
    load: Callable[[Any], Any] = lambda value: value
    key: str = ""
    omit_empty: bool = False

    def write(self, value: Any, key: str, scope: Scope) -> None:
        if not self.omit_empty or value:
            self.form.write(self.dump(value), self.key or key, scope)

    def read(self, key: str, scope: Scope) -> Any:
        value = self.form.read(self.key or key, scope)
        return value if value is _ABSENT else self.load(value)


@dataclass
class Optional:
    """`form`, of a value whose default is None. Nothing is written for None."""

    form: Form

    def write(self, value: Any, key: str, scope: Scope) -> None:
        if value is not None:
            self.form.write(value, key, scope)

    def read(self, key: str, scope: Scope) -> Any:
        return self.form.read(key, scope)


@dataclass
class Attributes:
    """An object's attributes, side by side. "a.b" is saved as "b", and given back to `build` as `b=`."""

    forms: dict[str, Form]
    build: Callable[..., Any] = dict

    def write(self, value: Any, key: str, scope: Scope) -> None:
        for path, form in self.forms.items():
            form.write(attrgetter(path)(value), path.rpartition(".")[2], scope)

    def read(self, key: str, scope: Scope) -> Any:
        forms = {path.rpartition(".")[2]: form for path, form in self.forms.items()}
        values = {name: form.read(name, scope) for name, form in forms.items()}
        return self.build(**{name: value for name, value in values.items() if value is not _ABSENT})


@dataclass
class Items:
    """A sequence's items, side by side, under these keys. It may be shorter than they are."""

    forms: dict[str, Form]

    def write(self, value: Any, key: str, scope: Scope) -> None:
        for (name, form), item in zip(self.forms.items(), value, strict=False):
            form.write(item, name, scope)

    def read(self, key: str, scope: Scope) -> tuple[Any, ...]:
        items = (form.read(name, scope) for name, form in self.forms.items())
        return tuple(item for item in items if item is not _ABSENT)


@dataclass
class Nested:
    """A JSON object of its own, or null for None. Its tensors' names begin with `prefix`."""

    form: Form
    prefix: str = ""
    as_list: tuple[str, ...] = ()  # its keys, if it is saved as a list of their values

    def write(self, value: Any, key: str, scope: Scope) -> None:
        scope.fields[key] = None
        if value is not None:
            fields: dict[str, Any] = {}
            self.form.write(value, key, scope.inner(fields, self.prefix))
            scope.fields[key] = [fields[name] for name in self.as_list] or fields

    def read(self, key: str, scope: Scope) -> Any:
        if (fields := scope.fields.get(key, _ABSENT)) in (None, _ABSENT):
            return fields
        fields = dict(zip(self.as_list, fields, strict=True)) if self.as_list else fields
        return self.form.read(key, scope.inner(fields, self.prefix))


@dataclass
class Each:
    """A tuple, as a list of JSON objects."""

    form: Form
    prefix: str = ""  # with {} for the index

    def write(self, value: Any, key: str, scope: Scope) -> None:
        scope.fields[key] = [{} for _ in value]
        for index, item in enumerate(value):
            self.form.write(item, key, scope.inner(scope.fields[key][index], self.prefix.format(index)))

    def read(self, key: str, scope: Scope) -> Any:
        if key not in scope.fields:
            return _ABSENT
        objects = enumerate(scope.fields[key])
        return tuple(self.form.read(key, scope.inner(own, self.prefix.format(at))) for at, own in objects)


@dataclass
class Fixed:
    """A value that never changes. It is written once, as a part that is named after its key."""

    form: Form

    def write(self, value: Any, key: str, scope: Scope) -> None:
        scope.fixed_parts[key] = functools.partial(_one_part, self.form, value, key)

    def read(self, key: str, scope: Scope) -> Any:
        return self.form.read(key, scope)


@dataclass
class Growing:
    """Segments by their spans, which run on from 0. Each is written once, as the part KEY-FIRST-END."""

    segment: Callable[[int, int], Form]

    def write(self, value: dict[Span, Any], key: str, scope: Scope) -> None:
        scope.fields["cuts"] = [0, *(end for _, end in value)]
        for first, end in value:
            scope.added_parts[f"{key}-{first}-{end}"] = functools.partial(self._part, value, (first, end))

    def read(self, key: str, scope: Scope) -> dict[Span, Any]:
        spans = itertools.pairwise(scope.fields["cuts"])
        return {span: self.segment(*span).read(key, scope) for span in spans}

    def _part(self, segments: dict[Span, Any], span: Span) -> Snapshot:
        return _one_part(self.segment(*span), segments[span], "")


JSON = Json()
LIST = Via(JSON, list, list)
TUPLE = Via(JSON, list, tuple)
HOST_TENSOR = Tensor()
COPIED_TENSOR = Tensor(copied=True)
DEVICE_TENSOR = Tensor(copied=True, to_device=True)


def fields_of(cls: Any, others: Form = JSON, /, **forms: Form) -> Attributes:
    """Every field of a dataclass. Those that `forms` does not name take the form `others`."""
    return Attributes({each.name: others for each in dataclasses.fields(cls)} | forms, cls)
