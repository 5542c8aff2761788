"""ResourceService."""

import contextlib

from mixwell.errors import InvalidArgumentError, NotFoundError
from mixwell.v1 import resources_pb2 as pb
from mixwell_server.resources.resource import Resource
from mixwell_server.rpc.call import Call, describe
from mixwell_server.store.index import RequestKey

_PAGE_SIZE = 1000


def list_resources(call: Call, request: pb.ListResourcesRequest) -> pb.ListResourcesResponse:
    kinds = sorted(kind.kind for kind in Resource.__subclasses__())
    if request.kind and request.kind not in kinds:
        raise InvalidArgumentError(f"kind is {request.kind!r}; use one of {kinds}, or none")
    try:
        after = float.fromhex(request.page_token or "0")
    except (ValueError, OverflowError):
        raise InvalidArgumentError("page_token is not one that this server gave; start with none") from None
    owned = call.registry.owned_by(call.owner)
    found = [handle for handle in owned if request.kind in ("", handle.kind) and handle.create_time > after]
    page = found[: min(request.page_size or _PAGE_SIZE, _PAGE_SIZE)]
    token = page[-1].create_time.hex() if len(page) < len(found) else ""
    return pb.ListResourcesResponse(resources=map(describe, page), next_page_token=token)


def delete_resource(call: Call, request: pb.DeleteResourceRequest) -> pb.DeleteResourceResponse:
    call.delete(request.id)
    return pb.DeleteResourceResponse()


def lease_resources(call: Call, request: pb.LeaseResourcesRequest) -> pb.LeaseResourcesResponse:
    handles = []
    for resource_id in set(request.ids):
        with contextlib.suppress(NotFoundError):
            handles.append(call.find(None, resource_id))
    call.registry.lease(handles)
    return pb.LeaseResourcesResponse(seconds=call.registry.retention.lease)


def keep_resource(call: Call, request: pb.KeepResourceRequest) -> pb.KeepResourceResponse:
    call.registry.keep(call.find(None, request.id))
    return pb.KeepResourceResponse()


def release_stream(call: Call, request: pb.ReleaseStreamRequest) -> pb.ReleaseStreamResponse:
    call.core.ledger.release(RequestKey(call.owner, request.stream_request_id))
    return pb.ReleaseStreamResponse()
