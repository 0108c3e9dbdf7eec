"""Puts a chat's earlier calls and thoughts into the form that the model's template accepts."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count

from headway.common.errors import RequestError
from headway.router.text.chat_template import Verbatim, Written
from headway.router.text.json_text import Json, read_object
from headway.router.text.tool_formats import deepseek, harmony, kimi
from headway.router.text.tool_formats.format import JSON_LIST, ToolFormat
from headway.v1.inference_pb2 import ToolCall

SHORT_ID_LENGTH = 9  # Mistral's templates refuse any other.

_DEMANDS_SHORT_IDS = re.compile(rf"id\s*\|\s*length\s*!=\s*{SHORT_ID_LENGTH}\b")
_DEMANDS_NO_CONTENT = re.compile(r"'assistant' and \w+(\.content|\['content'\]) is none")


def earlier_call(call: ToolCall) -> Json:
    """In OpenAI's form, with the arguments' own `text` beside it. Those that are no JSON object
    stay a string: a malformed call comes back along with its error."""
    text = "{}" if call.arguments.strip() in ("", "null") else call.arguments
    function: Json = {"name": call.name, "arguments": text}
    with suppress(RequestError):
        function["arguments"] = read_object(text, "arguments")
    return {"id": call.id, "type": "function", "function": function, "text": text}


def fit_history(messages: Sequence[Json], format: ToolFormat | None, template: str) -> list[Json]:
    """A message is fitted alike at every turn, so that the prefix cache still finds it."""
    fitted = list(messages)
    if format is kimi.FORMAT:
        fitted = list(_with_numbered_ids(fitted))
    if format is not None and format.is_single and "tool_calls" in template:
        fitted = list(one_call_each(fitted))
    if _DEMANDS_SHORT_IDS.search(template):
        fitted = [_with_short_ids(message) for message in fitted]
    if "tool_calls" not in template:
        fitted = [with_calls_spelt(message, format, template) for message in fitted]
    if format is harmony.FORMAT:
        fitted = [_as_written(_with_preamble_as_thought(message)) for message in fitted]
    if format is deepseek.FORMAT and _DEMANDS_NO_CONTENT.search(template):
        fitted = [part for message in fitted for part in text_then_calls(message, None)]
    if "[THINK]" in template and "reasoning_content" not in template:
        fitted[:-1] = map(_with_thought_as_part, fitted[:-1])  # The last may be continued.
    return [with_each_call(message, lambda call: without(call, "text")) for message in fitted]


def without(fields: Json, name: str) -> Json:
    return {key: value for key, value in fields.items() if key != name}


def with_each_call(message: Json, change: Callable[[Json], Json]) -> Json:
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": list(map(change, message["tool_calls"]))}


def with_function(call: Json, **fields: object) -> Json:
    return call | {"function": call["function"] | fields}


def with_calls_spelt(message: Json, format: ToolFormat | None, template: str) -> Json:
    """Some templates, Granite's among them, would leave an assistant's calls out."""
    if "tool_calls" not in message:
        return message
    calls = [call["function"] | {"id": call["id"]} for call in message["tool_calls"]]
    spelt = format.spell(calls, template) if format else JSON_LIST.spell(calls)
    return without(message, "tool_calls") | {"content": message["content"] + spelt}


def _as_written(message: Json) -> Json:
    """Harmony has results and arguments as they came, but its template turns both into JSON."""

    def written(call: Json) -> Json:
        value, text = call["function"]["arguments"], call["text"]
        is_object = isinstance(value, dict)
        return with_function(call, arguments=Written(value, text) if is_object else Verbatim(text))

    if message["role"] == "tool":
        return message | {"content": Verbatim(message["content"])}
    return with_each_call(message, written)


def _with_numbered_ids(messages: list[Json]) -> Iterator[Json]:
    """Kimi's template writes a call's id and not its name, so the id must have the name in it."""
    numbers = count()
    renamed: dict[str, list[str]] = {}  # Some clients give all calls one id.

    def numbered(call: Json) -> Json:
        name, number = call["function"]["name"], next(numbers)
        id = call["id"] if kimi.is_id(call["id"], name) else f"{kimi.PREFIX}{name}:{number}"
        renamed.setdefault(call["id"], []).append(id)
        return call | {"id": id}

    for message in messages:
        if message["role"] == "tool" and (ids := renamed.get(message.get("tool_call_id", ""))):
            yield message | {"tool_call_id": ids.pop(0) if len(ids) > 1 else ids[0]}
            continue
        if "tool_calls" in message:
            renamed.clear()
        yield with_each_call(message, numbered)


def one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Several calls of one message become a message each, followed by that call's result."""
    waiting: dict[str, Json] = {}  # By id, the calls that have yet to be given their message.
    for message in messages:
        if message["role"] != "tool":
            yield from waiting.values()
            waiting.clear()
        elif message.get("tool_call_id") in waiting:
            yield waiting.pop(message["tool_call_id"])
        first, *others = message.get("tool_calls", [None])
        for index, call in enumerate(others):
            key = call["id"] if call["id"] not in waiting else f"{call['id']} {index}"
            waiting[key] = {"role": message["role"], "content": "", "tool_calls": [call]}
        yield message | {"tool_calls": [first]} if others else message
    yield from waiting.values()


def _with_short_ids(message: Json) -> Json:
    if "tool_call_id" in message:
        message = message | {"tool_call_id": _short(message["tool_call_id"])}
    return with_each_call(message, lambda call: call | {"id": _short(call["id"])})


def _short(id: str) -> str:
    if len(id) == SHORT_ID_LENGTH and id.isalnum():
        return id
    return hashlib.sha256(id.encode()).hexdigest()[:SHORT_ID_LENGTH]


def _with_preamble_as_thought(message: Json) -> Json:
    """gpt-oss's template refuses a call that comes with both a thought and text."""
    if not (message.get("tool_calls") and message.get("thinking") and message["content"]):
        return message
    return message | {"thinking": f"{message['thinking']}\n{message['content']}", "content": ""}


def text_then_calls(message: Json, no_text: str | None) -> Iterator[Json]:
    """DeepSeek's first templates write calls only for a message whose content is None."""
    if message["content"] or "tool_calls" not in message:
        yield without(message, "tool_calls")
    if "tool_calls" in message:
        calls = {"role": message["role"], "tool_calls": message["tool_calls"]}
        yield (calls if message["content"] else message) | {"content": no_text}


def _with_thought_as_part(message: Json) -> Json:
    """Mistral's templates look for a thought among the parts of the content."""
    if "thinking" not in message:
        return message
    thought = {"type": "thinking", "thinking": message["thinking"]}
    return message | {"content": [thought, {"type": "text", "text": message["content"]}]}
