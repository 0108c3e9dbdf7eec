"""A service's log, as text or as JSON lines. No prompt or output ever goes into it."""

import json
import logging
import os
from contextvars import ContextVar
from datetime import UTC, datetime

from headway.common.service.process import DETAIL, SUPERVISED

Fields = dict[str, str | int | float]

# What each line about the present call carries, in whichever of the call's tasks it is logged.
call_fields: ContextVar[Fields] = ContextVar("call_fields")

_requests = logging.getLogger("headway.requests")


class _Formatter(logging.Formatter):
    def __init__(self, place: Fields, *, as_json: bool) -> None:
        super().__init__()
        self._place = place
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields: Fields = getattr(record, "fields", {})
        if self._as_json:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            head = {"time": time, "level": record.levelname, "message": super().format(record)}
            return json.dumps(head | self._place | fields)
        # json.dumps, so that a request id cannot start a line of its own.
        tail = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        group = self._place.get("group", "0")
        who = f"{self._place['service']} {self._place.get('rank', '')}".strip()
        who += "" if group == "0" else f" of group {group}"
        time = self.formatTime(record, "%H:%M:%S")
        return f"{time} {record.levelname} {who}: {super().format(record)}{tail}"


def start_log(place: Fields, *, as_json: bool, requests: bool) -> None:
    """`place` has the service, and any group and rank. Every line carries it."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(place, as_json=as_json))
    logging.getLogger().addHandler(handler)  # Libraries' warnings too.
    logging.addLevelName(DETAIL, "DETAIL")
    logging.getLogger("headway").setLevel(logging.INFO if SUPERVISED in os.environ else DETAIL)
    _requests.setLevel(logging.INFO if requests else logging.WARNING)


def logging_requests() -> bool:
    return _requests.isEnabledFor(logging.INFO)


def log_request(message: str, fields: Fields, level: int = logging.INFO) -> None:
    _requests.log(level, message, extra={"fields": fields | call_fields.get({})})
