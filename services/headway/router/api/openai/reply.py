"""Sends a call's completions: as one JSON body, or as server-sent events."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import NamedTuple, Protocol

from headway.router.api.http_call import HttpWriter, dumps
from headway.router.api.openai.choices import Json, prompt_scores
from headway.router.core import Router
from headway.router.requests.call import Call
from headway.router.requests.gathered import Gathered
from headway.router.text.vocabulary import Vocabulary
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse, Usage

INLINE_SCORES = 16  # More are rendered on another thread, so that other streams go on.


class Choice(Protocol):
    def render(self, response: GenerateResponse) -> Json | None: ...

    def waits(self, response: GenerateResponse) -> bool:
        """Whether a stream is to render this response only along with the next."""

    def more_logprobs(self, response: GenerateResponse) -> Json:
        """Lists that continue those in the `logprobs` that were last rendered."""


class Plan(NamedTuple):
    """All that is kept of a request's body."""

    requests: list[GenerateRequest]
    n: int
    stream: bool
    include_usage: bool
    head: Json  # The fields that every chunk, or the whole reply, begins with.
    new_choice: Callable[[int], Choice]
    token_ids: bool  # Whether to add the ids of the prompt and of the output,
    prompt_scores: bool  # and vLLM's `prompt_logprobs`.

    @property
    def is_chat(self) -> bool:
        """What a chat's reply says of the prompt stands beside its choices, and not in them."""
        return bool(self.requests[0].messages)


async def reply(router: Router, plan: Plan, call: Call, writer: HttpWriter) -> None:
    writer.events = plan.stream
    writer.headers["x-request-id"] = plan.head["id"]
    sender = _Reply(router, plan, call, writer)
    await (sender.stream() if plan.stream else sender.whole())


