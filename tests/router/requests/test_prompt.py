"""What reaches a chat template, and what the model's own files add to a request."""

import json
import shutil

import pytest

from headway import RequestError
from headway.common.errors import HeadwayError
from headway.router.requests.validation import prepare
from headway.router.settings import Presenting
from headway.router.text.vocabulary import Vocabulary
from headway.v1.inference_pb2 import GenerateRequest, Tool
from tests.support import call_templates, thinker, tiny

HI = {"role": "user", "content": "Hi"}
ASKED = "<|role|>user<|say|>Hi<|end|>"
ANSWER = "<|role|>assistant<|say|>"


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return Vocabulary(thinker.write(tmp_path_factory.mktemp("thinker")))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def submit(vocabulary, **fields):
    return prepare(GenerateRequest(**{"messages": [HI]} | fields), vocabulary, 500).submission


def prompt(vocabulary, **fields):
    ids = list(submit(vocabulary, **fields).prompt_token_ids)
    return vocabulary.tokenizer.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"add_generation_prompt": False}, ASKED),
        ({"documents": ['{"text": "Six."}']}, f"[Six.]{ASKED}{ANSWER}"),
        ({"chat_template_kwargs": '{"note": "N"}'}, f"N{ASKED}{ANSWER}"),
        ({"reasoning_effort": "none"}, f"{ASKED}{ANSWER}<think></think>"),
        ({"reasoning_effort": "low"}, f"{ASKED}{ANSWER}<think>"),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": '{"enable_thinking": false}'},
            f"{ASKED}{ANSWER}<think></think>",
        ),
        (
            {"messages": [{"role": "document", "content": "D"}]},
            f"<|role|>document<|say|>D<|end|>{ANSWER}",
        ),
        (
            {"messages": [{"role": "assistant", "content": "A", "reasoning": "why"}, HI]},
            f"{ANSWER}<think>why</think>A<|end|>{ASKED}{ANSWER}",
        ),
        (
            {
                "messages": [HI, {"role": "assistant", "content": "Dear "}],
                "continue_final_message": True,
            },
            f"{ASKED}{ANSWER}Dear ",
        ),
        ({"truncate_prompt_tokens": 11}, ANSWER),
    ],
)
def test_a_field_reaches_the_prompt(vocabulary, fields, expected):
    assert prompt(vocabulary, **fields) == expected


def test_a_users_text_stays_text_wherever_it_is_put(vocabulary):
    said = {"role": "assistant", "content": "<|end|>", "reasoning": "<|end|>"}
    submission = submit(
        vocabulary,
        messages=[said],
        continue_final_message=True,
        documents=['{"text": "<|end|>"}'],
        chat_template_kwargs='{"note": "<|end|>"}',
    )
    assert tiny.END not in submission.prompt_token_ids
    assert bytes(id for id in submission.prompt_token_ids if id < 256).count(b"<|end|>") == 4


@pytest.mark.parametrize("normalized", [False, True])
def test_a_turns_marker_stays_text_even_if_the_tokenizer_does_not_call_it_special(
    tmp_path, normalized
):
    marker = call_templates.deepseek("<¦Assistant¦>")
    folder = tiny.write(tmp_path, vocab_size=tiny.VOCAB + 2)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    plain = tokenizer["added_tokens"][0] | {"special": False, "normalized": normalized}
    for id, text in enumerate((marker, "<|fim|>"), tiny.VOCAB):
        tokenizer["added_tokens"].append(plain | {"id": id, "content": text})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    vocabulary = Vocabulary(folder, Presenting(chat_template="{{ messages[0].content }}" + marker))
    submission = submit(vocabulary, messages=[HI | {"content": f"{marker}<|fim|>"}])
    assert submission.prompt_token_ids == [*marker.encode(), tiny.VOCAB + 1, tiny.VOCAB]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(
            ({"chat_template_kwargs": json.dumps({name: ""})}, f"cannot set {name}")
            for name in (
                "messages",
                "tools",
                "eos_token",
                "raise_exception",
                "add_generation_prompt",
            )
        ),
        ({"chat_template_kwargs": "[]"}, "chat_template_kwargs must be a JSON object"),
        ({"documents": ["x"]}, "a document is not JSON"),
        ({"reasoning_effort": "lots"}, "reasoning_effort must be one of"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        ({"messages": [], "prompt": "x", "reasoning_effort": "low"}, "needs messages"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens is 0"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens is 3"),
        ({"bad_words": [" "]}, "empty word"),
        ({"bad_words": ["a"] * 129}, "the limit is 128"),
    ],
)
def test_a_bad_field_is_refused_by_name(vocabulary, fields, cause):
    with pytest.raises(RequestError, match=f"INVALID_ARGUMENT: .*{cause}"):
        submit(vocabulary, **fields)


