"""One client's call, from its first byte to its last, whichever front end it came by."""

import asyncio
import logging
import re
import time
import traceback
from collections.abc import AsyncGenerator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from grpc import StatusCode

from headway.common.errors import RequestError, first_line
from headway.common.service.logs import Fields, call_fields, log_request
from headway.router.memory import Account, MemoryBudget
from headway.router.metrics import RequestMetrics
from headway.router.tenants import UNKNOWN, Tenant, fairness_id_of

MAX_LOGGED_LENGTH = 400
MAX_TRACEPARENT_LENGTH = 128
MAX_LABEL_LENGTH = 128

# Everything else is a fault, even if it is no Exception: a panic in a Rust library is not one.
INTERRUPTIONS = (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt, SystemExit)


@dataclass
class Call:
    arrived: float  # By time.monotonic.
    traceparent: str
    account: Account
    tenant: Tenant = UNKNOWN  # Until its key has been checked.
    fairness_id: str = ""
    request_id: str = ""
    started: bool = False  # From then on, each of its completions counts its own outcome.


def echo_of(headers: Mapping[str, str | bytes]) -> dict[str, str]:
    """The client's own x-request-id, as a header for the reply."""
    label = re.sub("[^ -~]", "?", str(headers.get("x-request-id", ""))[:MAX_LABEL_LENGTH]).strip()
    return {"x-request-id": label} if label else {}


def label_call(headers: Mapping[str, str | bytes]) -> None:
    """Puts that id in each log line of the call."""
    label = echo_of(headers).get("x-request-id")
    call_fields.set({"x_request_id": label} if label else {})


@asynccontextmanager
async def open_call(
    budget: MemoryBudget, metrics: RequestMetrics, headers: Mapping[str, str | bytes]
) -> AsyncGenerator[Call]:
    """Whatever goes wrong in the block is logged, and leaves it as a RequestError.

    If the call's account is ended, the block is interrupted wherever it waits.
    """
    scope = asyncio.timeout(None)
    call = Call(
        arrived=time.monotonic(),
        traceparent=str(headers.get("traceparent", ""))[:MAX_TRACEPARENT_LENGTH],
        account=Account(budget, lambda: scope.reschedule(0)),
        fairness_id=fairness_id_of(headers),
    )
    try:
        async with scope:
            yield call
    except INTERRUPTIONS:
        raise
    except BaseException as caught:
        error = call.account.error or as_request_error(caught, call.request_id)
        if not call.started:
            metrics.ended(error.code.name.lower(), call.tenant.name)
        log_failure(error, call.request_id, started=call.started)
        drop_tracebacks(caught)
        raise error.with_traceback(None) from None
    finally:
        call.account.close()


def drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold the request, often in a cycle that would outlast the account by far."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)  # A task keeps the traceback apart.
        error.__traceback__ = None
        error = error.__context__


def as_request_error(error: BaseException, request_id: str) -> RequestError:
    """A fault of ours is always logged, but without its message, which may quote the request."""
    if isinstance(error, RequestError):
        return error
    kind = type(error).__name__
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    fields: Fields = {"request_id": request_id, "error": kind, "at": place}
    log_request("the router failed on a request", fields, logging.ERROR)
    message = f"the router failed on this request with {kind}: {first_line(error)}"
    return RequestError(StatusCode.INTERNAL, message)


def count_refusal(metrics: RequestMetrics, error: RequestError) -> None:
    """For a call that is turned away before it is opened."""
    metrics.ended(error.code.name.lower())
    log_failure(error)


def log_failure(error: RequestError, request_id: str = "", *, started: bool = False) -> None:
    fields: Fields = {"request_id": request_id[:MAX_LOGGED_LENGTH]} if request_id else {}
    fields |= {"outcome": error.code.name.lower(), "cause": _cause(error)[:MAX_LOGGED_LENGTH]}
    log_request("a request failed" if started else "a request was refused", fields)


def _cause(error: RequestError) -> str:
    """After a colon may come the words of a template, a compiler or a library, which can quote the
    request. A front end's own errors, and those with a reason, quote only names."""
    quoting = (StatusCode.INVALID_ARGUMENT, StatusCode.INTERNAL)
    if type(error) is RequestError and error.code in quoting and not error.reason:
        return error.message.partition(": ")[0]
    return error.message
