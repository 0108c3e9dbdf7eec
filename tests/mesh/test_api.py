"""What a client sees of one rank."""

import asyncio
import math
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from headway import AsyncClient, RequestError
from headway.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from headway.v1.inference_pb2 import GenerateRequest
from headway.v1.inference_pb2_grpc import InferenceStub
from tests.support.cluster import bits
from tests.support.tiny import END, VOCAB

PLAIN = {"max_tokens": 20, "seed": 1, "temperature": 2, "ignore_eos": True}
LETTERS = dict.fromkeys(range(97, 123), 100)


@pytest.fixture(scope="module")
def mesh(shared_cluster, tiny_model):
    flags = ("--ranks", 1, "--max-model-len", 200, "--speculate", "off")  # Tests count its steps.
    front = shared_cluster.serve(tiny_model, *flags).wait_ready()
    front.first_page = front.get("/metrics")[1]
    return front


def test_a_stream_ends_with_its_reason_usage_and_timings(mesh):
    *parts, last = mesh.client.generate("hello", logprobs=2, return_prompt_token_ids=True, **PLAIN)
    assert list(parts[0].prompt_token_ids) == list(b"hello")
    assert not any(part.finish_reason or part.HasField("usage") for part in parts)
    assert len({part.request_id for part in [*parts, last]}) == 1
    assert last.finish_reason == FINISH_REASON_LENGTH
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (5, 20)
    timings = last.timings
    assert 0 <= timings.queue_seconds < timings.time_to_first_token_seconds < timings.total_seconds
    for part in [*parts, last]:
        assert [score.token_id for score in part.logprobs] == list(part.token_ids)
        assert all(
            0 > s.top_logprobs[0] >= max(s.logprob, s.top_logprobs[1]) for s in part.logprobs
        )


