import json

import litellm
from weather import INSTRUCTIONS, KEY, MODEL, QUESTION, URL, get_weather, report

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": get_weather.__doc__, "parameters": CITY}
ROUTES = {
    "chat": {"model": f"hosted_vllm/{MODEL}", "api_base": f"{URL}/v1"},
    "responses": {
        "model": f"openai/responses/{MODEL}",
        "api_base": f"{URL}/v1",
        "extra_body": {"reasoning": {"summary": "auto"}},
    },
    "messages": {"model": f"anthropic/{MODEL}", "api_base": URL},
}


def complete(route, messages, streamed):
    tools = [{"type": "function", "function": FUNCTION}]
    ask = route | {"messages": messages, "tools": tools, "api_key": KEY, "max_retries": 0}
    if not streamed:
        return litellm.completion(**ask)
    chunks = litellm.completion(**ask, stream=True, stream_options={"include_usage": True})
    return litellm.stream_chunk_builder(list(chunks))


if __name__ == "__main__":
    for api, route in ROUTES.items():
        for streamed in (False, True):
            messages = [
                {"role": "system", "content": INSTRUCTIONS},
                {"role": "user", "content": QUESTION},
            ]
            first = complete(route, messages, streamed)
            said = first.choices[0].message
            [call] = said.tool_calls
            result = get_weather(**json.loads(call.function.arguments))
            messages += [said, {"role": "tool", "tool_call_id": call.id, "content": result}]
            second = complete(route, messages, streamed)
            report(
                api,
                streamed,
                answer=second.choices[0].message.content,
                thought=getattr(said, "reasoning_content", ""),
                output_tokens=first.usage.completion_tokens + second.usage.completion_tokens,
            )
