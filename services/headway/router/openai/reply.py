"""Sends a call's completions: as one JSON body, or as server-sent events."""

import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headway.common.errors import RequestError
from headway.common.process import until_first
from headway.common.responses import join_responses
from headway.router.core import Part
from headway.router.openai.choices import Json
from headway.router.openai.errors import ApiError
from headway.router.openai.schema import Shared
from headway.v1.inference_pb2 import GenerateResponse, Usage

# Only ASCII: some clients split lines at U+2028 and the like.
_dumps = json.JSONEncoder(separators=(",", ":")).encode


class Choice(Protocol):
    def render(self, response: GenerateResponse) -> Json | None: ...


class Reply(Response):
    """The status is sent only with the first token, so a request that is refused gets its code.
    A client that leaves, even before then, cancels its requests."""

    def __init__(
        self,
        body: Shared,
        head: Json,
        parts: AsyncGenerator[Part],
        new_choice: Callable[[int], Choice],
    ) -> None:
        super().__init__()
        self._request, self._head, self._parts, self._new_choice = body, head, parts, new_choice
        self._usage, self._begun = Usage(), False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            try:
                async with aclosing(self._parts):
                    await (self._stream(send) if self._request.stream else self._whole(send))
            except RequestError as error:
                if self._begun:
                    await self._write(send, _event(ApiError.of(error).body), last=True)
                else:
                    await ApiError.of(error).response()(scope, receive, send)

        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await until_first(answer(), client_leaves())

    async def _whole(self, send: Send) -> None:
        gathered = defaultdict[int, list[GenerateResponse]](list)
        async for index, response in self._parts:
            gathered[index].append(response)
        choices = [
            self._render(index, self._new_choice(index), join_responses(gathered[index]))
            for index in sorted(gathered)
        ]
        body = self._head | {"choices": choices, "usage": self._usage_so_far()}
        await self._write(send, _dumps(body), last=True)

    async def _stream(self, send: Send) -> None:
        options = self._request.stream_options
        counted = options is not None and options.include_usage
        head = self._head | ({"usage": None} if counted else {})
        choices: dict[int, Choice] = {}
        early = defaultdict[int, list[GenerateResponse]](list)  # Scores of a prompt.
        async for index, response in self._parts:
            if index not in choices:
                early[index].append(response)
                if not response.token_ids:
                    continue
                choices[index], response = self._new_choice(index), join_responses(early.pop(index))
            if (choice := self._render(index, choices[index], response)) is not None:
                await self._write(send, _event(head | {"choices": [choice]}))
        usage = _event(head | {"choices": [], "usage": self._usage_so_far()}) if counted else ""
        await self._write(send, f"{usage}data: [DONE]\n\n", last=True)

    def _render(self, index: int, choice: Choice, response: GenerateResponse) -> Json | None:
        rendered = choice.render(response)
        if response.finish_reason:
            self._usage.completion_tokens += response.usage.completion_tokens
            if index % self._request.n == 0:  # A prompt counts once.
                self._usage.prompt_tokens += response.usage.prompt_tokens
                self._usage.cached_tokens += response.usage.cached_tokens
        return None if rendered is None else {"index": index} | rendered

    def _usage_so_far(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    async def _write(self, send: Send, text: str, *, last: bool = False) -> None:
        if not self._begun:
            self._begun = True
            headers = {"content-type": "application/json", "content-length": str(len(text))}
            if self._request.stream:
                headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
                headers["x-accel-buffering"] = "no"  # Or nginx would hold tokens back.
            headers["x-request-id"] = self._head["id"]
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})


def _event(value: Any) -> str:
    return f"data: {_dumps(value)}\n\n"
