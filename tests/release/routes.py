"""HTTP routes: the request fields that /openapi.json lists, and what real calls return."""

import json
import signal

from tests.release import facts
from tests.release.meshes import API_KEY, MODEL_NAME
from tests.support.cluster import HTTP
from tests.support.hogs import Hogs

# Programs branch on the values of these.
CONSTANTS = {"object", "role", "type", "finish_reason", "code", "param", "owned_by"}
HEADERS = {"x-request-id", "retry-after", "www-authenticate"}

TEXT = {"model": MODEL_NAME, "prompt": "Hi", "max_tokens": 3, "seed": 1, "ignore_eos": True}
CHAT = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "Hi"}], "seed": 1}
ANSWER = CHAT | {"structured_outputs": {"choice": ["yes"]}, "logprobs": True, "top_logprobs": 1}
TOOL_CALL = CHAT | {
    "tools": [{"type": "function", "function": {"name": "now"}}],
    "tool_choice": {"type": "function", "function": {"name": "now"}},
}
RESPONSE = {"model": MODEL_NAME, "input": "Hi", "seed": 1, "max_output_tokens": 8}
MESSAGE = CHAT | {"max_tokens": 8}
SCORED = TEXT | {"logprobs": 1, "echo": True}
ENDLESS = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True, "n": 16}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}

# The route, a name for the case, and the body. A new route needs a call here to be recorded.
CALLS = [
    ("GET /health", "", None),
    ("GET /ready", "", None),
    ("GET /metrics", "", None),
    ("GET /metrics/targets", "", None),
    ("GET /v1/models", "", None),
    ("GET /v1/models/{name}", "", None),
    ("POST /v1/completions", "whole", SCORED),
    ("POST /v1/completions", "streamed", SCORED | STREAM),
    ("POST /v1/chat/completions", "whole", ANSWER),
    ("POST /v1/chat/completions", "streamed", ANSWER | STREAM),
    ("POST /v1/chat/completions", "tool call", TOOL_CALL),
    ("POST /v1/chat/completions", "streamed tool call", TOOL_CALL | STREAM),
    ("POST /v1/responses", "whole", RESPONSE),
    ("POST /v1/responses", "streamed", RESPONSE | {"stream": True}),
    ("POST /v1/messages", "whole", MESSAGE),
    ("POST /v1/messages", "streamed", MESSAGE | {"stream": True}),
    ("POST /v1/messages", "no max_tokens", CHAT),
    ("POST /v1/messages/count_tokens", "", CHAT),
    ("POST /tokenize", "", {"prompt": "Hi", "return_token_strs": True}),
    ("POST /detokenize", "", {"tokens": [72]}),
    ("GET /tokenizer_info", "", None),
    ("GET /version", "", None),
    ("POST /v1/completions", "wrong type", TEXT | {"seed": "one"}),
    ("POST /v1/completions", "out of range", TEXT | STREAM | {"temperature": -1}),
    ("POST /v1/completions", "long prompt", TEXT | {"prompt": [1] * 9000}),
    ("POST /v1/completions", "unknown model", TEXT | {"model": "another"}),
    ("GET /v1/completions", "wrong method", None),
    ("GET /no-such-route", "", None),
]


def routes(meshes):
    found = facts.new()
    url = meshes.default().url
    _add_requests(found, HTTP.get(f"{url}/openapi.json").json())
    for route, case, body in CALLS:
        _call(found, url, route, case, body)
    for service, rank_url in meshes.rank_urls().items():
        for path in ("/health", "/started", "/ready", "/metrics"):
            _call(found, rank_url, f"GET {path}", service)

    _add_full_queue(found, meshes.narrow())

    locked = meshes.locked().url
    key = {"authorization": f"Bearer {API_KEY}"}
    _call(found, locked, "GET /ready", "no rank")
    _call(found, locked, "POST /v1/completions", "no key", TEXT)
    _call(found, locked, "POST /v1/completions", "no rank", TEXT, key)
    _add_broken_stream(found, meshes.spare_router())
    return found


def uncalled(found):
    """The listed routes whose responses nothing here records."""
    listed = {name for name, traits in found.items() if "in /openapi.json" in traits}
    return sorted(listed - {route for route, _, _ in CALLS})


def _add_requests(found, document):
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            found[route].add("in /openapi.json")
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                _add_schema(found, f"{route} request ", schema, document["components"]["schemas"])


def _add_schema(found, name, schema, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    traits = found[name.strip()]
    if "enum" in schema:
        traits |= set(map(json.dumps, schema["enum"]))
    elif "const" in schema:
        traits.add(json.dumps(schema["const"]))
    elif schema.get("type", "null") != "null":  # Any field may be null, which leaves it unset.
        traits.add(schema["type"])
    for form in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        _add_schema(found, name, form, definitions)
    if "items" in schema:
        _add_schema(found, f"{name}[]", schema["items"], definitions)
    for field, part in schema.get("properties", {}).items():
        _add_schema(found, f"{name}.{field}", part, definitions)
        if field not in schema.get("required", ()):
            found[f"{name}.{field}"].add("optional")


def _call(found, url, route, case, body=None, headers=None):
    method, path = route.format(name=MODEL_NAME).split()
    response = HTTP.request(method, url + path, json=body, headers=headers)
    name = f"{route} ({case}) response" if case else f"{route} response"
    media_type = response.headers.get("content-type", "").partition(";")[0]
    found[name] |= {f"status {response.status_code}", media_type}
    found[name] |= {f"header {header}" for header in HEADERS if header in response.headers}
    if media_type == "application/json":
        _add_body(found, name, response.text)
    elif media_type == "text/event-stream":
        _add_events(found, name, response.iter_lines())


def _add_full_queue(found, narrow):
    with Hogs(narrow) as hogs:
        for gauge in ("rank_requests_running", "rank_requests_waiting"):
            hogs.callback(hogs.unread_grpc(prompt="Hi", max_tokens=8000, ignore_eos=True).cancel)
            narrow.wait_for(gauge, [1])
        _call(found, narrow.url, "POST /v1/completions", "full queue", {"prompt": "Hi"})
    narrow.wait_idle()


def _add_broken_stream(found, router):
    with HTTP.stream("POST", f"{router.url}/v1/completions", json=ENDLESS | STREAM) as response:
        router.service.process.send_signal(signal.SIGTERM)
        events = [line for line in response.iter_lines() if line]
    _add_events(found, "POST /v1/completions (broken stream) last event", events[-1:])


def _add_events(found, name, lines):
    for line in lines:
        if line == "data: [DONE]":
            found[name].add("[DONE]")
        elif line.startswith("data: "):
            _add_body(found, name, line.removeprefix("data: "))


def _add_body(found, name, text):
    facts.add_json(found, name, json.loads(text, object_hook=_without_token_keys), CONSTANTS)


def _without_token_keys(fields):
    """The keys of a completion's top_logprobs are tokens, not fields."""
    if "token_logprobs" not in fields or "top_logprobs" not in fields:
        return fields
    tops = [{"TOKEN": score} for top in fields["top_logprobs"] if top for score in top.values()]
    return fields | {"top_logprobs": tops}
