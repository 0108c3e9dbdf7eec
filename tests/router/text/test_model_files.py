"""The small files of a model's folder, read as transformers reads them."""

import json
import sys
import threading
from pathlib import Path

import pytest
from llguidance import LLMatcher

from headway.common.errors import HeadwayError
from headway.common.model.fingerprint import tokenizer_digest
from headway.common.model.grammars import load_tokenizer
from headway.models.loading.source import ModelConfig
from headway.router.requests.validation import prepare
from headway.router.settings import Presenting
from headway.router.text.vocabulary import Vocabulary
from headway.v1.inference_pb2 import GenerateRequest
from tests.support import cases, tiny
from tests.support.token_files import CASES, CONFIG, MAP, A, X, Y, decoder, token

HI = [tiny.ROLE, *b"user", tiny.SAY, *b"hi", tiny.END, tiny.ROLE, *b"assistant", tiny.SAY]


def submit(folder, presenting=None, **fields):
    vocabulary = Vocabulary(folder, presenting or Presenting())
    return prepare(GenerateRequest(**fields), vocabulary, 512).submission


def chat(folder, content="hi", **flags):
    messages = [{"role": "user", "content": content}]
    return list(submit(folder, Presenting(**flags), messages=messages).prompt_token_ids)


@pytest.mark.parametrize("name", CASES)
def test_tokens_come_from_every_file(tmp_path, name):
    """tests/interop/test_transformers.py holds transformers to the same results."""
    case = CASES[name]
    vocabulary = Vocabulary(case.write(tmp_path))
    assert vocabulary.encode(case.text, 512) == case.ids
    assert vocabulary.tokenizer.decode(case.ids, skip_special_tokens=True) == case.shown


def test_a_token_of_the_config_is_known_to_chats_grammars_and_the_digest(tmp_path):
    before = tokenizer_digest(cases.write(tmp_path, {"vocab_size": Y}))
    CASES["decoder"].write(tmp_path)
    assert tokenizer_digest(tmp_path) != before
    assert chat(tmp_path, "<|x|>", chat_template="<|x|>{{ messages[0].content }}") == [X, *b"<|x|>"]
    CASES["decoder, plain"]._replace(files=decoder({X: token("cat", False)})).write(tmp_path)
    matcher = LLMatcher(load_tokenizer(tmp_path), LLMatcher.grammar_from_regex("[a-z]+"))
    assert matcher.consume_token(X)


@pytest.mark.parametrize("name", [CONFIG, MAP])
def test_an_end_token_that_only_a_config_has_ends_a_turn(tmp_path, name):
    cases.write(tmp_path, {"vocab_size": Y, name: {"eos_token": "<|x|>"}})
    assert submit(tmp_path, prompt="a").stop_token_ids == [tiny.END, X]
    assert X in chat(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        decoder([1]),
        decoder({"x": token("<|x|>")}),
        decoder({X: token(7)}),
        {"added_tokens.json": {"<|x|>": None}},
        {"added_tokens.json": {"<|x|>": float("inf")}},
        {MAP: {"additional_special_tokens": [7]}},
    ],
)
def test_malformed_tokens_are_refused_with_their_file(tmp_path, files):
    with pytest.raises(HeadwayError, match=f"{next(iter(files))}.*malformed"):
        Vocabulary(cases.write(tmp_path, files))


def test_messages_may_hold_the_special_tokens_that_the_flag_names(tmp_path):
    cases.write(tmp_path, cases.with_tokens(special=["<|x|>", "<|y|>"], plain=["<think>"]))

    def read(content, allowed=""):
        return chat(tmp_path, content, allowed_special_tokens=allowed)[6:-12]

    assert read("a<|x|>") == [*b"a<|x|>"]
    assert read("a<|x|><|y|>", "<|y|>,<|x|>") == [A, X, Y]
    assert read("<|x|><|end|><think><|y|>", "<|x|>") == [X, *b"<|end|>", Y + 1, *b"<|y|>"]
    with pytest.raises(HeadwayError, match=r"--allowed-special-tokens: '<\|z\|>' is not"):
        read("a", "<|x|>,<|z|>")


def test_tokenising_starts_no_thread_and_lets_others_run(tiny_model):
    vocabulary, interval = Vocabulary(tiny_model), sys.getswitchinterval()
    threads, finished = set(Path("/proc/self/task").iterdir()), []
    work = threading.Thread(target=lambda: finished.append(vocabulary.encode("a b" * 30_000, 1e6)))
    sys.setswitchinterval(60)  # So this thread goes on only when the other lets go of the GIL.
    try:
        work.start()
        overlapped = not finished
    finally:
        sys.setswitchinterval(interval)
    work.join()
    assert overlapped and len(finished[0]) == 90_000
    started = {path.name for path in set(Path("/proc/self/task").iterdir()) - threads}
    assert started <= {str(work.native_id)}


