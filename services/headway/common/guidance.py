"""llguidance, set up alike for the router, which checks grammars, and the worker."""

from pathlib import Path

from llguidance import LLParserLimits, LLTokenizer

from headway.common.errors import first_line
from headway.common.model_files import end_token_ids, read_json

# The library's own limits on a grammar's size and on the work for one token. Verbose errors would
# quote the output so far.
LIMITS = LLParserLimits(verbose_errors=False)
MAX_ERROR_LENGTH = 400


def load_tokenizer(folder: Path) -> LLTokenizer | str:
    """The tokenizer, or why this model cannot follow grammars. It holds the GIL for a second."""
    if not (end_ids := end_token_ids(folder)):
        return "the model has no end-of-text token"
    try:
        size = read_json(folder / "config.json")["vocab_size"]
        return LLTokenizer((folder / "tokenizer.json").read_text("utf-8"), size, end_ids)
    except (OSError, ValueError) as error:
        return f"llguidance cannot read the model's tokenizer: {first_line(error)}"


def brief(error: str) -> str:
    return " ".join(error.split())[:MAX_ERROR_LENGTH]
