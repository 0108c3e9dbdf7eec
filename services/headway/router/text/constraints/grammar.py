"""Turns a request's constraint and tools into one llguidance grammar."""

import json

from llguidance import LLMatcher, regex_to_lark

from headway.common.errors import invalid
from headway.router.text.channels import CHANNEL, MESSAGE, START
from headway.router.text.constraints.call_rules import CallRules
from headway.router.text.constraints.lark import (
    ANY_TEXT,
    MAX_CONSTRAINT_BYTES,
    check_size,
    either,
    literal,
    markup,
    spellings,
)
from headway.router.text.constraints.schema import schema_rule
from headway.router.text.constraints.schema_outline import outline_of
from headway.router.text.json_text import read_object
from headway.router.text.thoughts import HARMONY, Thinking
from headway.router.text.tool_formats import harmony
from headway.router.text.tools import ToolUse
from headway.router.text.vocabulary import Vocabulary
from headway.router.text.wrappers import Wrapper
from headway.v1.inference_pb2 import GenerateRequest

MAX_FRAME_BYTES = 16 << 10  # For what is added to the constraint: options, and fields' names.
ANY_OBJECT = '{"type": "object"}'


def build_grammar(
    request: GenerateRequest,
    tools: ToolUse | None,
    thinking: Thinking | None,
    vocabulary: Vocabulary,
    *,
    outline: bool = False,
) -> str:
    """Empty if the output is free. A `grammar` in the request must be in Lark by now.

    With `outline`, each schema that is not strict is cut down to what always compiles.
    """
    wrapper = vocabulary.dialect.wrapper_for(request)
    if answer := _answer(request, outline):
        answer.append(_wrapped_answer(wrapper, vocabulary))
    if tools is not None and tools.forced:
        is_opened = tools.is_primed and thinking is None
        rules = CallRules(tools, vocabulary, outline=outline).forced(is_opened=is_opened)
    elif tools is not None and (answer or tools.needs_grammar):
        rules = [*CallRules(tools, vocabulary, outline=outline).chosen(answer, wrapper), *answer]
    elif answer:
        rules = ["reply: wrapped_answer", *answer]
    else:
        return ""
    if thinking is None:
        rules += ["start: reply"]
    elif thinking.format == HARMONY:
        rules += _channels(tools, vocabulary)
    else:
        # A budget may close the thought anywhere, which a call would not allow.
        has_budget = request.HasField("thinking_token_budget")
        may_call = not has_budget and any(rule.startswith("thought_and_calls:") for rule in rules)
        rules += _thought_then_reply(thinking, vocabulary, may_call=may_call)
    if request.ignore_eos:
        raise invalid("ignore_eos cannot go with a constraint or with enforced tool calls")
    grammar = "\n".join(rules)
    check_size([grammar], MAX_CONSTRAINT_BYTES + MAX_FRAME_BYTES)
    if isinstance(vocabulary.grammar_tokenizer, str):
        raise invalid(f"the output cannot be constrained: {vocabulary.grammar_tokenizer}")
    return LLMatcher.grammar_from_lark(grammar)


def _wrapped_answer(wrapper: Wrapper | None, vocabulary: Vocabulary) -> str:
    """Each tag is optional: the prompt may have the first, and the second may end the turn."""
    if wrapper is None:
        return "wrapped_answer: answer"
    opener, closer = (markup(f"\n{tag}\n", vocabulary, wrapper) for tag in wrapper)
    return f"wrapped_answer: ({opener})? answer ({closer})?"


def _answer(request: GenerateRequest, outline: bool) -> list[str]:
    """The rule `answer`, for the request's constraint if it has one."""
    match request.WhichOneof("constraint"):
        case "json_object" if request.json_object:
            return [f"answer: {schema_rule(ANY_OBJECT, 'json_object', lenient=False)}"]
        case "json_schema":
            text, lenient = request.json_schema, request.lenient_schema
            check_size([json.dumps(schema := read_object(text, "json_schema"))])
            if lenient and outline:
                text = json.dumps(outline_of(schema))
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


def _thought_then_reply(thinking: Thinking, vocabulary: Vocabulary, *, may_call: bool) -> list[str]:
    """If `may_call`, a call within the thought is well formed too, and may end the turn."""
    opener = either([thinking.format.opener], vocabulary)
    rest = r"thought /\n\n?/? reply"
    if may_call:
        rest = f"thought_and_calls* ({rest} | thought_and_calls)"
    start = rest if thinking.is_open else f"reply | {opener} {rest}"
    return [f"start: {start}", *_thought(thinking.format.closer, vocabulary)]


def _channels(tools: ToolUse | None, vocabulary: Vocabulary) -> list[str]:
    """Harmony's messages: perhaps a thought, and then the final one or a call."""
    opener, role = markup(HARMONY.opener, vocabulary), markup(f"{START}assistant", vocabulary)
    last = markup(f"{CHANNEL}final{MESSAGE}", vocabulary) + " reply"
    if tools is not None and tools.format is harmony.FORMAT:
        last = "call_message" if tools.forced else f"{last} | call_message"
    return [
        f"start: ({opener} thought {role})? ({last})",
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
