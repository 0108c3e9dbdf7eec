"""What the router knows of the model: how text becomes token ids, and which ids exist."""

import json
import os
import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from headway.common.errors import HeadwayError, first_line
from headway.common.model import grammars
from headway.common.model.fingerprint import tokenizer_digest
from headway.common.model.model_files import (
    config_digest,
    end_token_ids,
    read_config,
    read_json,
    read_tokenizer,
    text_config,
    tokenizer_folder,
)
from headway.router.settings import Presenting
from headway.router.text import thoughts
from headway.router.text.chat_template import Chat
from headway.router.text.defaults import read_defaults
from headway.router.text.dialect import Dialect
from headway.router.text.encoding import encode, too_long
from headway.router.text.tools import ToolUse

MAX_PLAIN_ADDED = 64
DEFAULT_PRESENTING = Presenting()

_TURN_MARKER = re.compile(r"<([|\N{FULLWIDTH VERTICAL LINE}]).+\1>")


class Prompt(NamedTuple):
    ids: Sequence[int]
    thinking: thoughts.Thinking | None = None


class Vocabulary:
    def __init__(self, folder: Path, presenting: Presenting = DEFAULT_PRESENTING) -> None:
        self.folder = folder
        whole_config = read_config(folder)
        self.config = text_config(whole_config)
        self.config_digest = config_digest(whole_config)
        for name in ("vocab_size", "max_position_embeddings"):
            if type(self.config.get(name)) is not int:
                raise HeadwayError(f"{folder / 'config.json'} has no {name}")
        self.size: int = self.config["vocab_size"]
        self.end_ids = end_token_ids(folder)
        self.tokenizer = _load(folder)
        config = read_json(tokenizer_folder(folder) / "tokenizer_config.json", optional=True)
        self._splits_specials = bool(config.get("split_special_tokens"))
        self.digest = tokenizer_digest(folder)
        self.grammar_tokenizer = grammars.load_tokenizer(folder)
        self.dialect = Dialect(tokenizer_folder(folder), presenting)
        self.defaults = {} if presenting.no_generation_config else read_defaults(folder)

        added = self.tokenizer.get_added_tokens_decoder()
        self.added = {token.content: id for id, token in added.items()}
        self._added_texts = {id: token.content for id, token in added.items()}
        self.specials = {token.content: id for id, token in added.items() if token.special}
        # DeepSeek's tokenizers do not call the tokens that begin a turn special.
        plain, sources = self.added.keys() - self.specials.keys(), self.dialect.sources
        markers = {text for text in plain if _TURN_MARKER.fullmatch(text) and text in sources}
        self._text_tokenizer = _reading_specials_as_text(self.tokenizer, markers)
        longest_first = sorted([*self.specials, *markers], key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.allowed_specials = self._named_in(presenting.allowed_special_tokens)

    def _named_in(self, listed: str) -> list[str]:
        texts = sorted({text.strip() for text in listed.split(",")} - {""})
        for text in texts:
            if text not in self.added:
                fault = "is not one of the tokenizer's special tokens"
            elif self.added[text] >= self.size:
                fault = "has no row in the model's embedding"
            else:
                continue
            raise HeadwayError(f"--allowed-special-tokens: {text!r} {fault}")
        return texts

    def special_among(self, markers: Iterable[str]) -> dict[int, str]:
        """Decoding drops special tokens, but a parser has to see its markers."""
        return {self.specials[marker]: marker for marker in markers if marker in self.specials}

    def plain_added(self, *, but: Collection[str]) -> list[int]:
        """Added tokens that are not special."""
        plain = self.added.keys() - self.specials.keys() - set(but)
        return sorted(self.added[text] for text in plain)[:MAX_PLAIN_ADDED]

    def token_bytes(self, token: int) -> bytes:
        """They may be part of a character."""
        if token in self._added_texts:  # llguidance knows the special ones by other names.
            return self._added_texts[token].encode()
        if self.tokenizer.id_to_token(token) is None:  # A row that pads the embedding.
            return b""
        if isinstance(self.grammar_tokenizer, str):
            return self.tokenizer.decode([token], skip_special_tokens=False).encode()
        return self.grammar_tokenizer.decode_bytes([token])

    def encode(self, text: str, context: int, *, add_special_tokens: bool = True) -> list[int]:
        tokenizer = self._text_tokenizer if self._splits_specials else self.tokenizer
        return encode(tokenizer, text, context, framed=add_special_tokens)

    def spellings(self, word: str) -> list[list[int]]:
        """As a text of its own, and within one: SentencePiece begins a text with a space."""
        found = [self.tokenizer.encode(word, add_special_tokens=False).ids]
        if not isinstance(self.grammar_tokenizer, str):
            found.append(self.grammar_tokenizer.tokenize_str(word))
        return [ids for at, ids in enumerate(found) if ids and ids not in found[:at]]

    def encode_chat(self, chat: Chat, tools: ToolUse | None, context: int) -> Prompt:
        """Special tokens come from the template alone. One spelt out in a message stays text, so
        that a user cannot end their turn and speak as the system, unless the operator allows it."""
        mark, spelt = secrets.token_hex(16), list[str]()

        def hide_one(match: re.Match[str]) -> str:
            if match[0] in self.allowed_specials:
                return match[0]
            spelt.append(match[0])
            if len(spelt) > context:
                raise too_long(f"over {context} tokens", context)
            return f"{mark}{len(spelt) - 1}{mark}"

        def hide_key(key: str) -> str:
            """Some templates print a key as a tag, whose brackets could complete a token."""
            if key.isidentifier() or not self._special.search(f"<{key}></{key}>"):
                return str(hide(key))
            spelt.append("")
            fence = f"{mark}{len(spelt) - 1}{mark}"
            return f"{fence}{hide(key)}{fence}"

        def hide(value: Any) -> Any:
            if isinstance(value, dict):
                return {hide_key(key): hide(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [hide(item) for item in value]
            return self._special.sub(hide_one, value) if isinstance(value, str) else value

        def restore(text: str) -> str:
            return re.sub(rf"{mark}(\d+){mark}", lambda match: spelt[int(match[1])], text)

        hidden = replace(
            chat,
            messages=hide(chat.messages),
            tools=hide(chat.tools),
            documents=hide(chat.documents),
            variables=hide(chat.variables),
        )
        begun = chat.messages[-1]["content"] if chat.continue_final_message else ""
        text, thinking = self.dialect.render(hidden, tools, begun)
        if not spelt:
            return Prompt(encode(self.tokenizer, text, context), thinking)
        ids = []
        for index, piece in enumerate(self._special.split(text)):  # Odd pieces are special tokens.
            tokenizer = self.tokenizer if index % 2 else self._text_tokenizer
            ids += encode(tokenizer, restore(piece), context)
            if len(ids) > 2 * context:  # Nearer to the limit, the caller gives the exact count.
                raise too_long(f"over {len(ids) - 1} tokens", context)
        return Prompt(ids, thinking)


def _load(folder: Path) -> Tokenizer:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The cores belong to the workers.
    path = tokenizer_folder(folder) / "tokenizer.json"
    if not path.exists():
        raise HeadwayError(f"cannot read {path}: it is missing. --tokenizer takes another model's")
    description, _ = read_tokenizer(folder)
    try:
        return Tokenizer.from_str(json.dumps(description | {"padding": None, "truncation": None}))
    except Exception as error:  # The library raises plain Exception.
        raise HeadwayError(f"cannot read {path}: {first_line(error)}") from None


def _reading_specials_as_text(tokenizer: Tokenizer, markers: Collection[str]) -> Tokenizer:
    """A twin that shares its model, and spells out its special tokens and these other ones."""
    twin = Tokenizer(tokenizer.model)
    twin.normalizer, twin.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer
    twin.post_processor = tokenizer.post_processor
    added: list[AddedToken] = [t for _, t in sorted(tokenizer.get_added_tokens_decoder().items())]
    for token in added:
        token.special |= token.content in markers
    twin.add_tokens(added)
    twin.encode_special_tokens = True
    return twin
