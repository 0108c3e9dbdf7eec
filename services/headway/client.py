"""Typed Python clients for a router.

with Client() as client:
    for response in client.generate("The capital of France is", max_tokens=8):
        print(response.text, end="")
"""

import json
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from types import ModuleType
from typing import Any, Self, TypedDict, TypeVar, Unpack, cast

import grpc
from google.protobuf.message import Message

from headway.common.errors import RequestError
from headway.common.network import tls
from headway.common.options import API_KEY
from headway.common.responses import join_responses
from headway.common.sampling import SamplingOptions
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse, Tool
from headway.v1.inference_pb2_grpc import InferenceStub
from headway.v1.tokenizer_pb2 import (
    DetokenizeRequest,
    GetTokenizerInfoRequest,
    GetTokenizerInfoResponse,
    GetVersionRequest,
    TokenizeRequest,
    TokenizeResponse,
)
from headway.v1.tokenizer_pb2_grpc import TokenizerStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

_CHANNEL = [("grpc.max_receive_message_length", 64 << 20)]
_Response = TypeVar("_Response")

# Text, token ids, or chat messages such as {"role": "user", "content": "Hello"}.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Options(SamplingOptions, total=False):
    """The fields of GenerateRequest, which documents them. None leaves one unset."""

    max_tokens: int | None
    clamp_max_tokens: bool | None
    ignore_eos: bool | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    priority: int | None
    cache_salt: str | None
    user: str | None
    request_id: str | None
    return_prompt_token_ids: bool | None
    json_object: bool | None
    json_schema: str | Mapping[str, Any] | None
    lenient_schema: bool | None
    regex: str | None
    choice: Sequence[str] | None
    tools: Sequence[Tool] | None
    tool_choice: str | None
    tool_name: str | None
    allowed_tools: Sequence[str] | None
    single_tool_call: bool | None
    grammar: str | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    documents: Sequence[Mapping[str, Any]] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    reasoning_effort: str | None
    thinking_token_budget: int | None
    min_tokens: int | None
    bad_words: Sequence[str] | None
    truncate_prompt_tokens: int | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    continuous_usage_stats: bool | None


class Access(TypedDict, total=False):
    api_key: str | None  # Default: HEADWAY_API_KEY.
    tls: bool  # Use TLS, and trust the usual authorities.
    ca_file: str | None  # Use TLS, and trust these PEM certificates.


