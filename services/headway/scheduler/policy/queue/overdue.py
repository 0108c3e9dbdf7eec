"""Bounds how long priorities and shorter prompts can keep a request out of every batch."""

from collections import OrderedDict
from collections.abc import Iterator


class Overdue:
    """A request is overdue once it has been in no batch for `seconds`, and then goes first.

    Under overload nearly all are. So the overdue get at most every second batch and every second
    admission, oldest first, and priorities still decide the others.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: OrderedDict[int, float] = OrderedDict()  # By request, oldest first.
        self.led_last_batch = False
        self.took_last_admission = False

    def waits(self, request_id: int, since: float) -> None:
        self._since[request_id] = since

    def forget(self, request_id: int) -> None:
        self._since.pop(request_id, None)

    def oldest_first(self, now: float) -> Iterator[int]:
        """The requests that are overdue."""
        for request_id, since in self._since.items():
            if now - since < self._seconds:
                return
            yield request_id
