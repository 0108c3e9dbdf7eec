"""Each tenant's `max_requests`."""

from collections import Counter
from contextlib import ExitStack

from grpc import StatusCode

from headway.common.errors import RequestError
from headway.router.tenants import Tenant


class Quotas:
    """It counts the requests of tenants with no limit too, since a reload can give them one."""

    def __init__(self) -> None:
        self._open = Counter[str]()

    def take(self, tenant: Tenant, count: int) -> list[ExitStack]:
        """A place for each of a call's completions, until it is closed. Raises RequestError."""
        taken, limit = self._open[tenant.name], tenant.max_requests
        if limit is not None and taken + count > limit:
            raise RequestError(
                StatusCode.RESOURCE_EXHAUSTED,
                f"this tenant may have {limit} requests waiting or running (max_requests): "
                f"it has {taken}, and the call would add {count}",
            )
        self._open[tenant.name] += count
        places = [ExitStack() for _ in range(count)]
        for place in places:
            place.callback(self._give_back, tenant.name)
        return places

    def _give_back(self, tenant: str) -> None:
        self._open[tenant] -= 1
        if not self._open[tenant]:
            del self._open[tenant]
