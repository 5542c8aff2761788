"""Every service: its stubs, and the module that holds its handlers."""

from mixwell.v1 import data_pb2, info_pb2, resources_pb2
from mixwell_server.rpc import data, info, resources

SERVICES = (
    (data_pb2, data),
    (info_pb2, info),
    (resources_pb2, resources),
)
