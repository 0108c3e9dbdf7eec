"""Turns a request's constraint and tools into one llguidance grammar, and checks it."""

import json
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from headway.common import guidance
from headway.common.errors import invalid
from headway.router.json_text import read_object
from headway.router.tools import ToolFormat, ToolUse
from headway.router.vocabulary import Vocabulary
from headway.v1.inference_pb2 import GenerateRequest

MAX_CONSTRAINT_BYTES = 256 << 10

# Given free whitespace, a model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def build_grammar(request: GenerateRequest, tools: ToolUse | None, vocabulary: Vocabulary) -> str:
    """Empty if the output is free. Checking a large grammar takes long, but releases the GIL."""
    answer = _answer(request)
    if tools is not None and tools.forced:
        rules = [f"start: {_calls(tools, listed=True)}"]
    elif tools is not None and tools.format is not None and (answer or tools.strict):
        rules = _answer_or_calls(answer, tools, tools.format, vocabulary)
    elif answer:
        rules = [f"start: {answer}"]
    else:
        return ""
    if request.ignore_eos:
        raise invalid("ignore_eos cannot go with a constraint or with enforced tool calls")
    grammar = "\n".join(rules)
    if (size := len(grammar.encode())) > MAX_CONSTRAINT_BYTES:
        raise invalid(f"the constraint has {size} bytes; the limit is {MAX_CONSTRAINT_BYTES}")
    if isinstance(tokenizer := vocabulary.guidance, str):
        raise invalid(f"the output cannot be constrained: {tokenizer}")
    grammar = LLMatcher.grammar_from_lark(grammar)
    failed, messages = LLMatcher.validate_grammar_with_warnings(
        grammar, tokenizer, limits=guidance.LIMITS
    )
    if failed:
        cause = messages[0].partition("\n   1 |")[0]  # The rest quotes our grammar, not theirs.
        raise invalid(f"the constraint cannot be used: {guidance.brief(cause)}")
    return grammar


def _answer(request: GenerateRequest) -> str:
    """The request's constraint as the right side of a Lark rule."""
    match request.WhichOneof("constraint"):
        case "json_object" if request.json_object:
            return _json({"type": "object"}, lenient=False)
        case "json_schema":
            return _json(read_object(request.json_schema, "json_schema"), lenient=False)
        case "regex":
            return f"/{regex_to_lark(request.regex, '') or '()'}/"
        case "choice":
            if not request.choice.texts:
                raise invalid("choice has no texts")
            return " | ".join(json.dumps(text, ensure_ascii=False) for text in request.choice.texts)
    return ""


def _calls(tools: ToolUse, *, listed: bool) -> str:
    return _json(tools.call_schema(listed=listed), lenient=not tools.strict)


def _json(schema: dict[str, Any], *, lenient: bool) -> str:
    """If lenient, keywords that cannot be enforced are passed over."""
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": lenient}})


def _answer_or_calls(
    answer: str, tools: ToolUse, format: ToolFormat, vocabulary: Vocabulary
) -> list[str]:
    """The model chooses whether to call; whatever follows an opener is a well-formed call."""

    def spellings(marker: str) -> list[str]:
        token = vocabulary.added.get(marker)
        return [json.dumps(marker), *([] if token is None else [f"<[{token}]>"])]

    openers = [spelling for opener in format.openers for spelling in spellings(opener)]
    rules = [f"body: {_calls(tools, listed=not format.closer)}"]
    closer = f'"\\n"? ({" | ".join(spellings(format.closer))})' if format.closer else ""
    rules.append(f'call: "\\n"? body {closer}')
    if answer:
        rules += [f"opened: ({' | '.join(openers)}) call", f"answer: {answer}"]
        return ['start: answer | opened ("\\n" opened)*', *rules]
    # Tokens such as <think> are no text to llguidance, so they have to be let through by number.
    passed = [f"TEXT <[{token}]>" for token in vocabulary.plain_added(but=format.openers)]
    tokens = [f"TEXT {opener} call" for opener in openers if opener.startswith("<")]
    spelt = " | ".join(opener for opener in openers if not opener.startswith("<"))
    pieces = " | ".join(["spelt call", *tokens, *passed])
    return [f"start: ({pieces})* TEXT", f"spelt[lazy]: TEXT ({spelt})", r"TEXT: /(.|\n)*/", *rules]
