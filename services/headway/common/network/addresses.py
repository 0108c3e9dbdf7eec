"""Addresses and listening sockets."""

import asyncio
import ipaddress
import os
import socket
from typing import Any

from headway.common.errors import HeadwayError

LOOPBACK = "127.0.0.1"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_address(address: str, flag: str) -> str:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise HeadwayError(f"{flag}: {address!r} is not HOST:PORT")
    return address


def split_addresses(text: str, flag: str) -> list[str]:
    """Reads a comma-separated list of distinct HOST:PORT addresses."""
    addresses = [check_address(part.strip(), flag) for part in text.split(",") if part.strip()]
    for address in addresses:
        if addresses.count(address) > 1:
            raise HeadwayError(f"{flag} names {address} twice")
    return addresses


async def resolve(address: str) -> list[str]:
    """Every address that HOST:PORT stands for; none if the name does not exist.

    Raises OSError if the answer is unknown. A host with both kinds of address is one service,
    not two, so IPv6 addresses count only where there is no IPv4 one.
    """
    host, _, port = address.rpartition(":")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_STREAM
        )
    except UnicodeError:
        return []
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
            return []
        raise
    family = min(entry[0] for entry in found)
    return sorted({join_address(str(e[4][0]), int(port)) for e in found if e[0] == family})


def is_loopback(host: str) -> bool:
    """Whether a server that listens there can be reached only from this machine."""
    return ipaddress.ip_address(_listening_address(host, 0)[1][0]).is_loopback


def reserve(host: str, port: int, *, like_grpc: bool = False) -> socket.socket:
    """Binds without listening; port 0 picks a free one.

    While the socket is open the system hands the port to nobody else, but a server that asks for
    it by number can still listen on it. `like_grpc`, a wildcard stands for IPv4 and IPv6 both.
    """
    family, address = _listening_address(host, port)
    is_dual = like_grpc and address[0] in ("0.0.0.0", "::") and socket.has_dualstack_ipv6()
    if is_dual:
        family, address = socket.AF_INET6, ("::", port)
    held = socket.socket(family)
    try:
        if is_dual:
            held.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(address)
    except OSError as error:
        held.close()
        cause = os.strerror(error.errno or 0).lower()
        raise HeadwayError(f"cannot listen on {join_address(host, port)}: {cause}") from None
    return held


def _listening_address(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise HeadwayError(f"cannot listen on {host!r}: no such host") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first.
    return family, address
