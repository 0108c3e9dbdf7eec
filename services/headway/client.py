"""Typed Python clients for a router.

with Client() as client:
    for response in client.generate("The capital of France is", max_tokens=8):
        print(response.text, end="")
"""

from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import Self, TypedDict, Unpack

import grpc

from headway.common.errors import RequestError
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse
from headway.v1.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

# Text, token ids, or chat messages such as {"role": "user", "content": "Hello"}.
Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]


class Options(TypedDict, total=False):
    """The fields of GenerateRequest, which documents them. None leaves one unset."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    ignore_eos: bool | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    priority: int | None
    cache_salt: str | None
    request_id: str | None
    return_prompt_token_ids: bool | None


class Client:
    """Blocking. A failed request raises RequestError. `timeout` is its deadline, in seconds."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address)
        self._stub = InferenceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[GenerateResponse]:
        """Streams a completion. Closing the generator cancels the request."""
        call = self._stub.Generate(_request(prompt, options), timeout=timeout)
        try:
            yield from call
        except grpc.RpcError as error:
            raise RequestError(error.code(), error.details() or "") from None
        finally:
            call.cancel()

    def complete(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> GenerateResponse:
        """The whole completion as one response."""
        return join_responses(self.generate(prompt, timeout=timeout, **options))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that uses it."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.aio.insecure_channel(address)
        self._stub = InferenceStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateResponse]:
        """Streams a completion. Closing the generator cancels the request."""
        call = self._stub.Generate(_request(prompt, options), timeout=timeout)
        try:
            async for response in call:
                yield response
        except grpc.aio.AioRpcError as error:
            raise RequestError(error.code(), error.details() or "") from None
        finally:
            call.cancel()

    async def complete(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> GenerateResponse:
        """The whole completion as one response."""
        return join_responses(
            [part async for part in self.generate(prompt, timeout=timeout, **options)]
        )

    async def close(self) -> None:
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _request(prompt: Prompt, options: Options) -> GenerateRequest:
    fields: dict[str, object] = dict(options)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if isinstance(prompt, str):
        fields["prompt"] = prompt
    elif len(prompt) and isinstance(prompt[0], Mapping):
        fields["messages"] = prompt
    else:
        fields["prompt_token_ids"] = prompt
    return GenerateRequest(**fields)  # type: ignore[arg-type]


def join_responses(parts: Iterable[GenerateResponse]) -> GenerateResponse:
    whole, texts = GenerateResponse(), []
    for part in parts:
        whole.MergeFrom(part)
        texts.append(part.text)
    whole.text = "".join(texts)
    return whole
