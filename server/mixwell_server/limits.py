"""Every stated limit, by the name under which clients see it."""

from mixwell.codec import MAX_AXES

MAX_MESSAGE_BYTES = 64 << 20
MAX_TENSOR_BYTES = 1 << 38
MAX_RESOURCES = 100_000

LIMITS = {
    "message_bytes": MAX_MESSAGE_BYTES,
    "tensor_bytes": MAX_TENSOR_BYTES,
    "tensor_axes": MAX_AXES,
    "resources": MAX_RESOURCES,
}
