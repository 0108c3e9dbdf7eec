"""The two kinds of server that can be loaded: Headway by gRPC, and anything like OpenAI's."""

import asyncio
import ipaddress
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import httpx
from pydantic import AliasPath, BaseModel, Field, NonNegativeInt, ValidationError

from headway.bench.samples import Sample, explain
from headway.bench.settings import Target
from headway.bench.workload import Request
from headway.client import DEFAULT_ADDRESS, AsyncClient
from headway.common.errors import HeadwayError, RequestError, first_line, printable
from headway.common.network import tls
from headway.common.network.addresses import check_address
from headway.terminal.addresses import http_hint, refuse_url

MAX_EVENT_BYTES = 1 << 20  # Also of a list of models, or of an error's body.
MAX_SPARE_CHUNKS = 1024  # Beyond one for each token that was asked for.
LIST_SECONDS = 10

_CACHED_TOKENS = AliasPath("prompt_tokens_details", "cached_tokens")

Clock = Callable[[], float]


class Failure(Exception):
    """One request failed."""


class Server(NamedTuple):
    name: str
    timeout: float
    # Fills in the sample's chunks and counts, or raises Failure.
    stream: Callable[[Request, Sample, Clock], Awaitable[None]]


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Server]:
    key = None
    if (variable := target.api_key_variable) is not None:
        key = os.environ.get(variable, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise HeadwayError("--api-key-variable must name a variable that holds a key")
    if target.url is None:
        address = check_address(refuse_url(target.address or DEFAULT_ADDRESS), "--address")
        async with AsyncClient(address, api_key=key, tls=target.tls, ca_file=target.ca_file) as c:
            yield Server(target.label or address, target.timeout, partial(_stream_by_grpc, c))
    elif target.address or target.tls:
        raise HeadwayError("--url goes with neither --address nor --tls")
    else:
        peer = _OpenAI(target.url, key, target.ca_file)
        peer.model = target.served_model or await peer.first_model()
        yield Server(target.label or target.url, target.timeout, peer.stream)


async def _stream_by_grpc(
    client: AsyncClient, request: Request, sample: Sample, now: Clock
) -> None:
    responses = client.generate(
        request.prompt, max_tokens=request.max_tokens, temperature=0, ignore_eos=True
    )
    try:
        async with aclosing(responses):
            async for response in responses:
                if response.token_ids:
                    sample.chunks.append((now(), len(response.token_ids)))
                if response.finish_reason:
                    sample.prompt_tokens = response.usage.prompt_tokens
                    sample.cached_tokens = response.usage.cached_tokens
                    sample.usage_tokens = response.usage.completion_tokens
    except RequestError as error:
        raise Failure(error) from None
    if sample.usage_tokens is None:
        raise Failure("the stream ended without a finish reason")


class _Choice(BaseModel):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: NonNegativeInt
    completion_tokens: NonNegativeInt
    cached_tokens: NonNegativeInt | None = Field(None, validation_alias=_CACHED_TOKENS)


class _Event(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Models(BaseModel):
    first: str = Field(validation_alias=AliasPath("data", 0, "id"))


class _OpenAI:
    def __init__(self, url: str, key: str | None, ca_file: str | None) -> None:
        try:
            parsed = httpx.URL(url if "://" in url else f"http://{url}")
            if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query:
                raise httpx.InvalidURL("give one such as http://127.0.0.1:8000")
            if not 0 < (parsed.port or 80) < 65536:
                raise httpx.InvalidURL("no such port")
            if parsed.userinfo:  # It would be shown, and stored with the results.
                raise httpx.InvalidURL("give the key by --api-key-variable")
        except (httpx.InvalidURL, ValueError) as error:
            raise HeadwayError(f"--url: {error}") from None
        self._base = str(parsed).rstrip("/").removesuffix("/completions").removesuffix("/v1")
        self._headers = {"accept-encoding": "identity"}  # Compression holds tokens back.
        self._headers |= {"authorization": f"Bearer {key}"} if key else {}
        trusted = tls.read_authorities("--ca-file", ca_file).decode() if ca_file else None
        self._tls = ssl.create_default_context(cadata=trusted)
        self._local = parsed.host == "localhost"
        with suppress(ValueError):
            host = ipaddress.ip_address(parsed.host)
            self._local = host.is_loopback or host.is_unspecified
        self.model = ""

    async def first_model(self) -> str:
        try:
            async with asyncio.timeout(LIST_SECONDS), self._call("GET", "models") as response:
                return _Models.model_validate_json(await _body(response)).first
        except Failure as error:
            cause = http_hint(str(error)) or printable(str(error))[:200]
        except TimeoutError:
            cause = f"no answer within {LIST_SECONDS} s"
        except ValidationError:
            cause = "it lists no model; name one with --served-model"
        raise HeadwayError(f"cannot read {self._base}/v1/models: {cause}")

    async def stream(self, request: Request, sample: Sample, now: Clock) -> None:
        body = {
            "model": self.model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        finished = None
        async with self._call("POST", "completions", json=body) as response:
            async for event in _events(response):
                if usage := event.usage:
                    sample.prompt_tokens = usage.prompt_tokens
                    sample.usage_tokens = usage.completion_tokens
                    sample.cached_tokens = usage.cached_tokens
                for choice in event.choices or ():
                    at = now()
                    if choice.text or not choice.finish_reason:
                        sample.chunks.append((at, 1))
                    if choice.finish_reason in ("abort", "error"):
                        raise Failure(f"the server gave the finish reason {choice.finish_reason}")
                    if choice.finish_reason:
                        finished = at, choice.text
                if len(sample.chunks) > request.max_tokens + MAX_SPARE_CHUNKS:
                    raise Failure("the server went on far beyond max_tokens")
                if finished and event.usage and not sample.chunks:
                    break  # ik_llama.cpp never closes a stream whose every token it held back.
        if finished is None:
            raise Failure("the stream ended without a finish reason")
        # llama.cpp ends with an empty chunk that is no token. vLLM's and Headway's is one.
        if not finished[1] and (sample.usage_tokens or 0) > len(sample.chunks):
            sample.chunks.append((finished[0], 1))

    @asynccontextmanager
    async def _call(self, method: str, path: str, **options: Any) -> AsyncIterator[httpx.Response]:
        # A connection each: httpx's pool slows down as it grows, and an idle connection holds one
        # of llama-server's threads.
        try:
            async with (
                httpx.AsyncClient(
                    headers=self._headers, verify=self._tls, trust_env=not self._local, timeout=None
                ) as client,
                client.stream(method, f"{self._base}/v1/{path}", **options) as response,
            ):
                if response.status_code != httpx.codes.OK:
                    raise Failure(f"HTTP {response.status_code}: {_cause(await _body(response))}")
                yield response
        except (httpx.HTTPError, OSError, ImportError) as error:  # The last: a SOCKS proxy.
            raise Failure(f"{type(error).__name__}: {first_line(error)}") from None


async def _events(response: httpx.Response) -> AsyncIterator[_Event]:
    # Not aiter_lines, which has no limit, and also splits at a U+2028 in a token's text.
    rest = b""
    async for piece in response.aiter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        if len(rest) > MAX_EVENT_BYTES:
            raise Failure(f"an event is larger than {MAX_EVENT_BYTES} bytes")
        for line in lines:
            field, _, data = line.partition(b":")
            if field != b"data" or not data.strip():
                continue
            if data.strip() == b"[DONE]":
                return
            try:
                event = _Event.model_validate_json(data)
            except ValidationError as error:
                raise Failure(f"an event cannot be read: {explain(error)}") from None
            if event.error:
                raise Failure(_cause(data))
            yield event


async def _body(response: httpx.Response) -> bytes:
    body = b""
    async for piece in response.aiter_bytes():
        if len(body := body + piece) > MAX_EVENT_BYTES:
            break
    return body


def _cause(body: bytes) -> str:
    with suppress(ValidationError, TypeError, KeyError):
        return str(_Event.model_validate_json(body).error["message"])
    return body.decode(errors="replace")
