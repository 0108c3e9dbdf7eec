"""Reads certificates and keys, so that a bad one is named at once and not at each handshake."""

import ssl
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import grpc
from prometheus_client import CollectorRegistry, Gauge

from headway.common.errors import HeadwayError, first_line
from headway.common.network.reloading import Reloading

EXPIRY_METRIC = "headway_certificate_expiry_time_seconds"


class Identity(NamedTuple):
    key: bytes
    certificate: bytes
    authorities: bytes | None  # If set, the other side needs a certificate from one of these.
    expiry: float  # In Unix time.
    context: ssl.SSLContext  # For an HTTPS server.


def identity(
    prefix: str, certificate: str | None, key: str | None, authorities: str | None = None
) -> Reloading[Identity] | None:
    """From the flags `prefix`-cert, `prefix`-key and `prefix`-ca. None without the first two."""
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise HeadwayError(f"{prefix}-cert and {prefix}-key go together")
    paths = [certificate, key, *filter(None, [authorities])]
    return Reloading(paths, partial(_read_identity, prefix, certificate, key, authorities))


def read_authorities(flag: str, path: str) -> bytes:
    content = _read(flag, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError:
        raise HeadwayError(f"{flag}: {path} holds no PEM certificate") from None
    return content


def server_credentials(identity: Reloading[Identity]) -> grpc.ServerCredentials:
    """Each new connection gets the certificate that is on disk then."""
    shown = identity.current()

    def configuration() -> grpc.ServerCertificateConfiguration:
        pairs = [(shown.key, shown.certificate)]
        return grpc.ssl_server_certificate_configuration(pairs, shown.authorities)

    def if_changed() -> Any:  # The stubs omit that None means no change.
        nonlocal shown
        before, shown = shown, identity.current()
        return None if shown is before else configuration()

    is_mutual = shown.authorities is not None
    return grpc.dynamic_ssl_server_credentials(configuration(), if_changed, is_mutual)


def show_expiries(registry: CollectorRegistry, **identities: Reloading[Identity] | None) -> None:
    """Each name becomes the label `certificate`."""
    meaning = "When the certificate that new connections get expires."
    gauge = Gauge(EXPIRY_METRIC, meaning, ["certificate"], registry=registry)
    for name, one in identities.items():
        if one is not None:
            gauge.labels(name).set_function(partial(lambda one: one.current().expiry, one))


def _read_identity(prefix: str, certificate: str, key: str, authorities: str | None) -> Identity:
    from cryptography import x509  # Clients and services without TLS are spared the import.

    def no_password() -> NoReturn:
        raise HeadwayError(f"{prefix}-key: {key} is encrypted; give a key without a passphrase")

    secret, chain = _read(f"{prefix}-key", key), _read(f"{prefix}-cert", certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, no_password)
        expiry = x509.load_pem_x509_certificates(chain)[0].not_valid_after_utc
    except (OSError, ValueError) as error:
        raise HeadwayError(
            f"{prefix}-cert and {prefix}-key are not a PEM certificate and its key: "
            f"{first_line(error)}"
        ) from None
    if expiry.timestamp() < time.time():
        raise HeadwayError(f"{prefix}-cert: {certificate} expired at {expiry}")
    trusted = read_authorities(f"{prefix}-ca", authorities) if authorities else None
    return Identity(secret, chain, trusted, expiry.timestamp(), context)


def _read(flag: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise HeadwayError(f"{flag}: cannot read {path}: {error.strerror}") from None
