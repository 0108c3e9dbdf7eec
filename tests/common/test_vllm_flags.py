"""Command lines as the users of vLLM and SGLang type them."""

import re
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from headway import cli


@pytest.fixture
def serve(monkeypatch):
    """Returns the settings that would be served with, or the error."""

    def serve(line, **env):
        served = []
        monkeypatch.setattr("headway.launcher.main.serve", lambda *given: served.append(given[-1]))
        result = CliRunner().invoke(cli.app, ["serve", *line.split()], env=env)
        assert result.exit_code == (0 if served else 2), result.output
        return served[0] if served else result.output.partition("Error: ")[2]

    return serve


def test_port_is_the_http_port(serve):
    assert serve("--port 81").listening.http_port == 81
    assert serve("", HEADWAY_PORT="82").listening.http_port == 82
    assert serve("", HEADWAY_PORT="82", HEADWAY_HTTP_PORT="83").listening.http_port == 83


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        *{"8k": 8000, "8K": 8192, "32.3k": 32_300, "1m": 10**6, "1M": 2**20, "77": 77}.items(),
        ("-1", None),
        ("auto", None),
    ],
)
def test_lengths(serve, text, tokens):
    assert serve(f"--max-model-len {text}").scheduling.max_model_len == tokens
    assert serve(f"--max_model_len={text}").scheduling.max_model_len == tokens
    assert serve("", HEADWAY_MAX_MODEL_LEN=text).scheduling.max_model_len == tokens


@pytest.mark.parametrize("text", ["1.5K", "8.5", "8kb", "k", "1", "0", "-2", "2G", "9" * 5000])
def test_bad_lengths(serve, text):
    assert "is not a number of tokens" in serve(f"--max-model-len {text}")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--max-num-seqs 8", "Use --max-running."),
        ("--max_num_seqs=8", "Use --max-running."),
        ("--max-running-requests 8", "Use --max-running."),
        ("--max-num-batched-tokens 8k", "--max-step-tokens"),
        ("--tensor-parallel-size 2", "--ranks"),
        ("-tp 2", "--ranks"),
        ("-dp=2", "--ranks"),
        ("--data-parallel-size-local 2", "--peers"),
        ("--gpu-memory-utilization 0.9", "--memory-mib"),
        ("--kv-cache-dtype fp8", "--kv-dtype"),
        ("--dtype auto", "No flag is needed"),
        ("--trust-remote-code", "No flag is needed"),
        ("--no-trust-remote-code", "No flag is needed"),
        ("--enable-prefix-caching", "No flag is needed"),
        ("--no-enable-prefix-caching", "--no-prefix-cache"),
        ("--enable-log-requests", "Use --log-requests"),
        ("--disable-log-requests", "No flag is needed"),
        ("--speculative-config.method ngram", "--speculate"),
        ("-O3", "No flag is needed"),
        ("--model a/b", "headway serve MODEL"),
        ("--max-lora-rank 8", "Adapters"),
        ("model --served-model-name a b", "a,b"),
        ("--max-runing 8", "Did you mean --max-running?"),
        ("--max-tokens 8", "Leave it out"),
        ("--peers a:1", "It is for headway worker."),
    ],
)
def test_the_error_says_what_to_do(serve, line, advice):
    error = serve(line)
    assert advice in error and error.count("\n") == 1


@pytest.mark.parametrize(
    "line",
    ["--api-key s3cret", "--api_key=s3cret", "--api-key --s3cret s3cret", "--hf-token s3cret"],
)
def test_no_key_is_echoed(serve, line):
    error = serve(f"model {line} --dtype half")
    assert "s3cret" not in error
    assert re.match(r".*(HEADWAY_API_KEY|HF_TOKEN).*\n.*--dtype\. No flag", error)


def test_a_value_is_never_taken_for_a_flag(serve):
    assert serve("--served_model_name --a_b").presenting.served_model_name == "--a_b"


def test_the_table_names_real_flags_and_the_manual_has_all_of_it():
    from headway.vllm_flags import ADVICE, advice

    commands = get_command(cli.app).commands
    flags = {
        name: {flag for option in commands[name].params for flag in option.opts}
        for name in ("serve", "router", "worker")
    }
    assert {*re.findall(r"--[a-z-]+", " ".join(ADVICE.values()))} <= set().union(*flags.values())
    for patterns, text in ADVICE.items():
        for flag in patterns.split():
            assert flag not in flags["serve"]
            assert advice(re.sub(r"\[(.).*\]", r"\1", flag)) == text, flag  # No other row hides it.

    page = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    rows = re.findall(r"^\| (`-.*?) \| (.*) \|$", page, re.MULTILINE)
    assert [text for _, text in rows] == [*ADVICE.values()]
    for listed, text in rows:
        assert {advice(flag) for flag in re.findall("`(.+?)`", listed)} == {text}
