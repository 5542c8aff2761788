"""The least that a gRPC server can do: no protobuf, no checks, nothing kept. Prints its port."""

import asyncio
from collections.abc import AsyncIterator

import grpc


async def main() -> None:
    replies: dict[bytes, bytes] = {}

    def reply(size: bytes) -> bytes:
        return replies.get(size) or replies.setdefault(size, b"\x01" * int(size))

    async def fetch(size: bytes, _: object) -> bytes:
        return await asyncio.get_running_loop().run_in_executor(None, reply, size)

    async def swallow(chunks: AsyncIterator[bytes], _: object) -> bytes:
        return b"%d" % sum([len(chunk) async for chunk in chunks])

    methods = {
        "Fetch": grpc.unary_unary_rpc_method_handler(fetch),
        "Swallow": grpc.stream_unary_rpc_method_handler(swallow),
    }
    server = grpc.aio.server()
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main())