@pytest.mark.parametrize(
    ("fields", "asked", "expected"),
    [
        ({"do_sample": False}, {}, (0, 0)),
        ({"do_sample": False, "temperature": 0.5, "top_k": 20}, {"top_p": 0.5}, (0, 20)),
        ({"do_sample": False, "top_k": 20}, {"temperature": 0.75}, (0.75, 20)),
        ({"do_sample": True, "temperature": 0.5}, {}, (0.5, 0)),
        ({"top_k": 20.0}, {}, (1, 20)),
    ],
)
@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_sampling_defaults(tmp_path, name, fields, asked, expected):
    sampling = submit(cases.write(tmp_path, {name: fields}), prompt="a", **asked).sampling
    assert (sampling.temperature, sampling.top_k) == expected
    assert not ModelConfig(tmp_path).unread


def test_a_generation_config_takes_the_place_of_config_jsons_fields(tmp_path):
    cases.write(tmp_path, {"config.json": {"do_sample": False}, "generation_config.json": {}})
    assert submit(tmp_path, prompt="a").sampling.temperature == 1
    assert ModelConfig(tmp_path).unread == ["do_sample"]


def test_do_sample_must_be_true_or_false(tmp_path):
    with pytest.raises(HeadwayError, match='do_sample is "false"; it must be true or false'):
        Vocabulary(cases.write(tmp_path, {"generation_config.json": {"do_sample": "false"}}))


def test_whole_numbers_may_be_written_as_floats(tmp_path, tiny_model):
    floats = {name: float(value) for name, value in tiny.CONFIG.items() if type(value) is int}
    cases.write(tmp_path, {"config.json": floats})
    assert ModelConfig(tmp_path).spec == ModelConfig(tiny_model).spec
    assert ModelConfig(tmp_path).digest == ModelConfig(tiny_model).digest
    assert chat(tmp_path) == HI


@pytest.mark.parametrize("reader", [ModelConfig, Vocabulary])
@pytest.mark.parametrize("with_base", [True, False])
def test_an_adapter_is_refused_by_name(tmp_path, reader, with_base):
    if with_base:
        tiny.write(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(HeadwayError, match=r"adapter_config\.json describes an adapter"):
        reader(tmp_path)


@pytest.mark.parametrize(
    "saved",
    [
        {"chat_template": tiny.TEMPLATE},
        {"chat_template": {"default": tiny.TEMPLATE}},
        {"eos_token": "x", "chat_template": [{"name": "default", "template": tiny.TEMPLATE}]},
        tiny.TEMPLATE,
    ],
)
def test_a_template_may_be_given_in_json(tmp_path, tiny_model, saved):
    path = tmp_path / "chat_template.json"
    path.write_text(json.dumps(saved, indent=2), "utf-8-sig", newline="\r\n")
    assert chat(tiny_model, chat_template=str(path)) == HI


def test_a_json_file_is_never_taken_for_jinja(tmp_path, tiny_model):
    path = tmp_path / "chat_template.json"
    path.write_text("// Ours.\n" + json.dumps({"chat_template": tiny.TEMPLATE}))
    with pytest.raises(HeadwayError, match="not valid JSON"):
        chat(tiny_model, chat_template=str(path))


def test_a_folders_chat_template_json_is_the_last_resort(tmp_path):
    cases.write(tmp_path, {"chat_template.json": {"chat_template": "{{ 'a' }}"}})
    assert chat(tmp_path) == HI
    (tmp_path / CONFIG).unlink()
    assert chat(tmp_path) == [A]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("chatml\n", "only the text 'chatml'"),
        ("<|user|>{prompt}<|assistant|>", "only the text"),
        ('{"chat_template": "chatml"}', "only the text 'chatml'"),
        ('{"eos_token": "{{ a }}"}', "JSON without a default chat_template"),
        ('{"chat_template": "{{ messages }}",}', "not valid JSON"),
    ],
)
def test_a_file_that_is_no_template_is_refused(tmp_path, tiny_model, text, cause):
    (path := tmp_path / "given").write_text(text)
    with pytest.raises(HeadwayError, match=f"--chat-template.*{cause}"):
        chat(tiny_model, chat_template=str(path))
