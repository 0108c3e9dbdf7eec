"""Estimates of the memory that a call's objects take, for the budget."""

from headway.router.memory import parsed_bytes
from headway.router.requests.validation import Prepared
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse
from headway.v1.scheduler_pb2 import Submission

CALL_BYTES = 16 << 10  # Its tasks, and its connection's or stream's state.
COMPLETION_BYTES = 8 << 10  # Its generators and detokeniser, and a token or two on their way.
ITEM_BYTES = 128  # A message or a string within another, however short.
ID_BYTES = 4
LISTED_ID_BYTES = 40  # In a Python list.


def of_request(request: GenerateRequest) -> int:
    items = len(request.messages) + len(request.tools) + len(request.logit_bias)
    items += len(request.stop) + len(request.choice.texts)
    items += len(request.documents) + len(request.bad_words)
    ids = len(request.prompt_token_ids) + len(request.stop_token_ids)
    size = request.ByteSize() + ITEM_BYTES * items + ID_BYTES * ids
    if len(request.messages) <= 1 << 16:  # More are refused anyway, and take long to walk.
        size += ITEM_BYTES * sum(len(message.tool_calls) for message in request.messages)
    return size


def of_constraint(prepared: Prepared) -> int:
    """The grammar, and the tools' schemas as Python objects."""
    schemas = [tool.parameters for tool in prepared.request.tools]
    values = sum(schema.count(mark) for schema in schemas for mark in ",[{")
    return len(prepared.submission.grammar) + sum(map(len, schemas)) + ITEM_BYTES * values


def of_completion(submission: Submission) -> int:
    """Each has its own submission, and a copy of it on its way to a rank."""
    return COMPLETION_BYTES + submission.ByteSize() + ID_BYTES * len(submission.prompt_token_ids)


def of_response(response: GenerateResponse) -> int:
    """Nothing for a single token, which COMPLETION_BYTES covers."""
    if len(response.token_ids) == 1 and not (response.prompt_logprobs or response.prompt_token_ids):
        return 0
    return parsed_bytes(response.ByteSize())
