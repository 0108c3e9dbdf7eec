"""Who may use the public ports."""

import hmac
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from headway.common import tls
from headway.common.errors import HeadwayError, RequestError
from headway.common.options import API_KEY
from headway.common.reloading import Reloading
from headway.router.requests.call import log_failure
from headway.router.settings import Listening

MAX_KEY_BYTES = 1024
REFUSAL = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
_PROBES = ("/grpc.health.v1.Health/", "/vllm.grpc.engine.VllmEngine/HealthCheck")


class Security(NamedTuple):
    key: bytes | None
    identity: Reloading[tls.Identity] | None

    def admits(self, authorization: str | bytes) -> bool:
        if self.key is None:
            return True
        given = authorization.encode() if isinstance(authorization, str) else authorization
        scheme, _, key = given.partition(b" ")
        return hmac.compare_digest(key.strip(), self.key) and scheme.lower() == b"bearer"


def read_security(listening: Listening) -> Security:
    identity = tls.identity("--tls", listening.tls_cert, listening.tls_key)
    source = API_KEY
    key = os.environb.get(API_KEY.encode())
    if listening.api_key_file is not None:
        source = f"--api-key-file {listening.api_key_file}"
        try:
            with Path(listening.api_key_file).open("rb") as file:
                key = file.read(2 * MAX_KEY_BYTES).removeprefix(b"\xef\xbb\xbf")
        except OSError as error:
            raise HeadwayError(f"{source}: {error.strerror}") from None
    if key is not None:
        key = key.strip()
        # An empty one is most likely a secret that failed to arrive, and must not open the door.
        if not 0 < len(key) <= MAX_KEY_BYTES or not all(33 <= byte <= 126 for byte in key):
            raise HeadwayError(
                f"{source} must hold one word of 1 to {MAX_KEY_BYTES} ASCII characters"
            )
    return Security(key, identity)


class KeyInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, security: Security) -> None:
        self._security = security

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if handler_call_details.method.startswith(_PROBES) or self._security.admits(authorization):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # On the wire, it suits any method.


async def _refuse(requests: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
    log_failure(RequestError(grpc.StatusCode.UNAUTHENTICATED, REFUSAL))
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)
