"""What /v1/responses sends."""

import itertools
import json
import time

from headway.common.errors import RequestError
from headway.router.api.blocks import Block, BlockReply, Events
from headway.router.api.bodies import JsonObject, served_name, validate
from headway.router.api.http_call import HttpWriter, dumps
from headway.router.api.http_errors import ApiError
from headway.router.api.openai.custom_tools import as_input
from headway.router.api.responses.items import CALLS
from headway.router.api.responses.requests import ResponsesRequest, settings, to_request
from headway.router.api.responses.tools import Callee
from headway.router.core import Router
from headway.router.requests.call import Call
from headway.v1.common_pb2 import FINISH_REASON_LENGTH
from headway.v1.inference_pb2 import GenerateResponse, Usage

_NAMES = {  # For each kind of item: how its ids begin, and what its text is called in events.
    "thought": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "function": ("fc", "function_call_arguments"),
    "custom": ("ctc", "custom_tool_call_input"),
    "local_shell": ("lsh", ""),
    "shell": ("sh", ""),
    "apply_patch": ("apc", ""),
    "tool_search": ("tsc", ""),
}
_ERRORS = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
_OVERFLOW = "context_length_exceeded"  # Codex shortens its history if it gets this code.


class ResponseReply(BlockReply):
    def __init__(self, router: Router, fields: JsonObject) -> None:
        body = validate(ResponsesRequest, fields)
        request = to_request(body)
        self._callees = body.toolbox.callees  # By the names that the model sees.
        rewritten = {name for name, callee in self._callees.items() if callee.type != "function"}
        super().__init__(router, request, stream=body.stream, whole_calls=rewritten)
        self._model = served_name(router, body.model)
        self._settings = dumps(settings(body, router.vocabulary.defaults))  # Smaller as JSON.
        # A thought then goes out whole as its summary, since some clients read no more.
        self._as_summary = bool(body.reasoning.summary or body.reasoning.generate_summary)
        self._created = int(time.time())
        self._numbers = itertools.count()

    async def send(self, call: Call, writer: HttpWriter) -> None:
        call.account.admit(len(self._settings))
        await super().send(call, writer)

    def spell(self, event: JsonObject) -> str:
        return super().spell(event | {"sequence_number": next(self._numbers)})

    def begin(self, first: GenerateResponse) -> Events:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._response("in_progress")}

    def open(self, block: Block) -> Events:
        if self._text_name(block):
            yield self._item_event("added", block)
        if block.kind != "call":
            yield self._part_event("added", block)

    def extend(self, block: Block, text: str) -> Events:
        if self._text_name(block):
            delta = as_input(text) if self._kind(block) == "custom" else text
            yield self._text_event("delta", block, delta=delta)

    def close(self, block: Block) -> Events:
        if block.kind != "call":
            yield self._text_event("done", block, text=block.text)
            yield self._part_event("done", block)
        elif self._kind(block) == "function":
            name = self._callees[block.name].name
            yield self._text_event("done", block, name=name, arguments=block.text)
        elif self._kind(block) == "custom":
            yield self._text_event("done", block, input=as_input(block.text))
        else:  # It has no text to stream, so even its first event has the arguments.
            yield self._item_event("added", block)
        yield self._item_event("done", block)

    def end(self, last: GenerateResponse) -> Events:
        response = self.whole(last)
        yield {"type": f"response.{response['status']}", "response": response}

    def whole(self, last: GenerateResponse) -> JsonObject:
        is_cut = last.finish_reason == FINISH_REASON_LENGTH
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "completed_at": None if is_cut else int(time.time()),
            "output": [self._item(block) for block in self.blocks],
            "usage": _usage(last.usage),
            "system_fingerprint": last.system_fingerprint,
        }

    def error_event(self, error: RequestError) -> str:
        code = _ERRORS.get(ApiError.of(error).status, "server_error")
        code = _OVERFLOW if error.reason == _OVERFLOW else code
        response = self._response("failed") | {"error": {"code": code, "message": error.message}}
        return self.spell({"type": "response.failed", "response": response})

    def _response(self, status: str) -> JsonObject:
        return {
            "id": self.request.request_id,
            "object": "response",
            "created_at": self._created,
            "completed_at": None,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **json.loads(self._settings),
        }

    def _kind(self, block: Block) -> str:
        return self._callees[block.name].type if block.kind == "call" else block.kind

    def _text_name(self, block: Block) -> str:
        return "reasoning_summary_text" if self._is_summary(block) else _NAMES[self._kind(block)][1]

    def _id(self, block: Block) -> str:
        prefix, _ = _NAMES[self._kind(block)]
        return f"{prefix}_{self.request.request_id.removeprefix('resp_')}{block.index}"

    def _item(self, block: Block, *, is_whole: bool = True) -> JsonObject:
        status = "incomplete" if block.is_cut else "completed"
        item = {"id": self._id(block), "status": status if is_whole else "in_progress"}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | _call(self._callees[block.name], block.text)
        content = [self._part(block)] if is_whole else []
        if self._is_summary(block):
            return item | {"type": "reasoning", "summary": content}
        if block.kind == "thought":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _item_event(self, stage: str, block: Block) -> JsonObject:
        item = self._item(block, is_whole=stage == "done")
        return {"type": f"response.output_item.{stage}", "output_index": block.index, "item": item}

    def _text_event(self, stage: str, block: Block, **fields: object) -> JsonObject:
        scores: JsonObject = {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{self._text_name(block)}.{stage}", block, **fields) | scores

    def _part_event(self, stage: str, block: Block) -> JsonObject:
        name = "reasoning_summary_part" if self._is_summary(block) else "content_part"
        return self._event(f"{name}.{stage}", block, part=self._part(block))

    def _event(self, name: str, block: Block, /, **fields: object) -> JsonObject:
        place = {"item_id": self._id(block), "output_index": block.index}
        index = "summary_index" if self._is_summary(block) else "content_index"
        part = {} if block.kind == "call" else {index: 0}
        return {"type": f"response.{name}", **place, **part, **fields}

    def _part(self, block: Block) -> JsonObject:
        if block.kind == "thought":
            kind = "summary_text" if self._as_summary else "reasoning_text"
            return {"type": kind, "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}

    def _is_summary(self, block: Block) -> bool:
        return self._as_summary and block.kind == "thought"


def _call(callee: Callee, arguments: str) -> JsonObject:
    names = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
    if callee.type == "function":
        return {"type": "function_call", "arguments": arguments} | names
    if callee.type == "custom":
        return {"type": "custom_tool_call", "input": as_input(arguments)} | names
    kind, given = f"{callee.type}_call", json.loads(arguments or "{}")
    if callee.type == "local_shell":
        given |= {"type": "exec", "env": {}}
    where = {"execution": "client"} if callee.type == "tool_search" else {}
    return {"type": kind, CALLS[kind]: given} | where


def _usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
