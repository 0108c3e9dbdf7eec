"""Builds one request's responses from its rank's outputs."""

import time
from collections import deque

from headway.router.detokenizer import Detokenizer, StopStrings
from headway.router.metrics import RequestMetrics
from headway.router.tool_parser import ToolCallParser
from headway.router.validation import Prepared
from headway.router.vocabulary import Vocabulary
from headway.v1.common_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from headway.v1.inference_pb2 import GenerateResponse
from headway.v1.scheduler_pb2 import Boarding, Output

MAX_TOKENS_A_RESPONSE = 256


class Completion:
    def __init__(
        self,
        prepared: Prepared,
        vocabulary: Vocabulary,
        metrics: RequestMetrics,
        arrived: float,
    ) -> None:
        request, submission, tools = prepared
        self._request_id = request.request_id
        self._prompt = submission.prompt_token_ids
        self._echo = request.return_prompt_token_ids
        self._text = Detokenizer(vocabulary.tokenizer, self._prompt)
        self._stops = StopStrings(request.stop)
        self._calls = ToolCallParser(tools) if tools else None
        self._markers = vocabulary.special_markers if tools else {}
        self._metrics, self._arrived = metrics, arrived
        self._boarding = Boarding()
        self._tokens = 0
        self._first_at = self._last_at = 0.0

    def respond(self, unread: deque[Output]) -> GenerateResponse:
        """Takes some outputs: one, unless the client has fallen behind."""
        response = GenerateResponse(request_id=self._request_id)
        if self._echo:
            response.prompt_token_ids.extend(self._prompt)
            self._echo = False
        for _ in range(min(len(unread), MAX_TOKENS_A_RESPONSE)):
            output = unread.popleft()
            if output.HasField("token_id"):
                self._add_token(output, response)
            if output.prompt_logprobs:  # One step's worth is as much as a message should hold.
                response.prompt_logprobs.extend(output.prompt_logprobs)
                break
            if response.finish_reason:
                break
        if response.token_ids:
            self._account(response)
        return response

    def _add_token(self, output: Output, response: GenerateResponse) -> None:
        response.token_ids.append(output.token_id)
        if output.HasField("logprobs"):
            response.logprobs.append(output.logprobs)
        if output.HasField("boarding") and not self._boarding.step:  # The first rank's counts.
            self._boarding.CopyFrom(output.boarding)
        finish = output.finish_reason
        text = "" if finish == FINISH_REASON_STOP else self._text.push(output.token_id)
        text += self._markers.get(output.token_id, "")
        if finish:
            text += self._text.flush()
        text = self._stops.push(text)
        if self._stops.stopped:
            finish, response.stop_string = FINISH_REASON_STOP, self._stops.stopped
        elif finish:
            text += self._stops.flush()
        if self._calls is not None:
            text, calls = self._calls.push(text, last=bool(finish))
            response.tool_calls.extend(calls)
            if self._calls.done or (self._calls.count and finish == FINISH_REASON_STOP):
                finish = FINISH_REASON_TOOL_CALLS
        response.text += text
        response.finish_reason = finish

    def _account(self, response: GenerateResponse) -> None:
        now, count = time.monotonic(), len(response.token_ids)
        if not self._tokens:
            self._first_at = self._last_at = now
            self._metrics.time_to_first_token.observe(now - self._arrived)
        for _ in range(count - (not self._tokens)):
            self._metrics.inter_token_latency.observe((now - self._last_at) / count)
        self._tokens += count
        self._last_at = now
        if not response.finish_reason:
            return
        self._metrics.duration.observe(now - self._arrived)
        usage, timings = response.usage, response.timings
        usage.prompt_tokens, usage.completion_tokens = len(self._prompt), self._tokens
        usage.cached_tokens = self._boarding.cached_tokens
        timings.time_to_first_token_seconds = self._first_at - self._arrived
        timings.total_seconds = now - self._arrived
        timings.queue_seconds = self._boarding.queue_seconds
        timings.first_step, timings.steps_missed = self._boarding.step, self._boarding.steps_missed
