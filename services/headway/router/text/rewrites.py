"""Ways to say a chat in fewer kinds of message, for templates that do not know them all."""

from collections.abc import Iterator
from itertools import groupby, takewhile

from headway.router.text.json_text import Json
from headway.router.text.tool_history import text_then_calls, with_each_call, with_function

INSTRUCTING = ("system", "developer")


def _joined(*messages: Json) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])


def _developer_as_system(messages: list[Json]) -> list[Json]:
    return [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]


def _first_instructions_joined(messages: list[Json]) -> list[Json]:
    first = list(takewhile(lambda message: message["role"] == "system", messages))
    return [first[0] | {"content": _joined(*first)}, *messages[len(first) :]] if first else messages


def _instructions_joined(messages: list[Json]) -> Iterator[Json]:
    for role, run in groupby(messages, lambda message: message["role"]):
        alike = list(run)
        yield from [{"role": role, "content": _joined(*alike)}] if role == "system" else alike


def _instructions_as_users(messages: list[Json]) -> list[Json]:
    """Each stays in its place, so that the cached prefix holds. Within a tool loop it joins a
    result: at a user's message there, Mistral's templates fail, and Qwen's drop the thoughts."""
    fitted: list[Json] = []
    for message in _instructions_joined(messages):
        last = fitted[-1] if fitted else message
        if {last["role"], message["role"]} in ({"system", "user"}, {"system", "tool"}):
            host = last if message["role"] == "system" else message
            fitted[-1] = host | {"content": _joined(last, message)}
        else:
            fitted.append(message)
    return [one | {"role": "user"} if one["role"] == "system" else one for one in fitted]


def _late_instructions_as_users(messages: list[Json]) -> list[Json]:
    kept = 1 if messages[0]["role"] == "system" else 0
    return [*messages[:kept], *_instructions_as_users(messages[kept:])]


# Each builds on those before it.
INSTRUCTION_STEPS = (
    _developer_as_system,
    _first_instructions_joined,
    _late_instructions_as_users,
    _instructions_as_users,
)


def arguments_as_objects(messages: list[Json]) -> list[Json]:
    """For templates that go through the arguments one by one."""

    def as_object(call: Json) -> Json:
        value = call["function"]["arguments"]
        return (
            with_function(call, arguments={"arguments": value}) if isinstance(value, str) else call
        )

    return [with_each_call(message, as_object) for message in messages]


def text_before_calls(messages: list[Json]) -> list[Json]:
    return [part for message in messages for part in text_then_calls(message, "")]


def earlier_text_before_calls(messages: list[Json]) -> list[Json]:
    """gpt-oss's template takes text beside a call for a thought, and drops it after an answer."""
    answers = (
        at for at, m in enumerate(messages) if m["role"] == "assistant" and "tool_calls" not in m
    )
    last = max(answers, default=0)
    return [*text_before_calls(messages[:last]), *messages[last:]]


def text_in_result(messages: list[Json]) -> Iterator[Json]:
    """For templates that show no text beside calls, and take only one answer to a question."""
    for at, message in enumerate(messages):
        before = messages[at - 1] if at else {}
        if message["role"] == "tool" and "tool_calls" in before:
            yield message | {"content": _joined(before, message)}
        else:
            yield message


def neighbours_joined(messages: list[Json]) -> Iterator[Json]:
    for (_, has_calls), group in groupby(messages, lambda one: (one["role"], "tool_calls" in one)):
        run = list(group)
        yield from run if has_calls else [run[0] | {"content": _joined(*run)}]


def results_as_users(messages: list[Json]) -> Iterator[Json]:
    return neighbours_joined([m | {"role": "user"} if m["role"] == "tool" else m for m in messages])