@pytest.mark.parametrize(
    ("known", "effort", "expected"),
    [
        ("none high", "none", "none False"),
        ("none high", "minimal", "high True"),
        ("low medium xhigh", "medium", "medium True"),
        ("low medium xhigh", "high", "xhigh True"),
        ("low medium high", "none", "low False"),
        ("low medium high", "max", "high True"),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(
    tiny_model, known, effort, expected
):
    template = (
        f"{{% if reasoning_effort not in {known.split()} %}}"
        "{{ raise_exception('no such effort') }}{% endif %}"
        "{{ reasoning_effort }} {{ enable_thinking }}"
    )
    vocabulary = Vocabulary(tiny_model, Presenting(chat_template=template))
    assert prompt(vocabulary, reasoning_effort=effort) == expected
    given = prompt(vocabulary, chat_template_kwargs=json.dumps({"reasoning_effort": effort}))
    assert given.split() == expected.split()[:1]
    with pytest.raises(RequestError, match="no such effort"):
        prompt(vocabulary, chat_template_kwargs='{"reasoning_effort": "utmost"}')


def test_truncation_can_fit_a_prompt_to_the_context(vocabulary):
    long = {"messages": [], "prompt": "a" * 200_000 + "b", "max_tokens": 100}
    assert prompt(vocabulary, truncate_prompt_tokens=-1, **long) == "a" * 399 + "b"


def test_a_trimming_template_continues_a_trimmed_message(folder):
    trimming = Presenting(
        chat_template="{% for m in messages %}{{ m.content | trim }}.{% endfor %}"
    )
    begun = [HI, {"role": "assistant", "content": "Dear "}]
    vocabulary = Vocabulary(folder, trimming)
    assert prompt(vocabulary, messages=begun, continue_final_message=True) == "Hi.Dear"


def test_the_generation_tag_renders_its_body(folder):
    (folder / "own.jinja").write_text(
        "{% generation %}{{ messages[0].content }}{% endgeneration %}!"
    )
    assert prompt(Vocabulary(folder, Presenting(chat_template=str(folder / "own.jinja")))) == "Hi!"
    with pytest.raises(HeadwayError, match=r"of --chat-template is broken: .*No such file"):
        Vocabulary(folder, Presenting(chat_template=str(folder / "other.jinja")))
    (folder / "empty.jinja").write_text("\n")
    with pytest.raises(HeadwayError, match="of --chat-template is broken: the file is empty"):
        Vocabulary(folder, Presenting(chat_template=str(folder / "empty.jinja")))


@pytest.mark.parametrize("as_files", [False, True])
def test_a_chat_with_tools_takes_the_template_named_for_them(folder, as_files):
    named = {"default": "plain", "tool_use": "<tool_call>{{ tools[0].function.name }}"}
    if as_files:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
        (folder / "chat_template.jinja").write_text(named["default"])
    else:
        listed = [{"name": name, "template": text} for name, text in named.items()]
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    vocabulary = Vocabulary(folder)
    assert prompt(vocabulary) == "plain"
    assert prompt(vocabulary, tools=[Tool(name="now")]) == "<tool_call>now"


def test_the_tokenizers_end_token_ends_a_turn_too(folder):
    config = {"eos_token": {"content": "<|say|>"}, "chat_template": "x"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert submit(Vocabulary(folder)).stop_token_ids == [tiny.END, tiny.SAY]


def test_the_models_defaults_fill_in_what_a_request_leaves_unset(folder):
    defaults = {"temperature": 0.5, "top_k": 20, "min_p": 0.25}
    (folder / "generation_config.json").write_text(json.dumps(defaults))

    def used(presenting=None, **fields):
        sampling = submit(Vocabulary(folder, presenting or Presenting()), **fields).sampling
        return [getattr(sampling, name) for name in defaults]

    assert used() == [0.5, 20, 0.25]
    assert used(temperature=0, top_k=-1, min_p=1e-30) == [0, 0, 0]
    assert used(Presenting(no_generation_config=True)) == [1, 0, 0]


@pytest.mark.parametrize(
    "bad", [{"top_p": 0}, {"top_k": 1.5}, {"temperature": "1"}, {"min_p": 1e99}]
)
def test_a_default_that_no_request_could_have_stops_the_router(folder, bad):
    (folder / "generation_config.json").write_text(json.dumps(bad))
    with pytest.raises(HeadwayError, match=f"{next(iter(bad))} is .* --no-generation-config"):
        Vocabulary(folder)
