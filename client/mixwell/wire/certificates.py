"""Checks PEM files before gRPC takes them: it reports a bad one only as a connection that failed."""

import ssl

from mixwell.errors import InvalidArgumentError


def check_authorities(name: str, path: str) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise InvalidArgumentError(f"{name} holds no certificate; give a file in PEM form") from None
    except OSError as error:
        raise _unreadable(name, error) from None


def check_key_pair(cert_name: str, cert: str, key_name: str, key: str) -> None:
    def refuse_password() -> str:
        raise InvalidArgumentError(f"{key_name} is encrypted; decrypt it with `openssl pkey`")

    check_authorities(cert_name, cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError as error:
        raise InvalidArgumentError(
            f"{key_name} is not a usable key for {cert_name} ({error.reason or 'no key found'}); give that "
            "certificate's own private key, in PEM form"
        ) from None
    except OSError as error:
        raise _unreadable(key_name, error) from None


def _unreadable(name: str, error: OSError) -> InvalidArgumentError:
    """The path is left out: it may be a key itself, given where its file belongs."""
    return InvalidArgumentError(f"{name} cannot be read ({error.strerror}); give the path of a PEM file")
