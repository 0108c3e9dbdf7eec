"""An HTTP request's body, charged to the budget from the moment that it is read."""

from collections.abc import Callable

from headway.common.errors import RequestError
from headway.common.network.rpc import PUBLIC_MESSAGE_BYTES
from headway.router.api.http_errors import ApiError
from headway.router.memory import Account, MemoryBudget


class Upload:
    """The connection fills it, since a thousand may each be read before any of their calls runs."""

    def __init__(self, budget: MemoryBudget, wake_call: Callable[[], None]) -> None:
        self._data = bytearray()
        self._account = Account(budget, self._drop)
        self._wake_call = wake_call

    def add(self, chunk: bytes) -> None:
        """The rest of a body that has been refused is thrown away."""
        if not self._account.open:
            return
        try:
            check_size(len(self._data) + len(chunk))
            self._account.admit(len(chunk), upload=True)
            self._data += chunk
        except RequestError as error:
            self._account.end(error.with_traceback(None))  # Its frames would keep the chunk.

    def check(self) -> None:
        if self._account.error is not None:
            raise self._account.error

    def take(self) -> bytes:
        """The caller pays for it from here on."""
        self.check()
        body = bytes(self._data)
        self.close()
        return body

    def close(self) -> None:
        self._data.clear()
        self._account.close()

    def _drop(self) -> None:
        self._data.clear()
        self._wake_call()


def check_size(size: int) -> None:
    if size > PUBLIC_MESSAGE_BYTES:
        message = f"the body is larger than {PUBLIC_MESSAGE_BYTES} bytes"
        raise ApiError(413, message, "body_too_large")
