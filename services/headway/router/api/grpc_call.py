"""A gRPC call: reading its request, writing to it, and failing it, all within the budget."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import grpc
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from headway.common.errors import RequestError, invalid
from headway.common.network.rpc import PUBLIC_MESSAGE_BYTES, READ_MESSAGE_BYTES, UPLOAD_SECONDS
from headway.router.api.http_errors import ApiError
from headway.router.core import Router
from headway.router.memory import Account
from headway.router.requests.call import (
    Call,
    count_refusal,
    drop_tracebacks,
    echo_of,
    label_call,
    open_call,
)
from headway.router.tenants import UNKNOWN

Context = grpc.aio.ServicerContext[Any, Any]

READING_PERMITS = 16
PERMIT_SECONDS = 0.5
_PROBES = ("/grpc.health.v1.Health/", "/vllm.grpc.engine.VllmEngine/HealthCheck")


class GrpcWriter:
    """Gives up on a client that takes no message for `unread_seconds`."""

    def __init__(self, router: Router, context: Context) -> None:
        self._router = router
        self._context = context
        self._begun = False

    async def write(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._router.unread_seconds):
                # No status could follow headers that were sent as part of a stalled write.
                if not self._begun:
                    self._begun = True
                    await self._context.send_initial_metadata(_echo(self._context))
                await self._context.write(message)
        except TimeoutError:
            raise self._router.unread_error() from None


@asynccontextmanager
async def grpc_call(router: Router, context: Context) -> AsyncGenerator[Call]:
    """A failure becomes the call's status. gRPC cancels the task when the client leaves."""
    try:
        async with router.call(dict(context.invocation_metadata() or ())) as call:
            yield call
    except RequestError as error:
        # The status waits behind any unread message, and cannot be sent if the client leaves.
        with suppress(grpc.aio.InternalError):
            await abort(context, error)


async def abort(context: Context, error: RequestError) -> NoReturn:
    """Only a refusal that is worth sending again has retry-after, as over HTTP."""
    drop_tracebacks(error)
    headers = [(name.lower(), value) for name, value in ApiError.of(error).headers.items()]
    await context.abort(error.code, error.message, (*headers, *_echo(context)))


def _echo(context: Context) -> tuple[tuple[str, str], ...]:
    return tuple(echo_of(dict(context.invocation_metadata() or ())).items())


class Gate(grpc.aio.ServerInterceptor):
    """Checks a call's key, and then reads its request, since gRPC would take in any number at once.
    Web pages cannot make gRPC calls, so their origin needs no check.

    gRPC shows nothing of a message until it has all of it. So only a few are read at a time, and
    one that takes long gives up its permit, and is charged as if it had the largest size.
    """

    def __init__(self, router: Router) -> None:
        self._router = router
        self._permits = asyncio.Semaphore(READING_PERMITS)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # By peer.

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        headers = dict(handler_call_details.invocation_metadata)
        label_call(headers)
        tenant = UNKNOWN
        try:
            if not handler_call_details.method.startswith(_PROBES):
                tenant = self._router.tenants.identify(headers)
        except RequestError as error:
            count_refusal(self._router.metrics, error)
            # On the wire, this suits any method.
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        handler = await continuation(handler_call_details)
        if handler is None or handler.request_streaming:
            return handler

        async def serve(requests: object, context: Context) -> None:
            try:
                async with open_call(self._router.budget, self._router.metrics, {}) as call:
                    call.account.belong_to(tenant.name, tenant.weight)
                    request = await self._read(context, call.account)
            except RequestError as error:
                await abort(context, error)
            response = await (handler.unary_stream or handler.unary_unary)(request, context)
            if response is not None:
                await context.write(response)

        # On the wire, one request or response is a stream of one.
        parse = partial(_parse, handler.request_deserializer)
        return grpc.stream_stream_rpc_method_handler(serve, parse, handler.response_serializer)

    async def _read(self, context: Context, account: Account) -> Any:
        has_permit = True

        def return_permit() -> None:
            nonlocal has_permit
            has_permit = False
            self._permits.release()
            try:
                account.admit(READ_MESSAGE_BYTES, upload=True)
            except RequestError as error:
                account.end(error)

        # One call of each connection waits in the queue for permits, so connections take turns.
        async with self._turns.setdefault(context.peer(), asyncio.Lock()):
            await self._permits.acquire()
        timer = asyncio.get_running_loop().call_later(PERMIT_SECONDS, return_permit)
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                request = await context.read()
        except TimeoutError:
            late = f"the request did not arrive within {UPLOAD_SECONDS} s"
            raise RequestError(StatusCode.DEADLINE_EXCEEDED, late) from None
        except DecodeError:
            raise invalid("the request is not a message of the method's type") from None
        finally:
            timer.cancel()
            if has_permit:
                self._permits.release()
        if not isinstance(request, Message):
            raise invalid(f"no request arrived, or it had over {READ_MESSAGE_BYTES} bytes")
        return request


async def _refuse(error: RequestError, requests: object, context: Context) -> None:
    await abort(context, error)


def _parse(deserialize: Callable[[bytes], Message], data: bytes) -> Message:
    if len(data) > PUBLIC_MESSAGE_BYTES:
        raise invalid(f"the request is larger than {PUBLIC_MESSAGE_BYTES} bytes")
    return deserialize(data)
