"""One budget for the memory that calls hold in the router.

A call is charged for what it holds now, never for what it may come to hold. Part of that is its
*backlog*: an unfinished upload, and output that is unread or being gathered. When room runs out,
large new requests are refused first. Then calls are ended: uploads if they hold more than waiting
output does, and otherwise calls with output. Among those, the largest backlog goes first, so a
stream whose client keeps up is the last to suffer. Before a tenant under its share is refused, one
that is over its share loses its largest calls that have had no token.
"""

import ctypes
from collections.abc import Callable

from grpc import StatusCode

from headway.common.errors import RequestError
from headway.common.shares import OVER_SHARE, Shares

SMALL_BYTES = 256 << 10
MESSAGE_BYTES = 512  # A protobuf message of its own: an arena and a Python object.
TOO_LARGE = "request_too_large"

_FLAG = "--request-memory-mib"
_M_MMAP_THRESHOLD = -3


def return_large_buffers() -> None:
    """By default glibc keeps freed buffers for the thread that made them, so a burst would take
    the budget once for reading and again for parsing."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 10)


def parsed_bytes(serialised_bytes: int) -> int:
    """About what a protobuf message that is mostly numbers takes once it is parsed."""
    return MESSAGE_BYTES + 3 * serialised_bytes


class MemoryBudget:
    """`used` is the sum of what the open accounts hold, and never exceeds `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.call_limit = limit // 2
        self.large_ceiling = limit * 3 // 4  # A large request gets in only below this.
        self.small_ceiling = limit * 7 // 8  # The rest is for the output of running calls.
        self.used = 0
        self.accounts: dict[Account, None] = {}  # The open ones, oldest first.

    def make_room(self, size: int, ceiling: int, backlog: int, *, for_output: bool) -> bool:
        """Ends calls until `size` more fits, but none whose backlog is as small as the claimant's.

        There is one exception: an upload of any size gives way to a running call's output.
        """
        while self.used + size > ceiling:
            largest = max(self._main_holders(), key=lambda account: account.backlog)
            if largest.backlog <= backlog and not (for_output and largest.uploading):
                return False
            largest.end(self.overrun())
        return True

    def take_share(self, size: int, ceiling: int, claimant: "Account") -> bool:
        """Ends other tenants' calls until `size` more fits, if the claimant's share has room."""
        shares = Shares((one.tenant, one.held, one.weight) for one in self.accounts)
        if not claimant.tenant or shares.owed(ceiling, claimant) < size:
            return False
        over = shares.over(ceiling, claimant)
        for account in sorted(self.accounts, key=lambda one: one.held)[::-1]:
            if account.tenant in over and account.held and not account.answered:
                shares.add(account.tenant, -account.held, account.weight)
                account.end(self.over_share())
                if self.used + size <= ceiling:
                    return True
                over = shares.over(ceiling, claimant)
        return False

    def _main_holders(self) -> list["Account"]:
        """The uploads if they hold more than all waiting output does, or else the other calls."""
        uploads = [account for account in self.accounts if account.uploading]
        others = [account for account in self.accounts if not account.uploading]
        uploaded = sum(account.held for account in uploads)
        return uploads if uploaded > sum(account.backlog for account in others) else others

    def full(self) -> RequestError:
        message = f"the router's {self.limit >> 20} MiB for requests are in use ({_FLAG})"
        return RequestError(StatusCode.RESOURCE_EXHAUSTED, message)

    def overrun(self) -> RequestError:
        message = f"{self.full().message}, and this call had the most data waiting"
        return RequestError(StatusCode.RESOURCE_EXHAUSTED, message)

    def over_share(self) -> RequestError:
        message = f"{self.full().message}, and {OVER_SHARE}"
        return RequestError(StatusCode.RESOURCE_EXHAUSTED, message)

    def too_large(self) -> RequestError:
        message = (
            f"the call needs over {self.call_limit >> 20} MiB of the router's memory, which is "
            f"half of {_FLAG}; ask for less at once, or stream the reply and keep reading it"
        )
        return RequestError(StatusCode.INVALID_ARGUMENT, message, TOO_LARGE)


class Account:
    """What one call holds. Once it is closed or ended, it holds nothing."""

    def __init__(self, budget: MemoryBudget, on_end: Callable[[], None]) -> None:
        """`on_end` must make the call let go of its memory soon."""
        self.budget = budget
        self._on_end = on_end
        self.tenant = ""  # Until it has shown a key.
        self.weight = 1.0
        self.answered = False  # Whether the call has had a token.
        self.held = 0
        self.backlog = 0  # A part of `held`.
        self.uploading = False  # Whether that backlog is an unfinished upload.
        self.error: RequestError | None = None  # Why it was ended.
        budget.accounts[self] = None

    @property
    def open(self) -> bool:
        return self in self.budget.accounts

    def belong_to(self, tenant: str, weight: float) -> None:
        self.tenant, self.weight = tenant, weight

    def admit(self, size: int, *, upload: bool = False) -> None:
        """Charges for a request, or raises RequestError. An upload counts as backlog."""
        budget = self.budget
        if not self.open:
            raise budget.full()
        if self.held + size > budget.call_limit:
            raise budget.too_large()
        if self.held + size > SMALL_BYTES:
            ceiling = budget.large_ceiling
            fits = budget.used + size <= ceiling
        else:
            ceiling = budget.small_ceiling
            fits = budget.make_room(size, ceiling, self.held + size, for_output=False)
        if not (fits or budget.take_share(size, ceiling, self)):
            raise budget.full()
        self.held += size
        budget.used += size
        if upload:
            self.backlog += size
            self.uploading = True

    def buffer(self, size: int) -> None:
        """Charges for output, which exists already. If there is no room, some call is ended."""
        budget = self.budget
        if not self.open:
            return
        self.uploading = False
        if self.held + size > budget.call_limit:
            self.end(budget.too_large())
        elif budget.make_room(size, budget.limit, self.backlog + size, for_output=True):
            self.held += size
            self.backlog += size
            budget.used += size
        else:
            self.end(budget.overrun())

    def reserve(self, size: int) -> None:
        """The same for a caller that can stop. Raises RequestError if this call has been ended."""
        self.buffer(size)
        if self.error is not None:
            raise self.error

    def release(self, size: int) -> None:
        """Gives back some of the backlog."""
        if self.open:
            self.held -= size
            self.backlog -= size
            self.budget.used -= size
            self.uploading = self.uploading and self.backlog > 0

    def end(self, error: RequestError) -> None:
        if self.open:
            self.error = error
            self.close()
            self._on_end()

    def close(self) -> None:
        self.budget.accounts.pop(self, None)
        self.budget.used -= self.held
        self.held = 0
        self.backlog = 0
