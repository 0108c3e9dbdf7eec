"""The messages of a Messages request, and the chat that they stand for."""

import base64
import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import Field

from headway.router.api.bodies import Body, Echoed, JsonObject
from headway.router.api.history import History

_CARRIER = "thought:"  # Begins a signature that carries its thought.
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_REQUIRED = {
    "text": ("text",),
    "tool_reference": ("tool_name",),
    "thinking": ("thinking",),
    "redacted_thinking": (),  # Only the model that wrote it can read it.
    "fallback": (),  # It marks where one model took over from another.
    **dict.fromkeys(_CALLS, ("id", "name")),
    "tool_result": ("tool_use_id",),
}


class Part(Echoed):
    type: str
    text: str = ""
    tool_name: str = ""

    def check(self) -> None:
        if self.type not in ("text", "tool_reference"):
            self.refuse("type", f"a block of the type {self.type[:64]} is not supported")
        self.require(*_REQUIRED[self.type])

    @property
    def said(self) -> str:
        return self.text if self.type == "text" else f"The tool {self.tool_name} can be called."


Parts = Annotated[list[Part], Field(fail_fast=True)]


class ContentBlock(Part):
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: JsonObject = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | Parts | JsonObject = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"
    toolset_name: None = None
    # These have no bearing on the result.
    cache_control: Any = None
    caller: Any = None
    server_name: Any = None

    @classmethod
    def as_read(cls, fields: JsonObject) -> JsonObject:
        """The result of each hosted tool has a shape of its own, so the model gets its JSON."""
        kind, content = fields.get("type"), fields.get("content")
        if not isinstance(kind, str) or not kind.endswith("_tool_result"):
            return fields if isinstance(kind, str) and kind in _REQUIRED else {"type": kind}
        fields = fields | {"type": "tool_result"}
        if kind == "mcp_tool_result" or content is None:
            return fields
        is_error = isinstance(content, dict) and "error_code" in content
        text = json.dumps(_readable(content), ensure_ascii=False)
        return fields | {"content": text, "is_error": is_error}

    def check(self) -> None:
        if self.type not in _REQUIRED:
            super().check()
        self.require(*_REQUIRED[self.type])
        if self.type in _CALLS:
            self.require_if_misspelt("input")
        elif self.type == "tool_result":
            self.require_if_misspelt("content", "text")


class TurnConfig(Body):
    effort: str = ""


class Turn(Echoed):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[ContentBlock], Field(fail_fast=True)] = Field(default=[])
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: TurnConfig = TurnConfig()

    def check(self) -> None:
        if self.role != "system" or not self.output_config.effort:
            self.require("content")


def texts(content: str | list[Part] | JsonObject) -> list[str]:
    if isinstance(content, list):
        return [part.said for part in content]
    return [content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)]


def add_turns(history: History, turns: list[Turn]) -> None:
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    for index, turn in enumerate(turns):
        if turn.clear_at == "next_user_message" and index < last_user:
            continue
        if isinstance(turn.content, str):
            history.add_text(turn.role, turn.content)
        else:
            for block in turn.content:
                _add_block(history, turn.role, block)


def _add_block(history: History, role: str, block: ContentBlock) -> None:
    if block.type in ("text", "tool_reference"):
        history.add_text(role, block.said)
    elif block.type == "thinking":
        history.add_thought(block.thinking or _hidden_thought(block.signature))
    elif block.type in _CALLS:
        history.add_call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
    elif block.type == "tool_result":
        history.add_result(
            block.tool_use_id,
            "\n".join(texts(block.content)),
            is_error=block.is_error or block.status == "failed",
            is_whole=block.status != "running",
        )


def signature(thought: str, *, is_hidden: bool) -> str:
    """It is never checked, but clients do not send a thought back without it. That of a hidden
    thought carries it, so that the model has it again at the next turn."""
    if not thought:
        return ""
    if is_hidden:
        return _CARRIER + base64.b64encode(thought.encode()).decode()
    return hashlib.sha256(thought.encode()).hexdigest()


def _hidden_thought(signature: str) -> str:
    """Empty if the signature is another server's."""
    try:
        _, data = signature.split(_CARRIER)
        return base64.b64decode(data).decode()
    except ValueError:
        return ""


def _readable(value: Any) -> Any:
    """Without what only Anthropic can decrypt."""
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items() if "encrypted_" not in key}
    return list(map(_readable, value)) if isinstance(value, list) else value
