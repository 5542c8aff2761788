"""Every service. NAME.proto is served by the handlers in rpc/NAME.py."""

from importlib import import_module
from pkgutil import iter_modules

from mixwell import v1

_NAMES = [found.name.removesuffix("_pb2") for found in iter_modules(v1.__path__)]
_STUBS = {name: import_module(f"mixwell.v1.{name}_pb2") for name in _NAMES}
SERVICES = [
    (service, import_module(f"mixwell_server.rpc.{name}"))
    for name, stubs in _STUBS.items()
    for service in stubs.DESCRIPTOR.services_by_name.values()
]
