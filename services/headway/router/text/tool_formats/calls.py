"""Collects the calls that a format reads, whole and as deltas."""

import json
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from headway.common.errors import RequestError
from headway.router.text.json_text import read_value
from headway.router.text.reader import BrokenMarkup, Reader
from headway.v1.inference_pb2 import ToolCall, ToolCallDelta


def parse_json(text: str) -> Any:
    try:
        value = read_value(text, "a call")
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity.
    except (RequestError, ValueError):
        raise BrokenMarkup from None
    return value


class Calls:
    """A format calls `begin`, `write` for each piece of the arguments' JSON, and `finish`."""

    def __init__(
        self,
        reader: Reader,
        schemas: Mapping[str, Any],
        used_ids: Collection[str] = (),
        *,
        single: bool = False,
        enforced: Collection[str] = (),
    ) -> None:
        self._reader = reader
        self._schemas = schemas
        self._used_ids = set(used_ids)
        self._single = single
        self._enforced = enforced
        self._id = ""
        self._name = ""  # Empty between calls.
        self._arguments = ""
        self._sent = 0  # Characters of the arguments.
        self._announced = 0  # Calls that have had a delta.
        self._finished: list[ToolCall] = []
        self._deltas: list[ToolCallDelta] = []
        self.count = 0
        self.end = 0  # The reader's position after the last whole call. Up to there is no text.
        self.has_opener = False  # The markup began with its opener, outside a thought.

    @property
    def has_begun(self) -> bool:
        return bool(self._name)

    @property
    def is_enforced(self) -> bool:
        """Whether a grammar writes the call that has begun, so that it has no slips."""
        return self._name in self._enforced

    @property
    def is_full(self) -> bool:
        """Whether the request allows no more."""
        return self._single and self.count > 0

    @property
    def schema(self) -> Any:
        """Of the arguments of the call that has begun."""
        return self._schemas[self._name]

    def begin(self, name: object, id: str = "") -> None:
        """An id that the model wrote is kept if it is new, so that the next prompt repeats it."""
        if not isinstance(name, str) or name not in self._schemas:
            raise BrokenMarkup
        self._name = name
        self._id = id if id and id not in self._used_ids else f"call_{secrets.token_hex(12)}"
        self._used_ids.add(self._id)

    def write(self, text: str) -> None:
        self._arguments += text

    def finish(self) -> None:
        if not isinstance(parse_json(self._arguments), dict):
            raise BrokenMarkup
        self._send(len(self._arguments))
        self._finished.append(ToolCall(id=self._id, name=self._name, arguments=self._arguments))
        self.count += 1
        self.forget()
        self.end = self._reader.position

    def forget(self) -> None:
        self._name = ""
        self._arguments = ""
        self._sent = 0

    def take(self) -> tuple[list[ToolCall], list[ToolCallDelta]]:
        """What is new. A final brace is held back until its call is complete, so that the deltas
        of a call that breaks off never add up to JSON that a client would act on."""
        if self._arguments.startswith("{"):
            self._send(len(self._arguments.removesuffix("}")))
        new = self._finished, self._deltas
        self._finished = []
        self._deltas = []
        return new

    def _send(self, end: int) -> None:
        if end <= self._sent:
            return
        delta = ToolCallDelta(arguments=self._arguments[self._sent : end])
        if not self._sent:
            delta.id = self._id
            delta.name = self._name
            self._announced += 1
        delta.index = self._announced - 1
        self._deltas.append(delta)
        self._sent = end
