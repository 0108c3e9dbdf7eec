"""What /v1/messages and /v1/messages/count_tokens send."""

import json

from headway.common.errors import RequestError
from headway.router.api.anthropic.requests import CountTokensRequest, MessagesRequest, to_request
from headway.router.api.anthropic.turns import signature
from headway.router.api.blocks import Block, BlockReply, Events
from headway.router.api.bodies import JsonObject, served_name, validate
from headway.router.api.http_call import HttpWriter, Reply, dumps
from headway.router.api.http_errors import ApiError
from headway.router.api.tokenizing import prompt_ids
from headway.router.core import Router
from headway.router.requests.call import Call
from headway.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_TOOL_CALLS
from headway.v1.inference_pb2 import GenerateResponse, Usage

_DELTAS = {  # For each kind of block: the type of its deltas, and their field.
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_NEVER_SET = dict.fromkeys(("container", "stop_details"))


class CountReply(Reply):
    def __init__(self, router: Router, fields: JsonObject) -> None:
        body = validate(CountTokensRequest, fields)
        served_name(router, body.model)
        self._router = router
        self._request = to_request(body)

    async def send(self, call: Call, writer: HttpWriter) -> None:
        ids = await prompt_ids(self._router, self._request, call)
        await writer.write(dumps({"input_tokens": len(ids)}), last=True)


class MessageReply(BlockReply):
    def __init__(self, router: Router, fields: JsonObject) -> None:
        body = validate(MessagesRequest, fields)
        super().__init__(router, to_request(body), stream=body.stream)
        self._hides_thoughts = body.thinking is not None and body.thinking.display == "omitted"
        self._head = {"id": self.request.request_id, "type": "message", "role": "assistant"}
        self._head["model"] = served_name(router, body.model)

    async def send(self, call: Call, writer: HttpWriter) -> None:
        writer.headers["request-id"] = self.request.request_id
        await super().send(call, writer)

    def error_event(self, error: RequestError) -> str:
        return self.spell(ApiError.of(error).anthropic_body)

    def begin(self, first: GenerateResponse) -> Events:
        empty: JsonObject = {"content": [], "stop_reason": None, "stop_sequence": None} | _NEVER_SET
        message = self._head | empty | {"usage": _usage(first.usage)}
        yield {"type": "message_start", "message": message}

    def open(self, block: Block) -> Events:
        content = self._block(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def extend(self, block: Block, text: str) -> Events:
        if block.kind == "thought" and self._hides_thoughts:
            return
        kind, field = _DELTAS[block.kind]
        delta = {"type": kind, field: text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def close(self, block: Block) -> Events:
        if block.kind == "thought":
            delta = {"type": "signature_delta", "signature": self._block(block)["signature"]}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, last: GenerateResponse) -> Events:
        yield {"type": "message_delta", "delta": _stop(last), "usage": _usage(last.usage)}
        yield {"type": "message_stop"}

    def whole(self, last: GenerateResponse) -> JsonObject:
        content = [self._block(block) for block in self.blocks]
        return self._head | _stop(last) | {"content": content, "usage": _usage(last.usage)}

    def _block(self, block: Block) -> JsonObject:
        if block.kind == "call":
            arguments = json.loads(block.text or "{}")
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        return {
            "type": "thinking",
            "thinking": "" if self._hides_thoughts else block.text,
            "signature": signature(block.text, is_hidden=self._hides_thoughts),
        }


def _stop(last: GenerateResponse) -> JsonObject:
    reasons = {FINISH_REASON_LENGTH: "max_tokens", FINISH_REASON_TOOL_CALLS: "tool_use"}
    reason = reasons.get(last.finish_reason, "stop_sequence" if last.stop_string else "end_turn")
    return {"stop_reason": reason, "stop_sequence": last.stop_string or None} | _NEVER_SET


def _usage(usage: Usage) -> JsonObject:
    """Here, cached tokens are no part of the input tokens."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        "service_tier": "standard",
    }
