"""Builds one request's responses from its rank's outputs."""

import time
from collections import deque

from headway.common.service.logs import Fields, log_request
from headway.common.service.tracing import Span
from headway.router.metrics import FAILURES, RequestMetrics
from headway.router.requests.output_text import OutputText
from headway.router.requests.validation import Prepared
from headway.router.text.vocabulary import Vocabulary
from headway.v1.inference_pb2 import GenerateResponse, Timings, Usage
from headway.v1.scheduler_pb2 import FirstAdmission, Output

MAX_TOKENS_A_RESPONSE = 256


class Completion:
    def __init__(
        self,
        prepared: Prepared,
        vocabulary: Vocabulary,
        metrics: RequestMetrics,
        arrived: float,
    ) -> None:
        request, submission = prepared.request, prepared.submission
        self._request_id = request.request_id
        self._tenant = submission.tenant
        self._prompt = submission.prompt_token_ids
        self._scoring = request.HasField("prompt_logprobs")
        self._echo = request.return_prompt_token_ids
        self._continuous_usage = request.continuous_usage_stats
        self._text = OutputText(prepared, vocabulary)
        self._metrics = metrics
        self._arrived = arrived
        self.usage = Usage(prompt_tokens=len(self._prompt))
        self.timings = Timings()
        self._last_at = 0.0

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
            if self._scoring and output.prompt_logprobs:  # One step's worth fills a message.
                response.prompt_logprobs.extend(output.prompt_logprobs)
                break
            if response.finish_reason:
                break
        if count := len(response.token_ids):
            self._account(response, count)
        return response

    def close(self, outcome: str, span: Span) -> None:
        fields: Fields = {
            "request_id": self._request_id,
            "outcome": outcome,
            "prompt_tokens": self.usage.prompt_tokens,
            "completion_tokens": self.usage.completion_tokens,
            "cached_tokens": self.usage.cached_tokens,
            "ttft_seconds": round(self.timings.time_to_first_token_seconds, 6),
        }
        span.end(fields, failed=outcome in FAILURES)
        trace: Fields = {"traceparent": span.traceparent} if span.traceparent else {}
        log_request("a request ended", fields | trace)

    def _add_token(self, output: Output, response: GenerateResponse) -> None:
        response.token_ids.append(output.token_id)
        if output.HasField("logprobs"):
            response.logprobs.append(output.logprobs)
        if not self._last_at:
            self._first_token(output.first_admission)
        self._text.push(output.token_id, output.finish_reason, response)

    def _first_token(self, admission: FirstAdmission) -> None:
        self._last_at = time.monotonic()
        self.usage.cached_tokens = admission.cached_tokens
        seconds = self._last_at - self._arrived
        self.timings = Timings(
            time_to_first_token_seconds=seconds,
            queue_seconds=admission.queue_seconds,
            first_step=admission.step,
            steps_missed=admission.steps_missed,
            router_seconds=max(0, seconds - admission.queue_seconds - admission.prefill_seconds),
            step_wait_seconds=admission.step_wait_seconds,
            room_wait_seconds=admission.queue_seconds - admission.step_wait_seconds,
            prefill_seconds=admission.prefill_seconds,
        )
        self._metrics.first_token(self.timings, self._tenant)

    def _account(self, response: GenerateResponse, count: int) -> None:
        now = time.monotonic()
        for _ in range(count - (not self.usage.completion_tokens)):
            self._metrics.inter_token_latency.observe((now - self._last_at) / count)
        self.usage.completion_tokens += count
        self.usage.reasoning_tokens = self._text.reasoning_tokens
        self._metrics.generated_tokens.inc(count)
        self._last_at = now
        if response.finish_reason or self._continuous_usage:
            response.usage.CopyFrom(self.usage)
        if response.finish_reason:
            self.timings.total_seconds = now - self._arrived
            self._metrics.duration.observe(self.timings.total_seconds)
            response.timings.CopyFrom(self.timings)
