"""OpenAI's and Anthropic's own packages on the default model, and the smg gateway."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Literal

import pydantic
import pytest

from headway.common.model.model_files import DEFAULT_MODEL
from tests.support.cluster import wait_until

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

BRIEF = {"role": "system", "content": "Be brief."}
ASK = {
    "model": DEFAULT_MODEL,
    "messages": [BRIEF, {"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_completion_tokens": 30,
}


@pytest.fixture(scope="module")
def openai():
    import openai

    return openai


@pytest.fixture(scope="module")
def front(shared_cluster):
    return shared_cluster.serve(DEFAULT_MODEL, "--ranks", 1, "--kv-blocks", 256).wait_ready()


@pytest.fixture
def client(openai, front):
    with openai.OpenAI(base_url=f"{front.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_chat_streamed_and_not(client):
    assert [model.id for model in client.models.list()] == [DEFAULT_MODEL]
    whole = client.chat.completions.create(**ASK)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"
    with client.chat.completions.stream(**ASK, stream_options={"include_usage": True}) as stream:
        final = stream.get_final_completion()
    assert final.choices[0].message.content == whole.choices[0].message.content
    assert final.usage.total_tokens == whole.usage.total_tokens
    assert final.usage.prompt_tokens_details.cached_tokens > 0


def test_parsing_into_a_pydantic_model(client):
    class Capital(pydantic.BaseModel):
        city: str
        continent: Literal["Asia", "Europe"]

    answer = client.chat.completions.parse(**ASK, response_format=Capital)
    assert answer.choices[0].message.parsed == Capital(city="Paris", continent="Europe")


def test_a_tool_call_round_trip(openai, client):
    class Weather(pydantic.BaseModel):
        """Get the current weather in a city."""

        city: str

    strict = openai.pydantic_function_tool(Weather, name="get_weather")
    loose = {"type": "function", "function": strict["function"] | {"strict": False}}
    messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    ask = ASK | {"messages": messages, "max_completion_tokens": 60}
    with client.chat.completions.stream(**ask, tools=[strict]) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.parsed_arguments == Weather(city="Oslo")

    [choice] = client.chat.completions.create(**ask, tools=[loose]).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    messages += [
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "17 °C, sunny"},
    ]
    assert "17" in client.chat.completions.create(**ask, tools=[loose]).choices[0].message.content


WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OSLO = {"role": "user", "content": "What is the weather in Oslo right now?"}


def test_a_tool_loop_over_the_responses_api(client):
    tools = [WEATHER | {"type": "function", "parameters": CITY}, {"type": "web_search"}]
    ask = {"model": DEFAULT_MODEL, "tools": tools, "temperature": 0, "max_output_tokens": 60}
    [call] = client.responses.create(input=[OSLO], **ask).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "17 °C, sunny"}
    with client.responses.stream(input=[OSLO, call, result], **ask) as stream:
        for event in stream:  # The client itself checks no field.
            type(event).model_validate(event.to_dict())
        assert "17" in stream.get_final_response().output_text


def test_a_tool_loop_with_anthropics_client(front):
    import anthropic

    ask = {"model": DEFAULT_MODEL, "tools": [WEATHER | {"input_schema": CITY}]}
    greedy = {"max_tokens": 60, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=front.url, api_key="unused", max_retries=0) as client:
        with client.messages.stream(messages=[OSLO], **ask, **greedy) as stream:
            first = stream.get_final_message()
        [call] = first.content
        assert (first.stop_reason, call.input) == ("tool_use", {"city": "Oslo"})
        counted = client.messages.count_tokens(messages=[OSLO], **ask).input_tokens
        assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "17 °C, sunny"}
        history = [
            OSLO,
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
        assert "17" in client.messages.create(messages=history, **ask, **greedy).content[0].text
        with pytest.raises(anthropic.NotFoundError):
            client.messages.create(messages=[OSLO], model="other", max_tokens=1)


def test_typed_errors(openai, client, cluster, tiny_model, tmp_path):
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(**ASK | {"model": "gpt"})
    with pytest.raises(openai.BadRequestError) as error:
        client.chat.completions.create(**ASK | {"max_completion_tokens": 10**6}, stream=True)
    assert error.value.code == "context_length_exceeded"

    (tmp_path / "key").write_text("s3cret")
    [worker] = cluster.workers(tiny_model, 1)
    flags = ("--api-key-file", tmp_path / "key", "--served-model-name", "tiny")
    small = cluster.router(tiny_model, [cluster.scheduler(worker, "--max-queue", 1)], *flags)
    other = client.with_options(base_url=f"{small.wait_ready().url}/v1")
    with pytest.raises(openai.AuthenticationError):
        other.models.list()
    create = other.with_options(api_key="s3cret").completions.create
    with ThreadPoolExecutor(3) as pool, worker.frozen():  # One can run, and one can wait.
        calls = [pool.submit(create, model="tiny", prompt="x") for _ in range(3)]
        with pytest.raises(openai.RateLimitError):
            next(as_completed(calls)).result()


def test_the_smg_gateway_in_front_over_grpc(openai, client, front, cluster):
    port, metrics = (cluster.address().rpartition(":")[2] for _ in range(2))
    gateway = cluster.run(
        "smg",
        *(
            Path(sys.executable).with_name("smg"),
            "launch",
            "--worker-urls",
            f"grpc://{front.address}",
        ),
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics),
    )
    through = client.with_options(base_url=f"http://127.0.0.1:{port}/v1")

    def answer():
        assert gateway.process.poll() is None, gateway.output
        try:
            return through.chat.completions.create(**ASK)
        except openai.APIError:
            return None

    expected = client.chat.completions.create(**ASK).choices[0].message.content
    assert wait_until(answer).choices[0].message.content == expected
    chunks = through.chat.completions.create(**ASK, stream=True)
    assert "".join(c.choices[0].delta.content or "" for c in chunks if c.choices) == expected
    processes = [gateway.process, *gateway.children()]
    listening = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert {c.laddr.ip for c in listening} == {"127.0.0.1"}
