"""A custom tool with a grammar works in every format of tool calls."""

import pytest
from llguidance import LLMatcher

from headway.router.api.bodies import validate
from headway.router.api.openai.custom_tools import as_input
from headway.router.api.responses.requests import ResponsesRequest, to_request
from headway.router.requests.output_text import OutputText
from headway.router.requests.validation import prepare
from headway.router.text.vocabulary import Vocabulary
from headway.v1.common_pb2 import FINISH_REASON_STOP
from headway.v1.inference_pb2 import GenerateResponse
from tests.support import agents, call_templates


@pytest.mark.parametrize("variant", call_templates.CALLS)
def test_a_patch_as_the_template_writes_it_is_allowed_and_read_and_a_bad_one_is_not(
    tmp_path, variant
):
    vocabulary = Vocabulary(call_templates.write(tmp_path / "model", variant))

    def prepared(*items):
        body = agents.CODEX | {"input": [*agents.CODEX["input"], *items], "reasoning": None}
        request = to_request(validate(ResponsesRequest, body))
        request.add_generation_prompt = not items
        return prepare(request, vocabulary, 8192)

    asked = prepared()

    def written(patch):
        call = {"type": "custom_tool_call", "call_id": "abcdefghi", "name": "apply_patch"}
        whole = prepared(call | {"input": patch}).submission.prompt_token_ids
        return whole[len(asked.submission.prompt_token_ids) :]

    def is_allowed(tokens):
        matcher = LLMatcher(vocabulary.grammar_tokenizer, asked.submission.grammar, log_level=0)
        return matcher.consume_tokens(tokens[:-1]) and matcher.is_accepting()

    tokens = written(agents.PATCH)
    assert is_allowed(tokens) and not is_allowed(written(agents.PATCH.replace("Update", "Edit")))
    text, response = OutputText(asked, vocabulary), GenerateResponse()
    for count, token in enumerate(tokens, 1):
        text.push(token, FINISH_REASON_STOP if count == len(tokens) else 0, response)
    assert [as_input(call.arguments) for call in response.tool_calls] == [agents.PATCH]
