"""Reads certificates and keys, so that a bad one is named at start-up and not at each handshake."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from headway.common.errors import HeadwayError, first_line


class Identity(NamedTuple):
    key: bytes
    certificate: bytes


def read_identity(prefix: str, certificate: str | None, key: str | None) -> Identity | None:
    """From the flags `prefix`-cert and `prefix`-key. None if neither is set."""
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise HeadwayError(f"{prefix}-cert and {prefix}-key go together")
    identity = Identity(_read(f"{prefix}-key", key), _read(f"{prefix}-cert", certificate))

    def no_password() -> NoReturn:
        raise HeadwayError(f"{prefix}-key: {key} is encrypted; give a key without a passphrase")

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, no_password)
    except ssl.SSLError as error:
        raise HeadwayError(
            f"{prefix}-cert and {prefix}-key are not a PEM certificate and its key: "
            f"{first_line(error)}"
        ) from None
    return identity


def read_authorities(flag: str, path: str) -> bytes:
    content = _read(flag, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise HeadwayError(f"{flag}: {path} holds no PEM certificate") from None
    return content


def _read(flag: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise HeadwayError(f"{flag}: cannot read {path}: {error.strerror}") from None
