"""From OpenAI's request bodies to GenerateRequests."""

import json
from typing import Any

from headway.common.errors import invalid
from headway.router.api.bodies import JsonObject, make_tool
from headway.router.api.history import add_guidance
from headway.router.api.http_errors import ApiError
from headway.router.api.openai import schema
from headway.router.api.openai.custom_tools import as_arguments, custom_tool
from headway.router.core import MAX_COMPLETIONS
from headway.router.text.encoding import too_long
from headway.v1.inference_pb2 import ChatMessage, GenerateRequest, Tool, ToolCall

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for /v1/completions alone.
MAX_REPEATED_BYTES = 4 << 20


def check_prompt_length(fields: JsonObject, context: int) -> None:
    """Before a body is validated, since checking each of too many ids would hold up streams."""
    prompt = fields.get("prompt")
    is_cut = fields.get("truncate_prompt_tokens") is not None
    if isinstance(prompt, list) and len(prompt) > max(context, MAX_COMPLETIONS) and not is_cut:
        raise too_long(f"{len(prompt)} tokens", context)


def for_completions(body: schema.CompletionRequest) -> list[GenerateRequest]:
    fields = _shared(body)
    fields["logprobs"] = body.logprobs
    fields["add_special_tokens"] = body.add_special_tokens
    fields.setdefault("max_tokens", DEFAULT_COMPLETION_TOKENS)
    if body.echo or body.logprobs is not None:  # A token's text can depend on those before it.
        fields["return_prompt_token_ids"] = True
    if body.echo:
        if len({body.logprobs, body.prompt_logprobs} - {None}) > 1:
            raise invalid("with echo, logprobs and prompt_logprobs must be equal")
        fields.setdefault("prompt_logprobs", body.logprobs)
        fields["max_tokens"] = fields["max_tokens"] or 1  # With 0, that token is left out.
    prompts: Any = body.prompt
    if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
        prompts = [prompts]
    if len(prompts) > MAX_COMPLETIONS:
        raise invalid(f"prompt has {len(prompts)} entries; the limit is {MAX_COMPLETIONS}")
    if len(prompts) * GenerateRequest(**fields).ByteSize() > MAX_REPEATED_BYTES:
        raise invalid(f"the options, once for each prompt, are over {MAX_REPEATED_BYTES} bytes")
    name = "prompt" if isinstance(prompts[0], str) else "prompt_token_ids"
    return [GenerateRequest(**fields | {name: prompt}) for prompt in prompts]


def for_chat(body: schema.ChatRequest) -> list[GenerateRequest]:
    fields = _shared(body) | _choice_fields(body.tool_choice)
    if body.max_completion_tokens is not None:
        fields["max_tokens"] = body.max_completion_tokens
    if body.logprobs:
        fields["logprobs"] = body.top_logprobs or 0
    elif body.top_logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", None, "top_logprobs")
    _check_call_ids(body.messages)
    messages = list(map(_message, body.messages))
    named_schema = body.response_format and body.response_format.json_schema
    add_guidance(messages, body.verbosity, (named_schema and named_schema.description) or "")
    request = GenerateRequest(
        messages=messages,
        tools=map(_tool, body.tools),
        single_tool_call=not body.parallel_tool_calls,
        reasoning_effort=body.reasoning_effort or "",
        chat_template_kwargs=json.dumps(body.chat_template_kwargs or {}),
        documents=map(json.dumps, body.documents),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        **fields,
    )
    return [request]


