"""The wire contract as a description of each name, read from the stubs or from proto/."""

import importlib
import pkgutil
import re
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from mixwell import v1

PROTO = Path(__file__).parents[2] / "proto"
_STATEMENT = re.compile(r"\s*([^;{}]*?)\s*([;{}])")
_RPC = re.compile(r"rpc (\w+) ?(\(.*\)) returns (\(.*\))")


def from_stubs():
    found = {}
    for module in pkgutil.iter_modules(v1.__path__, f"{v1.__name__}."):
        file = FileDescriptorProto.FromString(importlib.import_module(module.name).DESCRIPTOR.serialized_pb)
        found[file.name] = f"package {file.package}"
        found |= _types(file.name, file.message_type, file.enum_type)
        for service in file.service:
            for method in service.method:
                takes = "stream " * method.client_streaming + _last_word(method.input_type)
                gives = "stream " * method.server_streaming + _last_word(method.output_type)
                found[f"{file.name} {service.name} {method.name}"] = f"({takes}) returns ({gives})"
    return found


def _types(scope, messages, enums):
    found = {f"{scope} {each.name} {x.name}": f"= {x.number}" for each in enums for x in each.value}
    for message in messages:
        name = f"{scope} {message.name}"
        maps = {each.name: each for each in message.nested_type if each.options.map_entry}
        found[name] = "message"
        found |= _types(name, [x for x in message.nested_type if x.name not in maps], message.enum_type)
        for field in message.field:
            kind = _field_type(field)
            if kind in maps:
                kind = f"map<{', '.join(map(_field_type, maps[kind].field))}>"
            elif field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind = f"oneof {message.oneof_decl[field.oneof_index].name} {kind}"
            found[f"{name} {field.name}"] = f"{kind} = {field.number}"
    return found


def _field_type(field):
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    return _last_word(field.type_name) or scalar


def _last_word(name):
    return name.rpartition(".")[2]


def from_proto(root=PROTO):
    """Reads the part of the language that proto/ uses, so that the tests need no protoc."""
    found = {}
    for path in root.rglob("*.proto"):
        scope, blocks = [path.relative_to(root).as_posix()], []
        for text, end in _STATEMENT.findall(re.sub("//.*", "", path.read_text())):
            words = re.sub(r"\[.*\]", "", text).split()
            if end == "{":
                blocks.append(words)
                scope += [] if words[0] == "oneof" else [words[1]]
                if words[0] == "message":
                    found[" ".join(scope)] = "message"
            elif end == "}":
                if blocks.pop()[0] != "oneof":
                    scope.pop()
            elif words[0] == "package":
                found[scope[0]] = text
            elif rpc := _RPC.fullmatch(" ".join(words)):
                found[" ".join([*scope, rpc[1]])] = f"{rpc[2]} returns {rpc[3]}"
            elif words[0] not in ("syntax", "import", "option", "reserved"):
                *kind, name, _, number = words
                oneof = blocks[-1] if blocks[-1][0] == "oneof" else []
                found[" ".join([*scope, name])] = " ".join([*oneof, *kind, "=", number])
    return found
