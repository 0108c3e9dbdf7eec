"""Turns a request's constraint and tools into one llguidance grammar."""

import json

from llguidance import LLMatcher, regex_to_lark

from headway.common.errors import invalid
from headway.router.text.channels import CHANNEL, MESSAGE, START
from headway.router.text.constraints.call_rules import chosen_rules, forced_rules
from headway.router.text.constraints.lark import (
    ANY_TEXT,
    MAX_CONSTRAINT_BYTES,
    check_size,
    literal,
    markup,
    spellings,
)
from headway.router.text.constraints.schema import schema_rule
from headway.router.text.json_text import read_object
from headway.router.text.thoughts import HARMONY, Thinking
from headway.router.text.tools import ToolUse
from headway.router.text.vocabulary import Vocabulary
from headway.v1.inference_pb2 import GenerateRequest

MAX_FRAME_BYTES = 16 << 10  # For what is added to the constraint: options, and fields' names.
ANY_OBJECT = '{"type": "object"}'


def build_grammar(
    request: GenerateRequest,
    tools: ToolUse | None,
    thinking: Thinking | None,
    vocabulary: Vocabulary,
) -> str:
    """Empty if the output is free. A `grammar` in the request must be in Lark by now."""
    answer = _answer(request)
    if tools is not None and tools.forced:
        rules = forced_rules(tools)
    elif tools is not None and tools.format is not None and (answer or tools.needs_grammar):
        rules = chosen_rules(tools, tools.format, answer, vocabulary)
    elif answer:
        rules = ["reply: answer", *answer]
    else:
        return ""
    if thinking is None:
        rules += ["start: reply"]
    elif thinking.format == HARMONY:
        may_call = any(rule.startswith("call_message:") for rule in rules)
        rules += _channels(vocabulary, may_call=may_call)
    else:
        rules += _thought_then_reply(thinking, vocabulary)
    if request.ignore_eos:
        raise invalid("ignore_eos cannot go with a constraint or with enforced tool calls")
    grammar = "\n".join(rules)
    check_size([grammar], MAX_CONSTRAINT_BYTES + MAX_FRAME_BYTES)
    if isinstance(vocabulary.grammar_tokenizer, str):
        raise invalid(f"the output cannot be constrained: {vocabulary.grammar_tokenizer}")
    return LLMatcher.grammar_from_lark(grammar)


def _answer(request: GenerateRequest) -> list[str]:
    """The rule `answer`, for the request's constraint if it has one."""
    match request.WhichOneof("constraint"):
        case "json_object" if request.json_object:
            return [f"answer: {schema_rule(ANY_OBJECT, 'json_object', lenient=False)}"]
        case "json_schema":
            text, lenient = request.json_schema, request.lenient_schema
            check_size([json.dumps(read_object(text, "json_schema"))])
            return [f"answer: {schema_rule(text, 'json_schema', lenient=lenient)}"]
        case "regex":
            return [f"answer: /{regex_to_lark(request.regex, '') or '()'}/"]
        case "grammar":
            check_size([request.grammar])
            return [f"answer: %lark {{\n{request.grammar}\n}}"]
        case "choice":
            if not request.choice.texts:
                raise invalid("choice has no texts")
            # As one terminal: a rule can have only 2,000 alternatives.
            return ["answer: CHOICE", f"CHOICE: {' | '.join(map(literal, request.choice.texts))}"]
    return []


def _thought_then_reply(thinking: Thinking, vocabulary: Vocabulary) -> list[str]:
    opening = f"({' | '.join(spellings(thinking.format.opener, vocabulary))})"
    gap = r"/\n\n?/?"
    return [
        f"start: thought {gap} reply"
        if thinking.is_open
        else f"start: ({opening} thought {gap})? reply",
        *_thought(thinking.format.closer, vocabulary),
    ]


def _channels(vocabulary: Vocabulary, *, may_call: bool) -> list[str]:
    """Harmony's messages: perhaps a thought, and then the final one or a call."""
    opener, role = markup(HARMONY.opener, vocabulary), markup(f"{START}assistant", vocabulary)
    final = markup(f"{CHANNEL}final{MESSAGE}", vocabulary)
    return [
        f"start: ({opener} thought {role})? ({final} reply{' | call_message' if may_call else ''})",
        *_thought(HARMONY.closer, vocabulary),
    ]


def _thought(closer: str, vocabulary: Vocabulary) -> list[str]:
    """A thought is free, and the first closer ends it, whether as a token or spelt out."""
    ends = ["spelt_thought", *(f"THOUGHT {token}" for token in spellings(closer, vocabulary)[1:])]
    return [
        f"thought: {' | '.join(ends)}",
        f"spelt_thought[lazy]: THOUGHT {json.dumps(closer)}",
        f"THOUGHT: {ANY_TEXT}",
    ]
