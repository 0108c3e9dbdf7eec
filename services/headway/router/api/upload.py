"""An HTTP request's body, charged to the budget from the moment that it is read."""

import asyncio

from headway.common.errors import RequestError
from headway.common.network.rpc import PUBLIC_MESSAGE_BYTES, UPLOAD_SECONDS
from headway.router.api.http_errors import ApiError
from headway.router.memory import Account, MemoryBudget
from headway.router.tenants import Tenant


class Upload:
    """The connection fills it, since a thousand may each be read before any of their calls runs."""

    def __init__(self, budget: MemoryBudget, tenant: Tenant, announced_bytes: int) -> None:
        self._data = bytearray()
        self._account = Account(budget, self.close)
        self._account.belong_to(tenant.name, tenant.weight)
        self.ended = asyncio.Event()  # It is whole, or has been refused.
        self._check_size(announced_bytes)

    def add(self, chunk: bytes) -> None:
        """The rest of a body that has been refused is thrown away."""
        self._check_size(len(self._data) + len(chunk))
        try:
            self._account.admit(len(chunk), upload=True)
            self._data += chunk
        except RequestError as error:
            self._account.end(error.with_traceback(None))  # Its frames would keep the chunk.

    def break_off(self) -> None:
        self._account.end(ApiError(408, "the client left before its body had been read"))

    async def take(self) -> bytes:
        """Waits for all of it. The caller pays for it from then on. Raises RequestError."""
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                await self.ended.wait()
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {UPLOAD_SECONDS} s") from None
        if self._account.error is not None:
            raise self._account.error
        body = bytes(self._data)
        self.close()
        return body

    def close(self) -> None:
        self._data.clear()
        self._account.close()
        self.ended.set()

    def _check_size(self, size: int) -> None:
        if size > PUBLIC_MESSAGE_BYTES:
            message = f"the body is larger than {PUBLIC_MESSAGE_BYTES} bytes"
            self._account.end(ApiError(413, message, "body_too_large"))
