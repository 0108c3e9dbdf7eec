"""What the router knows of the model: how text becomes token ids, and which ids exist."""

import re
import secrets
from pathlib import Path

import tokenizers

from headway.common.errors import HeadwayError, first_line
from headway.common.model_files import config_digest, read_json
from headway.router.chat import ChatTemplate


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "config.json")
        generation = read_json(folder / "generation_config.json", optional=True)
        self.config_digest = config_digest(config)
        if type(config.get("vocab_size")) is not int:
            raise HeadwayError(f"{folder / 'config.json'} has no vocab_size")
        self.size: int = config["vocab_size"]
        self.end_ids = _ids(config.get("eos_token_id")) | _ids(generation.get("eos_token_id"))
        tokenizers.set_max_threads(1)  # The cores belong to the workers.
        path = folder / "tokenizer.json"
        try:
            self.tokenizer = tokenizers.Tokenizer.from_file(path).compile()
        except Exception as error:  # The library raises plain Exception too.
            raise HeadwayError(f"cannot read {path}: {first_line(error)}") from None
        self._template = ChatTemplate(folder)
        special = [token.content for token in self.tokenizer.added_tokens.values() if token.special]
        longest_first = sorted(special, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        """Special tokens come from the template alone. One spelt out in a message stays text, so
        that a user cannot end their turn and speak as the system."""
        mark, spelt = secrets.token_hex(16), list[str]()

        def hide(match: re.Match[str]) -> str:
            spelt.append(match[0])
            return f"{mark}{len(spelt) - 1}{mark}"

        text = self._template.render(
            [
                {**message, "content": self._special.sub(hide, message["content"])}
                for message in messages
            ]
        )
        if not spelt:
            return self._encode(text)
        ids = []
        for index, piece in enumerate(self._special.split(text)):  # Odd pieces are special tokens.
            restored = re.sub(rf"{mark}(\d+){mark}", lambda match: spelt[int(match[1])], piece)
            ids += self._encode(restored, special_as_text=index % 2 == 0)
        return ids

    def _encode(
        self, text: str, *, add_special_tokens: bool = False, special_as_text: bool = False
    ) -> list[int]:
        encoding = self.tokenizer.encode(
            text,
            add_special_tokens=add_special_tokens,
            encode_special_tokens=special_as_text,
            padding=None,
            truncation=None,
        )
        return list(encoding.ids)


def _ids(field: object) -> set[int]:
    return {
        value for value in (field if isinstance(field, list) else [field]) if type(value) is int
    }
