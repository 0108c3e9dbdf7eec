"""Who may use the public ports."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from ipaddress import ip_address

import grpc

from headway.common.errors import HeadwayError, RequestError
from headway.common.network import tls
from headway.common.network.addresses import is_loopback
from headway.common.options import API_KEY
from headway.router.settings import Listening
from headway.router.tenants import Tenants


class Security:
    def __init__(self, listening: Listening) -> None:
        """Raises HeadwayError for a bad file, or a port that would be open to anyone."""
        self.identity = tls.identity("--tls", listening.tls_cert, listening.tls_key)
        self.tenants = Tenants(listening)
        self.origins = listening.origins()
        self._hosts = ["localhost", "*.localhost", listening.host.lower(), *listening.hosts()]
        self._is_exposed = not is_loopback(listening.host)
        if self._is_exposed and not self.tenants.have_keys and not listening.no_api_key:
            raise HeadwayError(
                f"anyone who reaches --host {listening.host} could use the model: set {API_KEY}, "
                "--api-key-file or --tenants, or else pass --no-api-key"
            )

    def refuse_web_pages(self, headers: Mapping[str, str]) -> None:
        """Without a key, any page could call: from its own origin, or from one whose name it has
        pointed at this address."""
        if self.tenants.have_keys:
            return
        host = headers.get("host", "").lower()
        if host and not self._answers_to(host):
            raise _forbidden(f"the Host {host[:200]!r}", "--allowed-hosts")
        origin = headers.get("origin", "").lower()
        own = (f"http://{host}", f"https://{host}")
        if origin and origin not in (*own, *self.origins) and "*" not in self.origins:
            raise _forbidden(f"a web page with the Origin {origin[:200]!r}", "--allowed-origins")

    def _answers_to(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if any(fnmatchcase(name.removesuffix("."), pattern) for pattern in self._hosts):
            return True
        try:
            address = ip_address(name)  # No page can point that elsewhere.
        except ValueError:
            return False
        return self._is_exposed or address.is_loopback or address.is_unspecified


def _forbidden(what: str, flag: str) -> RequestError:
    message = f"this server has no API key, so it refuses {what}: add that to {flag}, or set a key"
    return RequestError(grpc.StatusCode.PERMISSION_DENIED, message)
