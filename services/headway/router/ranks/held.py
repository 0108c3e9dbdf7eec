"""The requests that the router has accepted, and that are at no rank."""

from contextlib import ExitStack

from grpc import StatusCode

from headway.common.errors import RequestError
from headway.common.shares import OVER_SHARE, Claimant, Shares
from headway.router.memory import Account


class Held:
    def __init__(self) -> None:
        self.shares = Shares()
        self._yielding: dict[ExitStack, tuple[str, Account]] = {}  # With the tenant; oldest first.

    def place(self, claimant: Claimant, account: Account | None = None) -> ExitStack:
        """Counts one request until it is closed. With its call's account, it may be displaced."""
        place = ExitStack()
        self.shares.add(claimant.tenant, 1, claimant.weight)
        place.callback(self.shares.add, claimant.tenant, -1, claimant.weight)
        if account is not None:
            self._yielding[place] = claimant.tenant, account
            place.callback(self._yielding.pop, place)
        return place

    def displace(self, limit: int, claimant: Claimant) -> None:
        """Ends the newest request that may give way of a tenant over its share, if there is one."""
        for over in self.shares.over(limit, claimant):
            for place, (tenant, account) in reversed(self._yielding.items()):
                if tenant == over:
                    place.close()
                    cause = f"too many requests are waiting for a rank, and {OVER_SHARE}"
                    account.end(RequestError(StatusCode.RESOURCE_EXHAUSTED, cause))
                    return