def _shared(body: schema.Shared) -> dict[str, Any]:
    if body.best_of not in (None, 1, body.n):
        raise ApiError(400, "best_of above n is not supported", "unsupported_value", "best_of")
    fields = body.request_fields()
    for name in ("max_tokens", "prompt_logprobs"):
        if (value := getattr(body, name)) is not None:
            fields[name] = value
    if body.stream and body.prompt_logprobs is not None:
        raise ApiError(400, "prompt_logprobs cannot be streamed", None, "prompt_logprobs")
    fields["return_prompt_token_ids"] = body.return_token_ids
    if body.stream and body.stream_options is not None:
        fields["continuous_usage_stats"] = body.stream_options.continuous_usage_stats
    if body.response_format is not None and body.response_format.json_schema is not None:
        fields["lenient_schema"] = not body.response_format.json_schema.strict
    constraints = _constraints(body)
    if len(constraints) > 1:
        raise invalid("set only one constraint in response_format, structured_outputs and guided_*")
    return fields | dict(constraints)


def _constraints(body: schema.Shared) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    format = body.response_format
    outputs = body.structured_outputs or schema.StructuredOutputs()
    if format is not None and format.type == "json_schema":
        if format.json_schema is None:
            raise ApiError(400, "response_format lacks its json_schema", None, "response_format")
        found.append(("json_schema", json.dumps(format.json_schema.schema_)))
    elif format is not None and format.json_schema is not None:
        message = "response_format has a json_schema, so its type must be json_schema"
        raise ApiError(400, message, None, "response_format")
    if outputs.json_object or (format is not None and format.type == "json_object"):
        found.append(("json_object", True))
    for given in (outputs.json_, body.guided_json):
        if given is not None:
            found.append(("json_schema", given if isinstance(given, str) else json.dumps(given)))
    for name, value in (
        ("regex", outputs.regex),
        ("regex", body.guided_regex),
        ("grammar", outputs.grammar),
        ("grammar", body.guided_grammar),
        ("choice", outputs.choice),
        ("choice", body.guided_choice),
    ):
        if value is not None:
            found.append((name, {"texts": value} if name == "choice" else value))
    return found


def _choice_fields(choice: str | schema.ChosenTools | None) -> dict[str, Any]:
    if not isinstance(choice, schema.ChosenTools):
        return {"tool_choice": choice}
    allowed = choice.allowed_tools
    if allowed is None or choice.type != "allowed_tools":
        return {"tool_name": choice.name}
    names = [tool.name for tool in allowed.tools]
    if not names and allowed.mode == "required":
        raise ApiError(400, "tool_choice requires a call, but allows no tool", None, "tool_choice")
    return {"tool_choice": allowed.mode if names else "none", "allowed_tools": names}


def _check_call_ids(messages: list[schema.Message]) -> None:
    """Many templates need no ids, so a chat may do without any. If it has some, it needs all."""
    ids = {}
    for index, message in enumerate(messages):
        for at, call in enumerate(message.tool_calls):
            ids[f"messages[{index}].tool_calls[{at}].id"] = call.id
        if message.role == "tool":
            ids[f"messages[{index}].tool_call_id"] = message.tool_call_id
    if any(ids.values()) and not all(ids.values()):
        param = next(name for name, id in ids.items() if not id)
        raise ApiError(400, f"{param}: Field required", "invalid_value", param)


def _message(message: schema.Message) -> ChatMessage:
    content = message.content
    texts = [content] if isinstance(content, str) else [one.text or one.refusal for one in content]
    if message.refusal:
        texts = [*filter(None, texts), message.refusal]
    return ChatMessage(
        role="system" if message.role == "developer" else message.role,
        content="\n".join(texts),
        name=message.name,
        reasoning=message.reasoning or message.reasoning_content,
        tool_call_id=message.tool_call_id,
        is_error=message.is_error,
        tool_calls=map(_call, message.tool_calls),
    )


def _call(call: schema.ToolCall) -> ToolCall:
    made = getattr(call, call.type)
    arguments = as_arguments(made.input) if call.type == "custom" else made.arguments
    return ToolCall(id=call.id, name=made.name, arguments=arguments)


def _tool(tool: schema.Tool) -> Tool:
    given = getattr(tool, tool.type)
    if tool.type == "custom":
        return custom_tool(given.name, given.description, given.format)
    return make_tool(given.name, given.description, given.parameters, strict=given.strict)
