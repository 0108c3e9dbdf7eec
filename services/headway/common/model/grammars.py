"""llguidance, set up alike for the router and the worker."""

import json
import re
import secrets
from pathlib import Path
from typing import Any

from llguidance import LLParserLimits, LLTokenizer

from headway.common.errors import HeadwayError, first_line
from headway.common.model.model_files import end_token_ids, read_json, read_tokenizer, text_config

# The library's own limits on a grammar's size and on the work for one token. Verbose errors would
# quote the output so far.
LIMITS = LLParserLimits(verbose_errors=False)
MAX_ERROR_LENGTH = 400

# What llguidance says when it cannot go on, and what that means to the constraint's author.
_CAUSES = {
    "Current row has|Too many items": (
        "it leaves too many alternatives open at one place; "
        "use fewer optional properties, or fewer branches"
    ),
    "too many (expressions|states)|fuel|too big|schema too large|stack level": (
        "it takes too much work to follow; make it smaller, or use lower counts of repetition"
    ),
    "NoExtension": "no text can satisfy it from here on",
    "doesn't satisfy the grammar": "the model's tokenizer cannot spell the text that it asks for",
}
_UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")


def load_tokenizer(folder: Path) -> LLTokenizer | str:
    """The tokenizer, or why this model cannot follow grammars. It holds the GIL for a second.

    Its special tokens have made-up names: refer to them by id.
    """
    if not (end_ids := end_token_ids(folder)):
        return "the model has no end-of-text token"
    try:
        size = text_config(read_json(folder / "config.json"))["vocab_size"]
        tokenizer, _ = read_tokenizer(folder)
        _hide_added_tokens(tokenizer, end_ids, size)
        _keep_text_unchanged(tokenizer)
        return LLTokenizer(json.dumps(tokenizer), size, end_ids)
    except (HeadwayError, ValueError, KeyError) as error:
        return f"llguidance cannot read the model's tokenizer: {first_line(error)}"


def brief(error: str) -> str:
    """One line; in the terms of the constraint's author if the error is a known one."""
    return known_cause(error) or " ".join(error.split())[:MAX_ERROR_LENGTH]


def known_cause(error: str) -> str:
    return next((cause for words, cause in _CAUSES.items() if re.search(words, error)), "")


def _hide_added_tokens(tokenizer: dict[str, Any], end_ids: list[int], size: int) -> None:
    """llguidance tokenises the text that a grammar forces, and then rejects any special token in
    the result. With names that no text has, those tokens leave their text to ordinary ones."""
    added = [token for token in tokenizer["added_tokens"] if token["id"] < size]
    tokenizer["added_tokens"] = added
    mark, names = secrets.token_hex(8), dict[str, str]()
    for token in added:
        text = token["content"]
        token["lstrip"] = False
        token["rstrip"] = False
        bracketed = text.startswith("<") and text.endswith(">")  # Special to llguidance.
        if token["special"] or bracketed or token["id"] in end_ids:
            token["content"] = f"<{mark}{token['id']}>"
            names[text] = token["content"]

    model = tokenizer["model"]
    if isinstance(model["vocab"], dict):
        for text in names.keys() & model["vocab"].keys():
            model["vocab"][names[text]] = model["vocab"].pop(text)
    else:
        model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [
            pair for pair in pairs if names.keys().isdisjoint([*pair, "".join(pair)])
        ]


def _keep_text_unchanged(tokenizer: dict[str, Any]) -> None:
    """The tokens of forced text must spell exactly that text."""
    tokenizer["padding"] = None
    tokenizer["truncation"] = None
    normalizer = tokenizer.get("normalizer") or {}
    if normalizer.get("type") in _UNICODE_FORMS:
        tokenizer["normalizer"] = None
    elif steps := normalizer.get("normalizers"):
        normalizer["normalizers"] = [step for step in steps if step["type"] not in _UNICODE_FORMS]
    splitter = tokenizer.get("pre_tokenizer") or {}
    for step in splitter.get("pretokenizers", [splitter]):
        if step.get("type") == "ByteLevel":
            step["add_prefix_space"] = False
