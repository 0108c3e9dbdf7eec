"""A reply as a series of blocks: a thought, texts and calls. Messages and Responses share it."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from io import StringIO
from typing import Literal

from headway.router.api.bodies import JsonObject
from headway.router.api.http_call import HttpWriter, Reply, dumps
from headway.router.core import Router
from headway.router.requests.call import Call
from headway.v1.common_pb2 import FINISH_REASON_LENGTH
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse, ToolCallDelta

Events = Iterator[JsonObject]  # Each has its name as `type`.
Kind = Literal["thought", "text", "call"]

CHARACTER_BYTES = 4


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""  # Of the tool.
    is_cut: bool = False  # It has not been finished. Of calls, only a streamed one can be.
    written: StringIO = field(default_factory=StringIO)  # Its text, or a call's arguments.

    @property
    def text(self) -> str:
        return self.written.getvalue()


class WholeCalls:
    """Holds back a stream's calls of some tools until they are whole, since their arguments are
    to be rewritten. One that breaks off is then only text."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held: dict[str, int] = {}  # By a call's id, its index.
        self._indexes: dict[int, int] = {}  # Clients expect no gaps among them.

    def deltas(self, response: GenerateResponse) -> Sequence[ToolCallDelta]:
        if not self._names:
            return response.tool_call_deltas
        given = response.tool_call_deltas
        self._held |= {delta.id: delta.index for delta in given if delta.name in self._names}
        deltas = [delta for delta in given if delta.index not in self._held.values()]
        deltas += [
            ToolCallDelta(index=self._held[id], id=id, name=call.name, arguments=call.arguments)
            for call in response.tool_calls
            if (id := call.id) in self._held
        ]
        deltas.sort(key=lambda delta: delta.index)
        for delta in deltas:
            delta.index = self._indexes.setdefault(delta.index, len(self._indexes))
        return deltas


class BlockReply(Reply):
    """A subclass gives an API's events. Unless the reply is streamed, only `whole` is sent."""

    def __init__(
        self,
        router: Router,
        request: GenerateRequest,
        *,
        stream: bool,
        whole_calls: Collection[str] = (),
    ) -> None:
        """A call of a tool in `whole_calls` has its arguments in one piece."""
        self._router = router
        self.request = request
        self.blocks: list[Block] = []
        self._stream = stream
        self._calls = WholeCalls(whole_calls)

    @abstractmethod
    def begin(self, first: GenerateResponse) -> Events: ...

    @abstractmethod
    def open(self, block: Block) -> Events: ...

    @abstractmethod
    def extend(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def close(self, block: Block) -> Events: ...

    @abstractmethod
    def end(self, last: GenerateResponse) -> Events: ...

    @abstractmethod
    def whole(self, last: GenerateResponse) -> JsonObject: ...

    def spell(self, event: JsonObject) -> str:
        return f"event: {event['type']}\ndata: {dumps(event)}\n\n"

    async def send(self, call: Call, writer: HttpWriter) -> None:
        writer.events = self._stream
        writer.headers["x-request-id"] = self.request.request_id
        is_first = True
        async with aclosing(self._router.generate([self.request], call)) as parts:
            async for _, response in parts:
                if not response.token_ids:
                    continue
                size = len(response.reasoning) + len(response.text)
                size += sum(len(one.arguments) for one in response.tool_calls)
                call.account.buffer(CHARACTER_BYTES * size)
                events = self._events(response, is_first)
                # Going through the events fills the blocks, streamed or not.
                text = "".join([self.spell(event) for event in events if self._stream])
                is_first = False
                if self._stream:
                    await writer.write(text)
        await writer.write("" if self._stream else dumps(self.whole(response)), last=True)

    def _events(self, response: GenerateResponse, is_first: bool) -> Events:
        if is_first:
            yield from self.begin(response)
        yield from self._write("thought", response.reasoning)
        calls = self._calls.deltas(response) if self._stream else response.tool_calls
        finished = {call.id for call in response.tool_calls}
        text = response.text
        for call in calls:
            if call.id:  # Text goes after the end of a call that was open, and before a new one.
                yield from self._write("text", text)
                text = ""
                yield from self._start(Block(len(self.blocks), "call", call.id, call.name))
            yield from self._write("call", call.arguments)
            self.blocks[-1].is_cut = self.blocks[-1].call_id not in finished
        yield from self._write("text", text)
        is_cut = response.finish_reason == FINISH_REASON_LENGTH
        if is_cut and self.blocks and self.blocks[-1].kind != "call":
            self.blocks[-1].is_cut = True
        if response.finish_reason:
            if self.blocks:
                yield from self.close(self.blocks[-1])
            yield from self.end(response)

    def _write(self, kind: Kind, text: str) -> Events:
        if not text:
            return
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._start(Block(len(self.blocks), kind))
        self.blocks[-1].written.write(text)
        yield from self.extend(self.blocks[-1], text)

    def _start(self, block: Block) -> Events:
        if self.blocks:
            yield from self.close(self.blocks[-1])
        self.blocks.append(block)
        yield from self.open(block)