class _Reply:
    def __init__(self, router: Router, plan: Plan, call: Call, writer: HttpWriter) -> None:
        self._plan = plan
        self._writer = writer
        self._account = call.account
        self._thread_pools = router.thread_pools
        self._parts = router.generate(plan.requests, call, plan.n, gathered=not plan.stream)
        self._vocabulary = router.vocabulary
        self._usage = Usage()
        self._beside_choices: list[str] = []  # JSON that follows the list of choices.
        self._fingerprints: set[str] = set()  # One, unless the ranks are being upgraded.

    async def whole(self) -> None:
        gathered = defaultdict[int, Gathered](partial(Gathered, self._account))
        async with aclosing(self._parts):
            async for index, response in self._parts:
                self._fingerprints.add(response.system_fingerprint)
                gathered[index].add(response)
        self._writer.add(_opening(self._head()))
        for index in sorted(gathered):
            self._writer.add("," if index else "")
            await self._add_gathered(index, self._plan.new_choice(index), gathered.pop(index))
            await self._writer.flush_if_long()
        self._end_choices()
        self._writer.add(f',"usage":{dumps(_usage(self._usage))}}}')
        await self._writer.flush(last=True)

    async def stream(self) -> None:
        plan, writer = self._plan, self._writer
        opening = ""
        choices: dict[int, Choice] = {}
        gathered = defaultdict[int, Gathered](partial(Gathered, self._account))
        async with aclosing(self._parts):
            async for index, response in self._parts:
                if response.system_fingerprint not in self._fingerprints:
                    self._fingerprints.add(response.system_fingerprint)
                    opening = "data: " + _opening(self._head())
                if index not in choices:
                    choices[index] = plan.new_choice(index)
                scores = len(response.logprobs) + len(response.prompt_logprobs)
                # A prompt's scores go out with the first token.
                if not response.token_ids or choices[index].waits(response):
                    gathered[index].add(response)
                elif index in gathered or scores > INLINE_SCORES:
                    gathered[index].add(response)
                    writer.add(opening)
                    await self._add_gathered(index, choices[index], gathered.pop(index))
                    await self._end_chunk(response)
                elif rendered := choices[index].render(response):
                    self._count(index, response)
                    writer.add(opening + dumps(self._fields(index, rendered, response)))
                    await self._end_chunk(response)
        if plan.include_usage:
            usage = self._head() | {"usage": _usage(self._usage), "choices": []}
            writer.add(f"data: {dumps(usage)}\n\n")
        writer.add("data: [DONE]\n\n")
        await writer.flush(last=True)

    def _end_choices(self) -> None:
        for text in ("]", *self._beside_choices):
            self._writer.add(text)
        self._beside_choices.clear()

    async def _end_chunk(self, response: GenerateResponse) -> None:
        self._end_choices()
        if self._plan.requests[0].continuous_usage_stats:
            self._writer.add(f',"usage":{dumps(_usage(response.usage))}')
        elif self._plan.include_usage:
            self._writer.add(',"usage":null')
        self._writer.add("}\n\n")
        await self._writer.flush()

    def _fields(self, index: int, rendered: Json, response: GenerateResponse) -> Json:
        fields = {"index": index} | rendered
        if not self._plan.token_ids:
            return fields
        fields["token_ids"] = list(response.token_ids)
        prompt = list(response.prompt_token_ids)
        if prompt and not self._plan.is_chat:
            fields["prompt_token_ids"] = prompt
        elif prompt and not index:
            self._beside_choices.append(f',"prompt_token_ids":{dumps(prompt)}')
        return fields

    async def _prompt_scores(self, gathered: Gathered) -> list[str]:
        """Pieces of JSON, for a field that follows another."""
        pieces = [',"prompt_logprobs":[null']
        for page in gathered.scores():
            work = partial(_prompt_items, self._vocabulary, page)
            if items := await self._thread_pools.run(gathered.size, work):
                self._account.buffer(len(items))
                pieces.append("," + items)
        self._account.release(sum(len(piece) - 1 for piece in pieces[1:]))  # For the writer to pay.
        return [*pieces, "]"]

    async def _add_gathered(self, index: int, choice: Choice, gathered: Gathered) -> None:
        """As Python objects, scores take a hundred times their size, so they go page by page."""
        response = gathered.without_scores()
        rendered = await self._thread_pools.run(
            response.ByteSize(), partial(choice.render, response)
        )
        self._count(index, response)
        fields = self._fields(index, rendered or {}, response)
        ending = ["}"]
        if self._plan.prompt_scores and not self._plan.is_chat:
            ending = [*await self._prompt_scores(gathered), "}"]
        elif self._plan.prompt_scores and not index:
            self._beside_choices += await self._prompt_scores(gathered)
        logprobs = fields.get("logprobs")
        if logprobs is None:
            for text in (dumps(fields)[:-1], *ending):
                self._writer.add(text)
            gathered.clear()
            return
        lists = {name: [items] if items else [] for name, items in _list_items(logprobs).items()}
        size = 0
        for page in gathered.scores():
            work = partial(_more_items, choice, page)
            more = await self._thread_pools.run(gathered.size, work)
            for name, items in more.items():
                if items:
                    lists[name].append("," + items if lists[name] else items)
                    size += len(items)
                    self._account.buffer(len(items))
        gathered.clear()
        self._account.release(size)  # The writer charges for them from here on.

        del fields["logprobs"]
        self._writer.add(f'{dumps(fields)[:-1]},"logprobs":')
        for position, (name, value) in enumerate(logprobs.items()):
            self._writer.add(f"{',' if position else '{'}{dumps(name)}:")
            for text in ["[", *lists[name], "]"] if name in lists else [dumps(value)]:
                self._writer.add(text)
        for text in ("}", *ending):
            self._writer.add(text)

    def _head(self) -> Json:
        return self._plan.head | {"system_fingerprint": "+".join(sorted(self._fingerprints))}

    def _count(self, index: int, response: GenerateResponse) -> None:
        if response.finish_reason:
            self._usage.completion_tokens += response.usage.completion_tokens
            self._usage.reasoning_tokens += response.usage.reasoning_tokens
            if index % self._plan.n == 0:  # A prompt counts once.
                self._usage.prompt_tokens += response.usage.prompt_tokens
                self._usage.cached_tokens += response.usage.cached_tokens


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _prompt_items(vocabulary: Vocabulary, page: GenerateResponse) -> str:
    return dumps(prompt_scores(vocabulary, page))[1:-1]


def _opening(head: Json) -> str:
    """The JSON of a reply, up to its first choice."""
    return dumps(head).removesuffix("}") + ',"choices":['


def _more_items(choice: Choice, page: GenerateResponse) -> dict[str, str]:
    return _list_items(choice.more_logprobs(page))


def _list_items(fields: Json) -> dict[str, str]:
    """Each list as JSON, without its brackets."""
    return {name: dumps(value)[1:-1] for name, value in fields.items() if isinstance(value, list)}