def test_text_token_ids_chat_and_the_async_client_agree(mesh):
    async def through_asyncio():
        async with AsyncClient(mesh.address) as client:
            with pytest.raises(RequestError, match="INVALID_ARGUMENT"):
                await client.complete("")
            return await client.complete([{"role": "user", "content": "hi"}], **PLAIN)

    text = "<|role|>user<|say|>hi<|end|><|role|>assistant<|say|>"
    by_text = mesh.client.complete(text, return_prompt_token_ids=True, **PLAIN)
    by_ids = mesh.client.complete(list(by_text.prompt_token_ids), **PLAIN)
    assert bits(by_text) == bits(by_ids) == bits(asyncio.run(through_asyncio()))
    assert by_text.text == bytes(t for t in by_text.token_ids if t < 256).decode(errors="replace")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt_token_ids": [1]}, "prompt and prompt_token_ids are set"),
        ({"prompt": "", "prompt_token_ids": [1, -1]}, "prompt_token_ids has the token id -1"),
        ({"prompt": "", "prompt_token_ids": [VOCAB]}, "token id 259; ids are from 0 to 258"),
        ({"prompt": "", "messages": [{"role": "a b"}]}, r"messages\[0\].role must be a word"),
        ({"stop_token_ids": [-1]}, "stop_token_ids has the token id -1"),
        ({"stop_token_ids": [VOCAB]}, "stop_token_ids has the token id 259"),
        ({"logit_bias": {-1: 1}}, "logit_bias has the token id -1"),
        ({"logit_bias": {VOCAB: 1}}, "logit_bias has the token id 259"),
        ({"logit_bias": {1: math.inf}}, r"logit_bias\[1\] is inf"),
        ({"max_tokens": 0}, "max_tokens is 0"),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"max_tokens": 200}, "1 tokens and max_tokens is 200, but the context limit is 200"),
        ({"max_tokens": 2**31 - 1}, "max_tokens is 2147483647"),
        ({"prompt": "x" * 200}, "200 tokens and the output needs at least 1"),
        ({"prompt": "x" * 100_000}, "100000 tokens"),
        ({"temperature": math.nan}, "temperature is nan"),
        ({"temperature": -0.1}, "temperature is -0.1"),
        ({"top_p": 0}, "top_p is 0"),
        ({"top_k": -2}, "top_k is -2"),
        ({"min_p": 1.5}, "min_p is 1.5"),
        ({"presence_penalty": 3}, "presence_penalty is 3"),
        ({"frequency_penalty": math.nan}, "frequency_penalty is nan"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"logprobs": 21}, "logprobs is 21"),
        ({"prompt_logprobs": -1}, "prompt_logprobs is -1"),
        ({"priority": 101}, "priority is 101"),
        ({"stop": [""]}, "stop has an empty string"),
        ({"stop": ["a"] * 17}, "stop has 17 entries; the limit is 16"),
        ({"stop": ["é" * 129]}, "258 bytes; the limit is 256"),
        ({"request_id": "x" * 129}, "request_id has 129 bytes"),
        ({"cache_salt": "x" * 257}, "cache_salt has 257 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_request_is_refused_by_name_and_reaches_no_worker(mesh, fields, cause):
    mesh.wait_idle()
    steps = mesh.total("steps_total")
    with (
        grpc.insecure_channel(mesh.address) as channel,
        pytest.raises(grpc.RpcError, match=cause) as error,
    ):
        next(InferenceStub(channel).Generate(GenerateRequest(**{"prompt": "x"} | fields)))
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert mesh.total("steps_total") == steps


def test_max_tokens_one_and_unset(mesh):
    assert len(mesh.client.complete("hello", max_tokens=1).token_ids) == 1
    response = mesh.client.complete("hello", ignore_eos=True)
    assert (len(response.token_ids), response.finish_reason) == (195, FINISH_REASON_LENGTH)


def test_end_of_text_or_a_stop_token_as_the_first_token_is_delivered_without_text(mesh):
    for token, options in ((END, {}), (97, {"stop_token_ids": [97], "ignore_eos": True})):
        response = mesh.client.complete("hello", logit_bias={token: 100}, **options)
        assert (list(response.token_ids), response.text) == ([token], "")
        assert response.finish_reason == FINISH_REASON_STOP
    assert (
        list(mesh.client.complete("hello", logit_bias={END: 100}, **PLAIN).token_ids) == [END] * 20
    )


def test_zero_is_greedy_and_unset_is_one(mesh):
    def tokens(**options):
        return list(mesh.client.complete("hello", **PLAIN | options).token_ids)

    greedy = mesh.client.complete("hello", logprobs=1, **PLAIN | {"temperature": 0})
    assert list(greedy.token_ids) == [score.top_token_ids[0] for score in greedy.logprobs]
    assert list(greedy.token_ids) == tokens(temperature=1e-8) == tokens(top_k=1) == tokens(min_p=1)
    assert list(greedy.token_ids) != tokens(temperature=None) == tokens(temperature=1)
    assert tokens() == tokens(top_k=10_000_000) == tokens(top_k=-1) != tokens(seed=2)
    assert tokens(seed=None) != tokens(seed=None)


def test_log_probabilities_are_the_models_own(mesh):
    plain = mesh.client.complete("hello", max_tokens=1, logprobs=5, temperature=0)
    bent = mesh.client.complete(
        "hello", max_tokens=1, logprobs=5, temperature=3, repetition_penalty=9, logit_bias={7: 100}
    )
    assert list(bent.token_ids) == [7]
    assert bent.logprobs[0].top_logprobs == plain.logprobs[0].top_logprobs


def test_scoring_a_completion_as_a_prompt_gives_the_same_bits(mesh):
    drawn = mesh.client.complete("hello", logprobs=2, **PLAIN | {"max_tokens": 150})
    scored = mesh.client.complete([*b"hello", *drawn.token_ids], max_tokens=1, prompt_logprobs=2)
    assert [score.token_id for score in scored.prompt_logprobs[:4]] == list(b"ello")
    assert scored.prompt_logprobs[4:] == list(drawn.logprobs)


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 0.7), (-1, 1)])
def test_greedy_takes_the_best_token_after_penalties(mesh, presence, frequency):
    options = PLAIN | {"temperature": 0, "max_tokens": 60, "logprobs": 20}
    response = mesh.client.complete(
        "hello", presence_penalty=presence, frequency_penalty=frequency, **options
    )
    seen = Counter()
    for score in response.logprobs:
        candidates = {score.token_id: score.logprob}
        candidates.update(zip(score.top_token_ids, score.top_logprobs, strict=True))
        assert score.token_id == max(
            candidates, key=lambda t: candidates[t] - presence * (t in seen) - frequency * seen[t]
        )
        seen[score.token_id] += 1
    assert response.token_ids != mesh.client.complete("hello", **options).token_ids


