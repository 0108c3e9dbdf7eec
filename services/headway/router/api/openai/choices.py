"""From GenerateResponses to the `choices` of OpenAI's responses. One object serves one choice."""

from collections.abc import Collection, Iterator
from itertools import groupby, islice

from headway.router.api.blocks import WholeCalls
from headway.router.api.bodies import JsonObject
from headway.router.api.openai.custom_tools import as_input
from headway.router.api.openai.offsets import Offsets, Placed, place_in
from headway.router.text.vocabulary import Vocabulary
from headway.v1 import common_pb2
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse

_REASONS = {
    common_pb2.FINISH_REASON_STOP: "stop",
    common_pb2.FINISH_REASON_LENGTH: "length",
    common_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class ChatChoice:
    def __init__(
        self,
        vocabulary: Vocabulary,
        request: GenerateRequest,
        custom: Collection[str],
        *,
        stream: bool,
    ) -> None:
        """`custom` has the names of the custom tools."""
        self._custom = custom
        self._calls = WholeCalls(custom)
        self._drops_space = False  # Whether the next token is the first, and the text has no space.
        self._vocabulary = vocabulary
        self._stream = stream
        self.scored = request.HasField("logprobs")
        self._begun = False
        self._says_every_token = self.scored or _wants_every_token(request)

    def render(self, response: GenerateResponse) -> JsonObject | None:
        """The next piece of a stream, or the whole choice. None if there is nothing to say."""
        message: JsonObject = {} if self._begun else {"role": "assistant", "content": ""}
        if not self._begun:
            self._drops_space = not (response.reasoning or response.text).startswith(" ")
        self._begun = True
        if response.text:
            message["content"] = response.text
        if response.reasoning:
            message |= dict.fromkeys(("reasoning", "reasoning_content"), response.reasoning)
        if self._stream and (deltas := self._call_deltas(response)):
            message["tool_calls"] = deltas
        if not self._stream:
            calls = [self._call(call.id, call.name, call.arguments) for call in response.tool_calls]
            message |= {"content": response.text or (None if calls else ""), "refusal": None}
            message |= {"tool_calls": calls} if calls else {}
        if not (message or response.finish_reason or self._says_every_token):
            return None
        return {
            "delta" if self._stream else "message": message,
            "logprobs": self.more_logprobs(response) if self.scored else None,
            "finish_reason": _REASONS.get(response.finish_reason),
        }

    def more_logprobs(self, response: GenerateResponse) -> JsonObject:
        """Its lists continue those in the `logprobs` that were last rendered."""
        content = []
        for score in response.logprobs:
            top = list(map(self._entry, score.top_token_ids, score.top_logprobs))
            content.append(self._entry(score.token_id, score.logprob) | {"top_logprobs": top})
            self._drops_space = False
        return {"content": content, "refusal": None}

    def waits(self, response: GenerateResponse) -> bool:
        return False

    def _entry(self, token: int, logprob: float) -> JsonObject:
        data = self._vocabulary.token_bytes(token)
        if self._drops_space:
            data = Offsets(self._vocabulary, (), skip_special=False).place(token).data
        return {"token": _token_text(data), "logprob": logprob, "bytes": list(data)}

    def _call(self, id: str, name: str, arguments: str) -> JsonObject:
        if name in self._custom:
            custom = {"name": name, "input": as_input(arguments)}
            return {"id": id, "type": "custom", "custom": custom}
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _call_deltas(self, response: GenerateResponse) -> list[JsonObject]:
        """One entry for each call, since clients do not join two with one index in a chunk."""
        entries = []
        for index, group in groupby(self._calls.deltas(response), lambda delta: delta.index):
            first, *others = group
            arguments = "".join(delta.arguments for delta in (first, *others))
            if first.id:
                entries.append({"index": index} | self._call(first.id, first.name, arguments))
            else:
                entries.append({"index": index, "function": {"arguments": arguments}})
        return entries


class TextChoice:
    def __init__(
        self, vocabulary: Vocabulary, request: GenerateRequest, *, echo: bool, silent: bool
    ) -> None:
        """If `silent`, max_tokens was 0, and the one token that was drawn is left out."""
        self._vocabulary = vocabulary
        self._prompt = "" if request.HasField("truncate_prompt_tokens") else request.prompt
        self._echo = echo
        self._silent = silent
        self.scored = request.HasField("logprobs")
        self._begun = False
        self._says_every_token = self.scored or _wants_every_token(request)
        self._may_hold_text = self.scored and bool(request.stop)
        self._skips = request.skip_special_tokens or not request.HasField("skip_special_tokens")
        self._echoed: Iterator[Placed] = iter(())  # The prompt's tokens that are not yet rendered.
        self._offsets = Offsets(vocabulary, (), skip_special=self._skips)
        self._length = 0  # Of the text so far.
        self._is_whole = False

    def waits(self, response: GenerateResponse) -> bool:
        """Whether a stream is to render this response only along with the next. A token's offset
        is not known while its text may yet be cut off as a stop string."""
        return self._may_hold_text and not (response.text or response.finish_reason)

    def render(self, response: GenerateResponse) -> JsonObject | None:
        """The prompt's ids must come whole, in the first response."""
        prompt = list(response.prompt_token_ids)
        text = self._begin(prompt) if prompt else ""
        if self._silent:
            response.text = ""
            response.ClearField("token_ids")
            response.usage.completion_tokens = 0
            response.finish_reason = common_pb2.FINISH_REASON_LENGTH
        text += response.text
        if self._begun and not (text or response.finish_reason or self._says_every_token):
            return None
        self._begun = True  # The first token is sent even if it is only part of a character.
        self._length += len(text)
        self._is_whole = bool(response.finish_reason)
        unscored = list(islice(self._echoed, 1 if prompt and self.scored else 0))
        return {
            "text": text,
            "logprobs": self._logprobs(unscored, response) if self.scored else None,
            "finish_reason": _REASONS.get(response.finish_reason),
        }

    def more_logprobs(self, response: GenerateResponse) -> JsonObject:
        return self._logprobs([], response)

    def _begin(self, prompt: list[int]) -> str:
        """The text that is echoed."""
        vocabulary, text = self._vocabulary, ""
        if self._echo:
            text = self._prompt or vocabulary.tokenizer.decode(prompt, skip_special_tokens=False)
            decoded = map(Offsets(vocabulary, (), skip_special=False).place, prompt)
            self._echoed = place_in(text, prompt, vocabulary) if self._prompt else decoded
        self._offsets = Offsets(vocabulary, prompt, skip_special=self._skips, start=len(text))
        return text

    def _logprobs(self, unscored: list[Placed], response: GenerateResponse) -> JsonObject:
        of_prompt = response.prompt_logprobs if self._echo else ()
        of_output = () if self._silent else response.logprobs
        scores = [*of_prompt, *of_output]
        placed = list(islice(self._echoed, len(of_prompt)))
        placed += [self._offsets.place(score.token_id) for score in of_output]
        tops = []
        for score, own in zip(scores, placed, strict=True):  # The token itself is among them.
            top = zip(score.top_token_ids, score.top_logprobs, strict=True)
            spell = self._vocabulary.token_bytes
            spelt = [(own.data if id == score.token_id else spell(id), one) for id, one in top]
            tops.append(
                {_token_text(data): one for data, one in [*spelt, (own.data, score.logprob)]}
            )
        gap, placed = [None] * len(unscored), [*unscored, *placed]
        return {
            "tokens": [_token_text(one.data) for one in placed],
            "token_logprobs": [*gap, *(score.logprob for score in scores)],
            "top_logprobs": [*gap, *tops],
            "text_offset": [
                min(one.offset, self._length) if self._is_whole else one.offset for one in placed
            ],
        }


def prompt_scores(vocabulary: Vocabulary, response: GenerateResponse) -> JsonObject:
    """vLLM's `prompt_logprobs`. A token's rank is known only if it is among the top ones."""
    entries = []
    for score in response.prompt_logprobs:
        top = enumerate(zip(score.top_token_ids, score.top_logprobs, strict=True), 1)
        scores = {score.token_id: (score.logprob, None)} | {id: (p, rank) for rank, (id, p) in top}
        entries.append(
            {
                str(id): {
                    "logprob": logprob,
                    "rank": rank,
                    "decoded_token": _token_text(vocabulary.token_bytes(id)),
                }
                for id, (logprob, rank) in scores.items()
            }
        )
    return {"prompt_logprobs": entries}


def _wants_every_token(request: GenerateRequest) -> bool:
    return request.return_prompt_token_ids or request.continuous_usage_stats


def _token_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
