"""The secret that the services of a mesh share: each call carries a proof of it.

A proof is an HMAC of the method's name. So whoever answers a call learns neither the secret, nor a
proof for any other method. It can reuse that one proof, which only mutual TLS prevents.
"""

import hmac
import inspect
import os
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health

from headway.common.errors import HeadwayError
from headway.common.network.refusals import Refusals

VARIABLE = "HEADWAY_MESH_SECRET"  # Never a flag, which `ps` would show.
PROOF_KEY = "headway-mesh-proof"
_CALL_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


class MeshSecret:
    def __init__(self, value: bytes) -> None:
        self._value = value

    def proof(self, method: str) -> str:
        return hmac.digest(self._value, method.encode(), "sha256").hex()

    def fault(self, call: grpc.HandlerCallDetails) -> str:
        """What is wrong with a call; empty if it may go on."""
        if call.method.startswith(f"/{health.SERVICE_NAME}/"):
            return ""
        shown = dict(call.invocation_metadata).get(PROOF_KEY)
        if shown is None:
            return f"the caller has no {VARIABLE}, and the called service has one"
        if not hmac.compare_digest(str(shown).encode(), self.proof(call.method).encode()):
            return f"the caller's {VARIABLE} is not that of the called service"
        return ""


def read_secret() -> MeshSecret | None:
    """Spaces and line ends around it do not count: a Secret made from a file has them."""
    if (value := os.environb.get(VARIABLE.encode())) is None:
        return None
    if not value.strip():
        raise HeadwayError(f"{VARIABLE} is empty: give it a long random value, or unset it")
    return MeshSecret(value.strip())


class ProvingChannel:
    """Stands in for a channel. An asyncio interceptor would cost a task for each message."""

    def __init__(self, channel: grpc.Channel | grpc.aio.Channel, secret: MeshSecret) -> None:
        self._channel = channel
        self._secret = secret

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._channel, name)

        def with_proof(method: str, *arguments: Any, **options: Any) -> Any:
            metadata = ((PROOF_KEY, self._secret.proof(method)),)
            return partial(member(method, *arguments, **options), metadata=metadata)

        return with_proof if name in _CALL_KINDS else member


class Guard(grpc.ServerInterceptor):
    """Looks at a call once, before any of its messages is read."""

    def __init__(self, secret: MeshSecret, refusals: Refusals) -> None:
        self._secret = secret
        self._refusals = refusals

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if not (fault := self._secret.fault(handler_call_details)):
            return continuation(handler_call_details)

        def refuse(requests: object, context: grpc.ServicerContext) -> None:
            self._refusals.as_server(context.peer(), fault)
            context.abort(grpc.StatusCode.UNAUTHENTICATED, fault)

        return grpc.stream_unary_rpc_method_handler(refuse)


class AsyncGuard(Guard, grpc.aio.ServerInterceptor):
    """An asyncio server awaits its interceptors. It runs a blocking handler on a thread."""

    async def intercept_service(  # type: ignore[override]
        self, continuation: Any, handler_call_details: Any
    ) -> Any:
        handler = super().intercept_service(continuation, handler_call_details)
        return await handler if inspect.isawaitable(handler) else handler
