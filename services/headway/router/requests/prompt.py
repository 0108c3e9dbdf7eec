"""From a request's text, ids or messages to the token ids of its prompt."""

import re
from typing import Any

from headway.common.errors import invalid
from headway.common.network.rpc import PUBLIC_MESSAGE_BYTES
from headway.router.requests.limits import at_most, check_ids
from headway.router.text.chat_template import Chat
from headway.router.text.encoding import too_long
from headway.router.text.json_text import read_object
from headway.router.text.tool_history import earlier_call
from headway.router.text.tools import ToolUse
from headway.router.text.vocabulary import Prompt, Vocabulary
from headway.v1.inference_pb2 import ChatMessage, GenerateRequest

MAX_MESSAGES = 4096
MAX_DOCUMENTS = 4096
MAX_UNCUT_TOKENS = PUBLIC_MESSAGE_BYTES // 4  # Of a prompt that is only counted, or truncated.

_CHAT_FIELDS = ("chat_template_kwargs", "documents", "continue_final_message", "reasoning_effort")
_ROLE = re.compile(r"[\w.-]{1,64}", re.ASCII)


def make_prompt(
    request: GenerateRequest,
    tools: ToolUse | None,
    vocabulary: Vocabulary,
    context: int,
    *,
    must_fit: bool = True,
) -> Prompt:
    given = [name for name in ("prompt", "prompt_token_ids", "messages") if getattr(request, name)]
    if not given:
        raise invalid("the prompt is empty: set prompt, prompt_token_ids or messages")
    if len(given) > 1:
        raise invalid(f"{' and '.join(given)} are set; set only one")
    for name in _CHAT_FIELDS:
        if getattr(request, name) and not request.messages:
            raise invalid(f"{name} needs messages, not a prompt")
    kept = _tokens_kept(request, context)
    limit = max(context, MAX_UNCUT_TOKENS) if kept or not must_fit else context
    prompt = Prompt(request.prompt_token_ids)
    if request.prompt:
        add = request.add_special_tokens or not request.HasField("add_special_tokens")
        prompt = Prompt(vocabulary.encode(request.prompt, limit, add_special_tokens=add))
    elif request.messages:
        prompt = vocabulary.encode_chat(_chat(request, tools, vocabulary), tools, limit)
    if kept:
        prompt = prompt._replace(ids=prompt.ids[-kept:])
    if not prompt.ids:
        raise invalid("the prompt is empty once it is tokenised")
    most = context if must_fit else limit
    if len(prompt.ids) > most:  # Before anything else walks through them.
        raise too_long(f"{len(prompt.ids)} tokens", most)
    check_ids(given[0], prompt.ids, vocabulary)
    return prompt


def _tokens_kept(request: GenerateRequest, context: int) -> int | None:
    if not request.HasField("truncate_prompt_tokens"):
        return None
    kept = request.truncate_prompt_tokens
    if kept == -1:
        return max(1, context - max(1, request.max_tokens))
    if kept < 1:
        raise invalid(f"truncate_prompt_tokens is {kept}; it must be at least 1, or -1")
    return kept


def _chat(request: GenerateRequest, tools: ToolUse | None, vocabulary: Vocabulary) -> Chat:
    at_most("messages", len(request.messages), MAX_MESSAGES, "entries")
    at_most("documents", len(request.documents), MAX_DOCUMENTS, "entries")
    for index, message in enumerate(request.messages):
        if not _ROLE.fullmatch(message.role):
            raise invalid(f"messages[{index}].role must be a word, such as user or assistant")
    continues = request.continue_final_message
    if continues and request.add_generation_prompt:
        raise invalid("continue_final_message and add_generation_prompt cannot both be true")
    return Chat(
        messages=[_message(message) for message in request.messages],
        tools=tools.definitions if tools else (),
        documents=[read_object(text, "a document") for text in request.documents],
        variables=vocabulary.dialect.variables(request),
        add_generation_prompt=(
            request.add_generation_prompt
            if request.HasField("add_generation_prompt")
            else not continues
        ),
        continue_final_message=continues,
    )


def _message(message: ChatMessage) -> dict[str, Any]:
    """As chat templates expect it."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    fields |= {
        name: value for name in ("name", "tool_call_id") if (value := getattr(message, name))
    }
    if message.is_error:  # Templates have no place for the flag.
        fields["content"] = f"Error: the call failed.\n{message.content}"
    if message.reasoning:  # Templates have three names for it.
        fields |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
    if message.tool_calls:
        fields["tool_calls"] = list(map(earlier_call, message.tool_calls))
    return fields
