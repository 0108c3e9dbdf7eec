"""How the files beside tokenizer.json can give tokens, and what transformers makes of each."""

import json
from typing import NamedTuple

from tests.support import cases, tiny

A, X, Y = ord("a"), tiny.VOCAB, tiny.VOCAB + 1
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


class Case(NamedTuple):
    files: dict
    ids: list
    shown: str = "a"  # The ids decoded, without special tokens.
    text: str = "a<|x|>"

    def write(self, folder):
        return cases.write(folder, {"vocab_size": Y + 1} | self.files)


def token(text, special=True, **flags):
    return {"content": text, "special": special, "normalized": False, **flags}


def decoder(tokens, **fields):
    return {CONFIG: {"added_tokens_decoder": tokens, **fields}}


_SPELT = [*b"a<|x|>"]
_BOTH = {"text": "<|y|>a<|x|>"}
_PLAIN_X = {"tokenizer.json": cases.with_tokens(plain=["<|x|>"])["tokenizer.json"]}
_GAP = json.loads(json.dumps(_PLAIN_X).replace(str(X), str(Y)))

CASES = {
    "decoder": Case(decoder({X: token("<|x|>")}), [A, X]),
    "decoder, plain": Case(decoder({X: token("<|x|>", False)}), [A, X], "a<|x|>"),
    "decoder, out of order": Case(
        decoder({Y: token("<|x|>"), X: token("<|y|>")}), [X, A, Y], **_BOTH
    ),
    "decoder, with a gap": Case(decoder({Y: token("<|x|>")}), [A, X]),
    "decoder, stripping": Case(decoder({X: token("<|x|>", lstrip=True)}), [A, X], text="a <|x|>"),
    "decoder, changing a flag": Case(
        decoder({tiny.SAY: token("<|say|>", rstrip=True)}), [tiny.SAY, A], text="<|say|> a"
    ),
    "decoder, making special": Case(_PLAIN_X | decoder({X: token("<|x|>")}), [A, X]),
    "decoder, with a name": Case(decoder({X: token("<|x|>", False)}, pad_token="<|x|>"), [A, X]),
    "decoder, over old files": Case(
        decoder({}) | {ADDED: {"<|x|>": X}, MAP: {"pad_token": "<|x|>"}}, _SPELT, "a<|x|>"
    ),
    "added_tokens.json": Case({ADDED: {"<|x|>": Y, "<|y|>": X}}, [X, A, Y], "<|y|>a<|x|>", **_BOTH),
    "added_tokens.json, named": Case({ADDED: {"<|x|>": X}, MAP: {"pad_token": "<|x|>"}}, [A, X]),
    "added_tokens.json, id taken": Case({ADDED: {"<|x|>": tiny.SAY}}, _SPELT, "a<|x|>"),
    "map": Case({MAP: {"pad_token": {"content": "<|x|>", "lstrip": True}}}, [A, X], text="a <|x|>"),
    "map, over the config": Case(
        {CONFIG: {"pad_token": "<|y|>"}, MAP: {"pad_token": "<|x|>"}}, [A, X]
    ),
    "map, additional": Case({MAP: {"additional_special_tokens": ["<|x|>"]}}, [A, X]),
    "named": Case({CONFIG: {"pad_token": "<|x|>", "bos_token": "<|y|>"}}, [X, A, Y], **_BOTH),
    "named, as an object": Case(
        {CONFIG: {"unk_token": {"__type": "AddedToken", "content": "<|x|>"}}}, [A, X]
    ),
    "named, in the model": Case({CONFIG: {"pad_token": "b"}}, [A, ord("b")], text="ab"),
    "named, plain": Case(_PLAIN_X | {CONFIG: {"pad_token": "<|x|>"}}, [A, X]),
    "named freely": Case({CONFIG: {"image_token": "<|x|>"}}, [A, X]),
    "additional": Case({CONFIG: {"additional_special_tokens": ["<|x|>"]}}, [A, X]),
    "extra": Case({CONFIG: {"extra_special_tokens": ["<|y|>", "<|x|>"]}}, [X, A, Y], **_BOTH),
    "extra, by name": Case({CONFIG: {"extra_special_tokens": {"tool_token": "<|x|>"}}}, [A, X]),
    "extra, empty": Case(
        {CONFIG: {"extra_special_tokens": {}, "additional_special_tokens": ["<|x|>"]}}, [A, X]
    ),
    "add_bos_token": Case(
        {CONFIG: {"bos_token": "<|role|>", "add_bos_token": True, "add_eos_token": True}},
        [A],
        text="a",
    ),
    "decoder, never making plain": Case(
        decoder({tiny.SAY: token("<|say|>", False)}), [A, tiny.SAY], text="a<|say|>"
    ),
    "additional, over the map's": Case(
        {
            CONFIG: {"additional_special_tokens": ["<|y|>"]},
            MAP: {"additional_special_tokens": ["<|x|>"]},
        },
        [X, *_SPELT],
        "a<|x|>",
        **_BOTH,
    ),
    "split_special_tokens": Case(
        decoder({X: token("<|x|>")}, split_special_tokens=True), _SPELT, "a<|x|>"
    ),
    "a gap in tokenizer.json": Case(_GAP, [A, X], "a<|x|>"),
}
