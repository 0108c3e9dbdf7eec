"""The tokens that the files beside tokenizer.json add to it, by the rules of transformers 5.

As there, `add_bos_token` and `add_eos_token` count for nothing: tokenizer.json's post-processor
says what goes around a prompt.
"""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

# The order in which those that are new get their ids. Any other name comes after them.
_NAMES = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenFiles:
    """Malformed files raise built-in errors, such as KeyError and TypeError."""

    config: Json  # tokenizer_config.json
    special_map: Json  # special_tokens_map.json
    added: Json  # added_tokens.json

    def named(self) -> dict[str, Json]:
        """`bos_token` and the like, each with the fields of an entry in tokenizer.json."""
        fields = dict.fromkeys(_NAMES) | self.config | self.special_map
        given = {name: value for name, value in fields.items() if name.endswith("_token")}
        for file in (self.config, self.special_map):
            if isinstance(extra := file.get("extra_special_tokens"), dict):
                given |= extra
        return {
            name: _special(value) for name, value in given.items() if isinstance(value, str | dict)
        }

    def changes(self, tokenizer: Json) -> list[Json]:
        """The entries that the `added_tokens` of tokenizer.json lack, or have with other flags."""
        own = {token["content"]: token for token in tokenizer.get("added_tokens", [])}
        named = {token["content"]: token for token in self.named().values()}
        wanted = {text: _entry(token) for text, token in own.items()}
        wanted |= {token["content"]: token for token in self._numbered(own)}
        for token in [*named.values(), *self._unnamed()]:
            wanted.setdefault(token["content"], token)
        wanted.pop("", None)

        ids = tokenizer["model"]["vocab"]
        if isinstance(ids, list):  # Unigram's pieces and scores.
            ids = {text: id for id, (text, _) in enumerate(ids)}
        free = max([len(ids), *(token["id"] + 1 for token in own.values())])
        changes = []
        for text, token in wanted.items():
            id = own[text]["id"] if text in own else ids.get(text, free)
            free += id == free
            before = own.get(text, {})
            token["special"] |= text in named or bool(before.get("special"))
            if token != _entry(before):
                changes.append({"id": id, **token})
        return changes

    def _numbered(self, own: dict[str, Json]) -> list[Json]:
        """Their numbers give only their order: a new token gets the next free id."""
        specials = {token["content"] for token in [*self.named().values(), *self._unnamed()]}
        taken = {token["id"] for token in own.values()}
        tokens = {
            int(id): _entry({"content": text, "special": text in specials})
            for text, id in self.added.items()
            if id not in taken
        }
        for id, fields in (self.config.get("added_tokens_decoder") or {}).items():
            tokens[int(id)] = _entry(fields)
        return [tokens[id] for id in sorted(tokens)]

    def _unnamed(self) -> list[Json]:
        extra, old = "extra_special_tokens", "additional_special_tokens"
        fields = [self.config.get(extra) or self.config.get(old), self.special_map.get(extra)]
        lists = [given for given in fields if given and isinstance(given, list)]
        return [_special(t) for given in lists or [self.special_map.get(old) or []] for t in given]


def _special(token: str | Json) -> Json:
    return _entry(({"content": token} if isinstance(token, str) else token) | {"special": True})


def _entry(fields: Json) -> Json:
    if not isinstance(text := fields.get("content", ""), str):
        raise TypeError(f"a token's content is {text!r}")
    given = {"normalized": not fields.get("special")} | fields
    return {"content": text} | {flag: bool(given.get(flag)) for flag in _FLAGS}
