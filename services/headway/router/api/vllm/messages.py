"""Translates between vLLM's messages and Headway's."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from headway.common import sampling
from headway.common.errors import invalid
from headway.router.memory import Account
from headway.router.ranks.view import RankView
from headway.router.requests.gathered import Gathered
from headway.v1.common_pb2 import FINISH_REASON_LENGTH, TokenLogprobs
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse

_COPIED = {
    *sampling.PARAMETERS,
    *("max_tokens", "ignore_eos", "stop", "stop_token_ids"),
    *("json_schema", "json_object", "regex", "grammar", "truncate_prompt_tokens"),
}
_UNSIGNED = {*sampling.INTEGERS, "max_tokens", "min_tokens"}  # vLLM's uint32 can exceed our int32.
# Most are about text, which the gateway makes from the token ids.
_HANDLED_ELSEWHERE = {
    *("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("grammar_from_first_token", "n", "request_id", "sampling_params", "stream"),
}


def read_request(request: Any) -> GenerateRequest:
    """A field at its zero is unset there, as here. One that Headway cannot honour is refused."""
    fields: dict[str, Any] = {"request_id": request.request_id, "return_prompt_token_ids": True}
    for field, value in (*request.ListFields(), *request.sampling_params.ListFields()):
        if field.name in _UNSIGNED:
            fields[field.name] = min(value, sampling.INT32_MAX)
        elif field.name in _COPIED:
            fields[field.name] = value
        elif field.name == "text":
            fields["prompt"] = value
        elif field.name == "tokenized":
            fields["prompt_token_ids"] = value.input_ids
        elif field.name == "choice":
            fields["choice"] = {"texts": value.choices}
        elif field.name == "data_parallel_rank" and value == 0:
            continue  # The mesh appears as one rank.
        elif field.name not in _HANDLED_ELSEWHERE:
            raise invalid(f"{field.name} is not supported")
    try:
        return GenerateRequest(**fields)
    except (ValueError, OverflowError) as error:
        raise invalid(f"a token id is outside the vocabulary: {error}") from None


class Choice:
    """One of a request's n completions."""

    def __init__(self, request: Any, index: int, account: Account) -> None:
        self._stream = request.stream
        self._stop_ids = request.sampling_params.stop_token_ids
        self._scoring = request.sampling_params.HasField("prompt_logprobs")
        self._gathered = Gathered(account)  # Even a stream ends with a message that has everything.
        self._counts = Counter(index=index)
        self.ended = False

    def add(self, response: GenerateResponse) -> Iterator[Any]:
        first = not self._counts["completion_tokens"]
        self._counts.update(
            prompt_tokens=len(response.prompt_token_ids),
            completion_tokens=len(response.token_ids),
            cached_tokens=response.usage.cached_tokens,
        )
        self._gathered.add(response)
        if self._stream and response.token_ids:
            chunk = vllm.GenerateStreamChunk(
                token_ids=response.token_ids,
                output_logprobs=_output_logprobs(response.logprobs),
                input_logprobs=self._input_logprobs(self._gathered.whole()) if first else None,
                **self._counts,
            )
            yield vllm.GenerateResponse(chunk=chunk)
        if response.finish_reason:
            yield self.complete(
                "length" if response.finish_reason == FINISH_REASON_LENGTH else "stop"
            )
            self._gathered.clear()  # Until now, it has paid for the message being written.

    def complete(self, reason: str) -> Any:
        self.ended = True
        whole = self._gathered.whole()
        complete = vllm.GenerateComplete(
            output_ids=whole.token_ids,
            finish_reason=reason,
            output_logprobs=_output_logprobs(whole.logprobs),
            input_logprobs=self._input_logprobs(whole),
            **self._counts,
        )
        if whole.stop_string:
            complete.matched_stop_str = whole.stop_string
        elif reason == "stop" and whole.token_ids[-1] in self._stop_ids:
            complete.matched_token_id = whole.token_ids[-1]
        return vllm.GenerateResponse(complete=complete)

    def _input_logprobs(self, whole: GenerateResponse) -> Any:
        """The prompt's first token has no score."""
        scores = whole.prompt_logprobs
        if not self._scoring or not whole.token_ids:
            return None
        return vllm.InputLogProbs(
            token_ids=whole.prompt_token_ids,
            token_logprobs=[{}, *({"value": score.logprob} for score in scores)],
            top_logprobs=[{}, *map(_top, scores)],
        )


def load(ranks: Sequence[RankView], held: int) -> Any:
    running = sum(rank.status.load.requests_running for rank in ranks)
    waiting = sum(rank.status.load.requests_waiting for rank in ranks) + held
    used = sum(rank.status.load.kv_blocks_in_use * rank.block_size for rank in ranks)
    room = sum(rank.info.worker.capacity.kv_blocks * rank.block_size for rank in ranks)
    return vllm.SchedulerLoad(
        num_running_reqs=running,
        num_waiting_reqs=waiting,
        num_total_reqs=running + waiting,
        num_used_tokens=min(used, sampling.INT32_MAX),
        max_total_num_tokens=min(room, sampling.INT32_MAX),
        token_usage=used / max(room, 1),
        num_waiting_uncached_tokens=min(
            sum(rank.status.load.backlog_tokens for rank in ranks), sampling.INT32_MAX
        ),
    )


def _output_logprobs(scores: Sequence[TokenLogprobs]) -> Any:
    if not scores:
        return None
    return vllm.OutputLogProbs(
        token_ids=[score.token_id for score in scores],
        token_logprobs=[score.logprob for score in scores],
        top_logprobs=map(_top, scores),
    )


def _top(score: TokenLogprobs) -> Any:
    return vllm.TopLogProbs(values=score.top_logprobs, token_ids=score.top_token_ids)
