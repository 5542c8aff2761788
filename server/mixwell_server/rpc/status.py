"""Exceptions to gRPC statuses."""

import logging

from google.protobuf.message import DecodeError
from grpc import StatusCode

from mixwell.errors import MixwellError
from mixwell_kernels import InputError, LimitError, ToolchainError
from mixwell_server.base.memory import is_out_of_memory

# Clients refuse trailers past 8 KiB, and escaping can treble a message's bytes.
_MAX_MESSAGE_BYTES = 2000
_log = logging.getLogger("mixwell_server.rpc.status")


def status_of(error: BaseException, fatal: str = "") -> tuple[StatusCode, str]:
    """`fatal` is what the device said, if it has failed."""
    message = str(error)
    match error:
        case MixwellError():
            code = StatusCode[error.code]
        case LimitError():
            code = StatusCode.RESOURCE_EXHAUSTED
        case InputError():
            code = StatusCode.INVALID_ARGUMENT
        case ToolchainError():
            code = StatusCode.FAILED_PRECONDITION
        case DecodeError():
            code, message = StatusCode.INVALID_ARGUMENT, f"the request is not a valid message: {error}"
        case _ if fatal:
            # Not UNAVAILABLE: clients would repeat the call, and it may be the cause.
            code = StatusCode.INTERNAL
            message = f"the server's device failed during this call ({fatal}); the server must restart"
        case _ if is_out_of_memory(error):
            code = StatusCode.RESOURCE_EXHAUSTED
            message = f"the server ran out of memory; use a smaller size, or delete resources ({error})"
        case _:
            _log.error("a call failed unexpectedly", exc_info=error)
            code, message = StatusCode.INTERNAL, f"a fault in the server: {type(error).__name__}: {error}"
    return code, message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
