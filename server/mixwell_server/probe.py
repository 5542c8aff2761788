"""`python -m mixwell_server.probe [HOST:PORT]`: exits with 0 if the health port says SERVING.

The image's health check. It loads neither torch nor the server.
"""

import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

_SECONDS = 3.0
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "[::]": "localhost"}


def main() -> None:
    listen = sys.argv[1] if len(sys.argv) > 1 else os.environ.get("MIXWELL_HEALTH_LISTEN", "off")
    host, _, port = listen.rpartition(":")
    if not host:
        sys.exit("there is no health port to ask; set MIXWELL_HEALTH_LISTEN, or give HOST:PORT")
    address = f"{_WILDCARDS.get(host, host)}:{port}"
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), _SECONDS)
        except grpc.RpcError as error:
            sys.exit(f"{address} did not answer: {error.code().name}")
    if reply.status != reply.SERVING:
        sys.exit(f"{address} is {reply.ServingStatus.Name(reply.status)}")


if __name__ == "__main__":
    main()
