"""Agent frameworks, guidellm and lm-eval, each run from the clients' own environment."""

import json
import os
import subprocess
from itertools import product
from pathlib import Path

import pytest

from tests.support import scripted

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

SCRIPTS = Path(__file__).with_name("clients")
BIN = Path(__file__).parents[2] / ".venv/clients/bin"
KEY = "s3cret"
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@pytest.fixture
def run(tmp_path):
    """Runs a client with none of the user's settings, and fails if it tries another host."""
    outside = tmp_path / "outside.log"
    outside.touch()
    env = OFFLINE | {"HOME": tmp_path, "PATH": os.defpath, "PYTHONUTF8": "1"}
    env |= {"PYTHONPATH": SCRIPTS / "offline", "OUTSIDE_LOG": outside}
    env |= {name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")}

    def run(program, *arguments):
        command = [BIN / program, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )
        print(done.stdout, done.stderr)
        assert not outside.read_text()
        assert done.returncode == 0
        return done.stdout

    return run


@pytest.fixture(scope="module")
def forecaster(shared_cluster, tmp_path_factory):
    model = scripted.write(tmp_path_factory.mktemp("scripted"))
    flags = ("--ranks", 1, "--served-model-name", "scripted")
    env = os.environ | {"HEADWAY_API_KEY": KEY}
    return shared_cluster.serve(model, *flags, env=env).wait_ready()


@pytest.mark.parametrize(
    ("framework", "apis"),
    [
        ("agents_sdk", ["chat", "responses"]),
        ("pydantic_ai", ["chat", "responses"]),
        ("langchain", ["chat", "responses", "messages"]),
        ("litellm", ["chat", "responses", "messages"]),
    ],
)
def test_a_tool_loop(run, forecaster, framework, apis):
    before = forecaster.total("generated_tokens_total")
    printed = run("python", SCRIPTS / f"with_{framework}.py", forecaster.url)
    loops = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    ways = sorted((loop["api"], loop["streamed"]) for loop in loops)
    assert ways == sorted((api, streamed) for api in apis for streamed in (False, True))
    for loop in loops:
        assert (loop["cities"], loop["answer"]) == (["Oslo"], scripted.ANSWER), loop
        reads_thoughts = (framework, loop["api"]) != ("langchain", "chat")  # Only OpenAI's fields.
        assert loop["thought"] == (scripted.THOUGHT if reads_thoughts else ""), loop
    generated = forecaster.total("generated_tokens_total") - before
    assert sum(loop["output_tokens"] for loop in loops) == generated


def test_litellm_and_langchain_raise_their_own_errors_for_an_overflow(run, forecaster):
    printed = run("python", SCRIPTS / "overflowing.py", forecaster.url)
    calls = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    ways = product(("litellm", "langchain"), ("chat", "responses", "messages"), (False, True))
    assert {tuple(call["way"]): call["raised"] for call in calls} == dict.fromkeys(ways, "overflow")


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses"])
def test_guidellm(run, reference, tmp_path, route):
    before = reference.total("generated_tokens_total")
    run(
        *("guidellm", "run", "--disable-console-interactive"),
        *("--backend", f"kind=openai_http,target={reference.url},request_format={route}"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=24"),
        *("--profile", "kind=concurrent,streams=2", "--constraint", "kind=max_requests,count=6"),
        *("--output", "kind=json,path=report.json"),
    )
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"] and not requests["incomplete"]
    # It can shut down before it has recorded its last request, so the server does the counting.
    assert {request["output_tokens"] for request in requests["successful"]} == {24}
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
    assert reference.total("generated_tokens_total") == before + 24 * 6


QUESTIONS = [
    {"question": "Sky?", "choices": ["blue", "très vert"], "label": 0},
    {"question": "2 + 2?", "choices": ["five", "four"], "label": 1},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{ choices[label] }}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def test_lm_eval_with_the_servers_tokenizer(run, reference, tiny_model, tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    (tmp_path / "tasks").mkdir()
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.jsonl"}}}
    for name, task in TASKS.items():
        task = task | data | {"task": name, "test_split": "test", "doc_to_text": "question"}
        (tmp_path / f"tasks/{name}.yaml").write_text(json.dumps(task))
    server = f"model={tiny_model},base_url={reference.url}/v1/completions,tokenizer_backend=remote"
    run(
        *("lm_eval", "--model", "local-completions", "--model_args", server, "--batch_size", 2),
        *("--include_path", "tasks", "--tasks", ",".join(TASKS)),
        *("--log_samples", "--output_path", "results"),
    )

    def results(task):
        [path] = tmp_path.glob(f"results/*/samples_{task}_*.jsonl")
        samples = map(json.loads, path.read_text().strip().split("\n"))
        return [one["filtered_resps"] for one in sorted(samples, key=lambda one: one["doc_id"])]

    def likelihood(question, choice):
        response = reference.client.complete(
            f"{question} {choice}", max_tokens=1, prompt_logprobs=0
        )
        return sum(one.logprob for one in response.prompt_logprobs[-len(f" {choice}".encode()) :])

    for doc, scores, [text] in zip(QUESTIONS, results("choose"), results("write"), strict=True):
        expected = [likelihood(doc["question"], choice) for choice in doc["choices"]]
        assert [float(score) for score, _ in scores] == pytest.approx(expected, rel=1e-9)
        greedy = reference.client.complete(doc["question"], temperature=0, max_tokens=8, stop="\n")
        assert text == greedy.text != ""
