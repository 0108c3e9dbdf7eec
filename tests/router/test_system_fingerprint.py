import datetime
import json
import re
import shutil
from types import SimpleNamespace

import pytest

from headway.router import system_fingerprint
from headway.router.settings import Presenting
from headway.router.system_fingerprint import SystemFingerprint
from headway.router.text.vocabulary import Vocabulary
from headway.v1.fingerprint_pb2 import Fingerprint
from tests.support import tiny

RANK = {f.name: "a" if f.type == f.TYPE_STRING else 16 for f in Fingerprint.DESCRIPTOR.fields}


def rank(**changes):
    return Fingerprint(**RANK | changes).SerializeToString()


def of(folder, tool_format="auto"):
    return SystemFingerprint(Vocabulary(folder, Presenting(tool_format=tool_format))).of(rank())


@pytest.fixture(scope="module")
def usual(tiny_model):
    return of(tiny_model)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


def edit(path, **changes):
    fields = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(fields | changes))


def test_it_follows_every_field_of_a_rank_that_decides_bits(tiny_model, usual):
    assert re.fullmatch("fp_[0-9a-f]{16}", usual)
    system = SystemFingerprint(Vocabulary(tiny_model))
    same = {name for name, value in RANK.items() if system.of(rank(**{name: value * 2})) == usual}
    assert same == {"block_size"}


def test_a_folders_path_and_the_place_of_its_template_play_no_part(folder, usual):
    edit(folder / "config.json", _name_or_path=str(folder), eos_token_id=[float(tiny.END)])
    edit(folder / "tokenizer_config.json", name_or_path=str(folder), chat_template=None)
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    assert of(folder) == usual


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
        ("tokenizer_config.json", {"chat_template": tiny.TEMPLATE + "Well,"}),
        ("tokenizer_config.json", {"eos_token": tiny.SPECIAL[1]}),
        ("generation_config.json", {"eos_token_id": tiny.SAY}),
        ("generation_config.json", {"temperature": 0.6}),
    ],
)
def test_it_follows_the_files_that_the_router_reads(folder, usual, name, change):
    edit(folder / name, **change)
    assert of(folder) != usual


def test_it_follows_the_tool_format_in_effect(folder):
    edit(folder / "tokenizer_config.json", chat_template=tiny.TEMPLATE + "{# <tool_call> #}")
    assert of(folder) == of(folder, "hermes") != of(folder, "granite")


def test_it_follows_the_text_version(tiny_model, usual, monkeypatch):
    monkeypatch.setattr(system_fingerprint, "TEXT_VERSION", system_fingerprint.TEXT_VERSION + 1)
    assert of(tiny_model) != usual


@pytest.mark.parametrize("library", ["jinja2", "llguidance", "tokenizers", "headway"])
def test_it_follows_the_routers_libraries_alone(tiny_model, usual, monkeypatch, library):
    real = system_fingerprint.version
    monkeypatch.setattr(system_fingerprint, "version", lambda n: "0" if n == library else real(n))
    assert (of(tiny_model) == usual) == (library == "headway")


def test_it_follows_the_date_only_if_the_template_does(tiny_model, folder, monkeypatch):
    edit(folder / "tokenizer_config.json", chat_template="{{ strftime_now('%d') }}")
    plain, dated = (SystemFingerprint(Vocabulary(one)) for one in (tiny_model, folder))
    days = iter([datetime.date(2026, 1, day) for day in (1, 1, 2)])
    monkeypatch.setattr(system_fingerprint, "date", SimpleNamespace(today=lambda: next(days)))
    assert dated.of(rank()) == dated.of(rank()) != dated.of(rank())
    assert len({plain.of(rank()) for _ in range(2)}) == 1
