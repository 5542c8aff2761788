"""The server's certificates, and the owner that a client's certificate names."""

import hashlib
import ssl
from typing import Any

import grpc

from mixwell.wire.certificates import check_authorities, check_key_pair
from mixwell_server.access.watched import Watched
from mixwell_server.base.logs import Context


def watch_certificates(cert: str, key: str, client_ca: str | None) -> Watched[Any]:
    def parse(chain: bytes, private_key: bytes, authorities: bytes | None = None) -> Any:
        check_key_pair("--tls-cert", cert, "--tls-key", key)
        if client_ca:
            check_authorities("--tls-client-ca", client_ca)
        return grpc.ssl_server_certificate_configuration([(private_key, chain)], authorities)

    paths = {"--tls-cert": cert, "--tls-key": key} | ({"--tls-client-ca": client_ca} if client_ca else {})
    return Watched(paths, parse)


def server_credentials(certificates: Watched[Any], mutual: bool) -> grpc.ServerCredentials:
    """Credentials that give each new connection the latest certificates."""
    in_use = certificates.value

    def changed() -> Any:
        nonlocal in_use
        previous, in_use = in_use, certificates.value
        return None if in_use is previous else in_use

    return grpc.dynamic_ssl_server_credentials(in_use, changed, require_client_authentication=mutual)


def certificate_owner(context: Context) -> str:
    """The common name; else the first alternative name; else a digest, which no renewal keeps."""
    facts: Any = context.auth_context()
    for name in *facts.get("x509_common_name", ()), *facts.get("x509_subject_alternative_name", ()):
        if name:  # gRPC reports a missing common name as an empty one
            return name.decode(errors="backslashreplace")
    certificate = ssl.PEM_cert_to_DER_cert(facts["x509_pem_cert"][0].decode())
    return f"sha256:{hashlib.sha256(certificate).hexdigest()}"