class Client:
    """Blocking. A failed request raises RequestError. `timeout` is its deadline, in seconds."""

    def __init__(self, address: str = DEFAULT_ADDRESS, **access: Unpack[Access]) -> None:
        self._metadata = _metadata(access)
        self._channel = cast(grpc.Channel, _open(grpc, address, access))
        self._stub = InferenceStub(self._channel)
        self._tokenizer = TokenizerStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[GenerateResponse]:
        """Streams a completion. Closing the generator cancels the request."""
        call = self._stub.Generate(
            _request(prompt, options), timeout=timeout, metadata=self._metadata
        )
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

    def tokenize(
        self,
        prompt: Prompt,
        *,
        return_token_strs: bool = False,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> TokenizeResponse:
        """The prompt that `generate` would run, even if it is longer than the context."""
        request = TokenizeRequest(
            request=_request(prompt, options), return_token_strs=return_token_strs
        )
        return self._ask(self._tokenizer.Tokenize, request, timeout)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Special tokens are spelt out."""
        request = DetokenizeRequest(token_ids=token_ids)
        response = self._ask(self._tokenizer.Detokenize, request, timeout)
        return response.text

    def tokenizer_info(self, *, timeout: float | None = None) -> GetTokenizerInfoResponse:
        return self._ask(self._tokenizer.GetTokenizerInfo, GetTokenizerInfoRequest(), timeout)

    def version(self, *, timeout: float | None = None) -> str:
        """The router's version of Headway."""
        response = self._ask(self._tokenizer.GetVersion, GetVersionRequest(), timeout)
        return response.version

    def _ask(
        self, method: Callable[..., _Response], request: Message, timeout: float | None
    ) -> _Response:
        try:
            return method(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            raise RequestError(error.code(), error.details() or "") from None

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that uses it."""

    def __init__(self, address: str = DEFAULT_ADDRESS, **access: Unpack[Access]) -> None:
        self._metadata = _metadata(access)
        self._channel = cast(grpc.aio.Channel, _open(grpc.aio, address, access))
        self._stub = InferenceStub(self._channel)
        self._tokenizer = TokenizerStub(self._channel)

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateResponse]:
        """Streams a completion. Closing the generator cancels the request."""
        call = self._stub.Generate(
            _request(prompt, options), timeout=timeout, metadata=self._metadata
        )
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

    async def tokenize(
        self,
        prompt: Prompt,
        *,
        return_token_strs: bool = False,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> TokenizeResponse:
        """The prompt that `generate` would run, even if it is longer than the context."""
        request = TokenizeRequest(
            request=_request(prompt, options), return_token_strs=return_token_strs
        )
        return await self._ask(self._tokenizer.Tokenize, request, timeout)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Special tokens are spelt out."""
        request = DetokenizeRequest(token_ids=token_ids)
        response = await self._ask(self._tokenizer.Detokenize, request, timeout)
        return response.text

    async def tokenizer_info(self, *, timeout: float | None = None) -> GetTokenizerInfoResponse:
        return await self._ask(self._tokenizer.GetTokenizerInfo, GetTokenizerInfoRequest(), timeout)

    async def version(self, *, timeout: float | None = None) -> str:
        """The router's version of Headway."""
        response = await self._ask(self._tokenizer.GetVersion, GetVersionRequest(), timeout)
        return response.version

    async def _ask(
        self, method: Callable[..., Awaitable[_Response]], request: Message, timeout: float | None
    ) -> _Response:
        try:
            return await method(request, timeout=timeout, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise RequestError(error.code(), error.details() or "") from None

    async def close(self) -> None:
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _open(api: ModuleType, address: str, access: Access) -> Any:
    path = access.get("ca_file")
    if not (path or access.get("tls")):
        return api.insecure_channel(address, _CHANNEL)
    trusted = tls.read_authorities("--ca-file", path) if path else None
    return api.secure_channel(address, grpc.ssl_channel_credentials(trusted), _CHANNEL)


def _metadata(access: Access) -> tuple[tuple[str, str], ...]:
    key = (access.get("api_key") or os.environ.get(API_KEY, "")).strip()
    return (("authorization", f"Bearer {key}"),) if key else ()


def _request(prompt: Prompt, options: Options) -> GenerateRequest:
    fields: dict[str, object] = dict(options)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    for name in ("json_schema", "chat_template_kwargs"):
        if isinstance(fields.get(name), Mapping):
            fields[name] = json.dumps(fields[name])
    fields["documents"] = [json.dumps(document) for document in options.get("documents") or ()]
    if fields.get("choice") is not None:
        fields["choice"] = {"texts": fields["choice"]}
    constraints = ("json_object", "json_schema", "regex", "choice", "grammar")
    if len(given := [name for name in constraints if fields.get(name) is not None]) > 1:
        raise ValueError(f"{' and '.join(given)} are set; set only one")
    if isinstance(prompt, str):
        fields["prompt"] = prompt
    elif len(prompt) and isinstance(prompt[0], Mapping):
        fields["messages"] = prompt
        _check_content(prompt)
    else:
        fields["prompt_token_ids"] = prompt
    return GenerateRequest(**fields)  # type: ignore[arg-type]


def _check_content(messages: Sequence[Any]) -> None:
    """The router cannot, since protobuf sends a missing string as an empty one."""
    for index, message in enumerate(messages):
        lacks_content = isinstance(message, Mapping) and message.get("content") is None
        if lacks_content and message.get("role") in ("system", "user", "tool"):
            raise ValueError(f"messages[{index}] has no content")