def test_a_strong_repetition_penalty_avoids_the_prompt_and_the_output(mesh):
    options = PLAIN | {"temperature": 0, "repetition_penalty": 100}
    assert len({*b"hello", *mesh.client.complete("hello", **options).token_ids}) == 4 + 20


def test_a_stop_string_ends_the_request_and_is_not_streamed(mesh):
    options = PLAIN | {"logit_bias": LETTERS, "max_tokens": 150, "temperature": 20}
    text = mesh.client.complete("hello", **options).text
    stopped = mesh.client.complete("hello", stop=[text[10:15], "never"], **options)
    assert (stopped.text, stopped.finish_reason) == (text[:10], FINISH_REASON_STOP)
    assert stopped.usage.completion_tokens == len(stopped.token_ids) == 15
    assert mesh.client.complete("hello", stop=text[-3:] + "!", **options).text == text
    mesh.wait_idle()


def test_one_request_id_can_be_used_twice_and_again_after_a_cancel(mesh):
    def send(_=None):
        return mesh.client.complete("hello", request_id="same", **PLAIN)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(send, range(2))
    cancelled = mesh.client.generate("hello", request_id="same", ignore_eos=True)
    assert next(cancelled).request_id == "same"
    cancelled.close()
    assert bits(first) == bits(second) == bits(send())


def test_a_prompt_of_exactly_two_blocks_sent_twice(mesh):
    hits = mesh.total("prefix_cache_hit_tokens_total")
    first, second, salted = (
        mesh.client.complete(list(range(32)), logprobs=3, cache_salt=salt, **PLAIN)
        for salt in "aab"
    )
    assert bits(first) == bits(second) == bits(salted)
    assert [r.usage.cached_tokens for r in (first, second, salted)] == [0, 16, 0]
    assert mesh.total("prefix_cache_hit_tokens_total") == hits + 16


def test_metrics_start_at_zero_and_count_each_request_once(mesh):
    for name in (
        "steps",
        "empty_steps",
        "preemptions",
        "prefill_tokens",
        "prefix_cache_hit_tokens",
    ):
        assert f'headway_{name}_total{{group="0",rank="0"}} 0.0' in mesh.first_page
    assert "headway_time_to_first_token_seconds_count 0.0" in mesh.first_page

    added = {
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 19,
        "request_duration_seconds_count": 1,
        "requests_total": 1,
        "steps_total": 20,
        "empty_steps_total": 0,
        "prefill_tokens_total": 5,
    }
    mesh.wait_idle()
    before = {name: mesh.total(name) for name in [*added, "time_to_first_token_seconds_sum"]}
    seconds = mesh.client.complete("hello", **PLAIN).timings.time_to_first_token_seconds
    added["time_to_first_token_seconds_sum"] = pytest.approx(seconds)
    assert {name: mesh.total(name) - before[name] for name in added} == added


def test_probes(mesh):
    assert mesh.get("/health")[0] == mesh.get("/ready")[0] == 200
    with grpc.insecure_channel(mesh.address) as channel:
        for name in ("", "headway.v1.Inference"):
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=name)
            )
            assert reply.status == reply.SERVING


def generate(*arguments):
    command = [sys.executable, "-m", "headway", "generate", *arguments]
    return subprocess.run(command, capture_output=True, check=False)


def test_the_generate_command_prints_only_the_completion(mesh):
    done = generate("hello", "--address", mesh.address, "--max-tokens", "9", "--temperature", "0")
    expected = mesh.client.complete("hello", max_tokens=9, temperature=0).text
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, expected, b"")


def test_the_generate_command_fails_in_one_line(mesh, cluster):
    for address, prompt, cause in (
        (mesh.address, "", b"the prompt is empty"),
        (cluster.address(), "hello", b"nothing answers at 127.0.0.1"),
    ):
        done = generate(prompt, "--address", address)
        assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (1, b"", 1)
        assert cause in done.stderr
