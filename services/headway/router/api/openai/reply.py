"""What /v1/completions and /v1/chat/completions send: one JSON body, or server-sent events."""

import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from functools import partial
from itertools import chain

from headway.router.api.bodies import JsonObject, served_name, validate
from headway.router.api.http_call import HttpWriter, Reply, dumps
from headway.router.api.openai import requests, schema
from headway.router.api.openai.choices import ChatChoice, TextChoice, prompt_scores
from headway.router.core import Part, Router
from headway.router.requests.call import Call
from headway.router.requests.gathered import Gathered
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse, Usage

INLINE_SCORES = 16  # More are rendered on another thread, so that other streams go on.
PAGE_SCORES = 128  # As Python objects they take a hundred times their size, so they go by pages.
JSON_GROWTH = 3  # Scores take at least so many times their size as JSON.

Choice = ChatChoice | TextChoice


class _ChoicesReply(Reply):
    def __init__(
        self, router: Router, body: schema.Shared, batch: list[GenerateRequest], kind: str
    ) -> None:
        self._router = router
        self._batch = batch
        self._n = body.n
        self._stream = body.stream
        self._is_chat = isinstance(body, schema.ChatRequest)
        self._with_usage = body.stream_options is not None and body.stream_options.include_usage
        self._with_token_ids = body.return_token_ids
        self._with_prompt_scores = body.prompt_logprobs is not None
        self._head: JsonObject = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": served_name(router, body.model),
        }
        if body.service_tier is not None:
            self._head["service_tier"] = "default"
        for request in batch:
            request.request_id = self._head["id"]
        self._fingerprints: set[str] = set()  # One, unless the ranks are being upgraded.
        self._opening = ""  # How the JSON of every chunk, or of the whole reply, begins.
        self._usage = Usage()

    @abstractmethod
    def _new_choice(self, index: int) -> Choice: ...

    async def send(self, call: Call, writer: HttpWriter) -> None:
        writer.events = self._stream
        writer.headers["x-request-id"] = self._head["id"]
        gathered = defaultdict[int, Gathered](partial(Gathered, call.account))
        parts = self._router.generate(self._batch, call, self._n)
        async with aclosing(parts):
            await (self._send_chunks if self._stream else self._send_whole)(parts, gathered, writer)

    async def _send_whole(
        self, parts: AsyncIterator[Part], gathered: dict[int, Gathered], writer: HttpWriter
    ) -> None:
        async for index, response in parts:
            self._note_fingerprint(response.system_fingerprint)
            gathered[index].add(response)
        for index in sorted(gathered):
            choice = self._new_choice(index)
            await writer.write(await self._spell_gathered(index, choice, gathered.pop(index)))
        await writer.write(f'],"usage":{_usage(self._usage)}}}', last=True)

    async def _send_chunks(
        self, parts: AsyncIterator[Part], gathered: dict[int, Gathered], writer: HttpWriter
    ) -> None:
        choices: dict[int, Choice] = {}
        usage = ',"usage":null' if self._with_usage else ""
        async for index, response in parts:
            self._note_fingerprint(response.system_fingerprint)
            if index not in choices:
                choices[index] = self._new_choice(index)
            # A prompt's scores go out with the first token.
            if not response.token_ids or choices[index].waits(response):
                gathered[index].add(response)
                continue
            scores = len(response.logprobs) + len(response.prompt_logprobs)
            if index in gathered or scores > INLINE_SCORES:
                gathered[index].add(response)
                chunk = await self._spell_gathered(index, choices[index], gathered.pop(index))
            elif rendered := choices[index].render(response):
                chunk = self._spell(index, rendered, response)
            else:
                continue
            if self._batch[0].continuous_usage_stats:
                usage = f',"usage":{_usage(response.usage)}'
            await writer.write(f"data: {chunk}]{usage}}}\n\n")
        end = "data: [DONE]\n\n"
        if self._with_usage:
            end = f'data: {self._opening},"usage":{_usage(self._usage)},"choices":[]}}\n\n{end}'
        await writer.write(end, last=True)

    def _note_fingerprint(self, fingerprint: str) -> None:
        if fingerprint not in self._fingerprints:
            self._fingerprints.add(fingerprint)
            joined = "+".join(sorted(self._fingerprints))
            self._opening = dumps(self._head | {"system_fingerprint": joined}).removesuffix("}")

    async def _spell_gathered(self, index: int, choice: Choice, gathered: Gathered) -> str:
        def spell() -> str:
            response = gathered.whole()
            pages = _take_scores(response)
            rendered = choice.render(response) or {}
            of_choice = of_prompt = ""
            if rendered.get("logprobs") is not None:
                more = map(choice.more_logprobs, pages)
                of_choice = ',"logprobs":{' + _members(rendered.pop("logprobs"), more) + "}"
            if self._with_prompt_scores and not (self._is_chat and index):
                more = map(partial(prompt_scores, self._router.vocabulary), pages)
                of_prompt = "," + _members({"prompt_logprobs": [None]}, more)
            return self._spell(index, rendered, response, of_choice, of_prompt)

        gathered.account.reserve(JSON_GROWTH * gathered.size)
        text = await self._router.thread_pools.run(gathered.account.tenant, gathered.size, spell)
        gathered.account.release(JSON_GROWTH * gathered.size)
        gathered.clear()
        return text

    def _spell(
        self,
        index: int,
        rendered: JsonObject,
        response: GenerateResponse,
        of_choice: str = "",
        of_prompt: str = "",
    ) -> str:
        """A choice's JSON, with whatever comes before it. The last two are more of its fields,
        as JSON. What a chat's reply says of the prompt stands beside its choices instead."""
        if response.finish_reason:
            self._count(index, response.usage)
        fields = {"index": index} | rendered
        if self._with_token_ids:
            fields["token_ids"] = list(response.token_ids)
            if response.prompt_token_ids and not (self._is_chat and index):
                of_prompt += f',"prompt_token_ids":{dumps(list(response.prompt_token_ids))}'
        beside, within = (of_prompt, "") if self._is_chat else ("", of_prompt)
        before = "," if index and not self._stream else f'{self._opening}{beside},"choices":['
        return f"{before}{dumps(fields)[:-1]}{of_choice}{within}}}"

    def _count(self, index: int, usage: Usage) -> None:
        self._usage.completion_tokens += usage.completion_tokens
        self._usage.reasoning_tokens += usage.reasoning_tokens
        if index % self._n == 0:  # A prompt counts once.
            self._usage.prompt_tokens += usage.prompt_tokens
            self._usage.cached_tokens += usage.cached_tokens


