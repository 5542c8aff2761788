"""buf lints the contract, and grpcurl calls a server through reflection."""

import json
import secrets
from argparse import Namespace
from pathlib import Path

from deploy.checks.tools import ROOT, Fault, passed, plant, refused, require, run
from tests.authority import Authority
from tests.serving import running_server

TOOLS = "buf", "grpcurl", "openssl"
_INFO = "mixwell/v1/info.proto"
_FAULTS = (
    Fault("a field in camel case", _INFO, "free_memory", "freeMemory", "lower_snake_case"),
    Fault("a field with no comment", _INFO, "  // The server's release.\n", "", "comment"),
)


def check(work: Path, options: Namespace) -> None:
    run("buf", "lint", ROOT / "proto")
    passed("buf lint")
    plant(_FAULTS, ROOT / "proto", work, lambda folder: run("buf", "lint", folder))

    authority, token = Authority(work), secrets.token_hex(16)
    (cert, key), client = authority.issue("server"), authority.issue("client")
    (work / "tokens").write_text(f"ada:{token}\n")
    flags = "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.cert
    flags += "--token-file", work / "tokens", "--health-listen", "127.0.0.1:0", "--log-level", "error"
    with running_server("--device", "cpu", *flags) as server:
        trust, identity = ("-cacert", authority.cert), ("-cert", client[0], "-key", client[1])
        bearer = "-H", f"authorization: Bearer {token}"
        call = "-connect-timeout", 3, server.address, "mixwell.v1.InfoService/GetInfo"
        reply = json.loads(run("grpcurl", *trust, *identity, *bearer, *call))
        require(reply["owner"] == "ada" and reply["device"].startswith("cpu"), f"GetInfo gave {reply}")
        described = run("grpcurl", *trust, *identity, *bearer, server.address, "describe")
        require("rpc StepChains" in described, f"reflection gave {described}")
        passed("grpcurl calls GetInfo through reflection, with mutual TLS and a token")
        refused("Unauthenticated", lambda: run("grpcurl", *trust, *identity, *call))
        refused("Failed to dial", lambda: run("grpcurl", *trust, *bearer, *call))
        passed("grpcurl is refused without the token, and without the certificate")
