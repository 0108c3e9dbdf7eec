"""A random checkpoint of each family, with the traits of published ones spread over them."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headway.models.families import FAMILIES
from headway.models.loading.source import ModelConfig
from headway.weights.codecs.mxfp4 import BLOCKS, SCALES
from tests.matrix import vocabularies
from tests.support import families, tiny

CONTEXT = 512
HIDDEN_SIZE = 72  # A whole group of quantised weights, and part of another.
MXFP4_HIDDEN_SIZE = 160  # That format needs a multiple of 32.


class Traits(NamedTuple):
    tokenizer: Callable[[], dict]
    opener: str  # Of a tool call. It tells the router the format.
    tied: bool
    end_tokens: int = 1
    reserved_to: int = 1  # Reserved tokens fill the tokenizer up to a multiple of this.
    padded_to: int = 1  # Rows that no token has fill the embedding up to a multiple of this.


GRANITE, HERMES = "<|tool_call|>", "<tool_call>"
_TRAITS = [
    Traits(vocabularies.metaspace, HERMES, tied=True, end_tokens=2, padded_to=50),
    Traits(vocabularies.byte_level, GRANITE, tied=True, reserved_to=32),
    Traits(vocabularies.prepend, GRANITE, tied=False, end_tokens=3, reserved_to=32),
    Traits(vocabularies.metaspace, HERMES, tied=False, reserved_to=32),
    Traits(vocabularies.byte_level, HERMES, tied=True),
    Traits(vocabularies.byte_level, HERMES, tied=False, end_tokens=2, padded_to=128),
]
TRAITS = dict(zip((family.model_type for family in FAMILIES), itertools.cycle(_TRAITS)))


class Checkpoint(NamedTuple):
    folder: Path
    vocab_size: int
    ids: dict[str, int]  # Of the tokenizer's pieces and added tokens.
    end_ids: list[int]
    opener_id: int


def write(folder, family):
    """Its shape is that of the family's fixture in tests/data/families, but wider."""
    fixture = families.DATA / family / "config.json"
    assert fixture.is_file(), f"{family} has no fixture: add it to tests/data/make_families.py"
    traits = TRAITS[family]
    tokenizer = {"version": "1.0"} | traits.tokenizer()
    end_ids = [vocabularies.add(tokenizer, f"<|end{at}|>") for at in range(traits.end_tokens)]
    vocabularies.add(tokenizer, "<|role|>")
    opener_id = vocabularies.add(tokenizer, traits.opener, special=traits.opener == GRANITE)
    if traits.opener == HERMES:
        vocabularies.add(tokenizer, "</tool_call>", special=False)
    for at in range(-vocabularies.size(tokenizer) % traits.reserved_to):
        vocabularies.add(tokenizer, f"<|reserved{at}|>")
    vocab_size = vocabularies.size(tokenizer) + -vocabularies.size(tokenizer) % traits.padded_to

    fields = json.loads(fixture.read_text())
    changes = {
        "vocab_size": vocab_size,
        "hidden_size": MXFP4_HIDDEN_SIZE if "quantization_config" in fields else HIDDEN_SIZE,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": traits.tied,
        "eos_token_id": end_ids[0],
    }
    if "linear_key_head_dim" in fields:  # A narrow head's output is often near 0 before its norm.
        changes |= {"linear_key_head_dim": 48, "linear_value_head_dim": 40}
    files = {
        "config.json": fields | changes,
        "generation_config.json": {"eos_token_id": end_ids},
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"chat_template": _template(traits), "eos_token": "<|end0|>"},
    }
    for name, fields in files.items():
        (folder / name).write_text(json.dumps(fields))
    config = ModelConfig(folder)
    weights = tiny.draw(config.spec, config.family, head=not traits.tied)
    rng = np.random.default_rng(0)
    for name, values in weights.items():
        if name.endswith("bias") and values.ndim == 1:  # Drawn around 1, as norms are.
            values -= 1
        elif name.endswith((BLOCKS, SCALES)):
            low, high = (0, 256) if name.endswith(BLOCKS) else (120, 124)
            weights[name] = rng.integers(low, high, values.shape, np.uint8)
    tiny.save(folder / "model.safetensors", weights, "BF16")
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    return Checkpoint(folder, vocab_size, tokenizer["model"]["vocab"] | added, end_ids, opener_id)


def _template(traits):
    return (
        f"{{# {traits.opener} #}}"
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
        "{% for document in documents or [] %}{{ document.text }} {% endfor %}"
        "{% for m in messages %}<|role|>{{ m.content }}{{ eos_token }}{% endfor %}<|role|>"
        "{% if add_generation_prompt %}"
        "{{ '<think>' if reasoning_effort == 'high' else '</think>' }}{% endif %}"
    )