class CompletionReply(_ChoicesReply):
    def __init__(self, router: Router, fields: JsonObject) -> None:
        requests.check_prompt_length(fields, router.context)
        body = validate(schema.CompletionRequest, fields)
        super().__init__(router, body, requests.for_completions(body), "text_completion")
        self._echo = body.echo
        self._silent = body.max_tokens == 0

    def _new_choice(self, index: int) -> Choice:
        request = self._batch[index // self._n]
        return TextChoice(self._router.vocabulary, request, echo=self._echo, silent=self._silent)


class ChatReply(_ChoicesReply):
    def __init__(self, router: Router, fields: JsonObject) -> None:
        body = validate(schema.ChatRequest, fields)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(router, body, requests.for_chat(body), kind)
        self._custom = {
            one.custom.name for one in body.tools if one.custom and one.type == "custom"
        }

    def _new_choice(self, index: int) -> Choice:
        [request] = self._batch
        return ChatChoice(self._router.vocabulary, request, self._custom, stream=self._stream)


def _usage(usage: Usage) -> str:
    return dumps(
        {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
    )


def _take_scores(response: GenerateResponse) -> list[GenerateResponse]:
    """Moves them into pages, which are responses with nothing else."""
    pages = []
    for name in ("prompt_logprobs", "logprobs"):
        scores = getattr(response, name)
        for start in range(0, len(scores), PAGE_SCORES):
            pages.append(GenerateResponse(**{name: scores[start : start + PAGE_SCORES]}))
        del scores[:]
    return pages


def _members(first: JsonObject, pages: Iterable[JsonObject]) -> str:
    """The JSON of an object whose lists go on in `pages`, without its braces."""
    lists: dict[str, list[str]] = {name: [] for name in first if isinstance(first[name], list)}
    for page in chain([first], pages):
        for name, pieces in lists.items():
            if page[name]:
                pieces.append(dumps(page[name])[1:-1])
    values = {name: f"[{','.join(pieces)}]" for name, pieces in lists.items()}
    return ",".join(f'"{name}":{values.get(name) or dumps(first[name])}' for name in first)
