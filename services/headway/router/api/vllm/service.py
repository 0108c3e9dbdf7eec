"""vllm.grpc.engine.VllmEngine, for gateways that front vLLM. What is not here is UNIMPLEMENTED."""

import asyncio
import time
from contextlib import aclosing
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any
from weakref import WeakValueDictionary

from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from headway.common.model.model_files import tokenizer_folder
from headway.common.service.process import until_first
from headway.router.api.grpc_call import Context, GrpcWriter, grpc_call
from headway.router.api.vllm import messages
from headway.router.core import MAX_COMPLETIONS, Router
from headway.router.requests.call import Call


class VllmService:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._started = time.monotonic()
        self._last_call = 0.0
        self._aborts = WeakValueDictionary[tuple[str, str], asyncio.Event]()

    async def Generate(self, request: Any, context: Context) -> None:
        async with grpc_call(self._router, context) as call:
            await self._generate(request, call, GrpcWriter(self._router, context))

    async def _generate(self, request: Any, call: Call, writer: GrpcWriter) -> None:
        call.request_id = request.request_id
        name = call.tenant.name, request.request_id  # No tenant can abort another's request.
        aborted = self._aborts.setdefault(name, asyncio.Event())
        call.account.admit(request.ByteSize())  # It stays beside its translation.
        self._last_call = time.time()
        n = request.sampling_params.n or 1
        choices: dict[int, messages.Choice] = {}
        outbox = asyncio.Lock()  # An abort waits for a write under way: gRPC cannot cancel one.

        async def relay() -> None:
            batch = [messages.read_request(request)]
            async with aclosing(self._router.generate(batch, call, n)) as parts:
                async for index, response in parts:
                    if index not in choices:
                        choices[index] = messages.Choice(request, index, call.account)
                    async with outbox:
                        for message in choices[index].add(response):
                            await writer.write(message)

        async def wait_for_abort() -> None:
            await aborted.wait()
            await outbox.acquire()

        await until_first(relay(), wait_for_abort())
        for index in range(min(n, MAX_COMPLETIONS)):
            choice = choices.get(index) or messages.Choice(request, index, call.account)
            if not choice.ended:
                await writer.write(choice.complete("abort"))

    async def Abort(self, request: Any, context: Context) -> Any:
        async with grpc_call(self._router, context) as call:
            for request_id in request.request_ids:
                if aborted := self._aborts.pop((call.tenant.name, request_id), None):
                    aborted.set()
        return vllm.AbortResponse()

    async def HealthCheck(self, request: Any, context: Context) -> Any:
        cause = self._router.cause
        return vllm.HealthCheckResponse(healthy=not cause, message=cause or "ready")

    async def GetModelInfo(self, request: Any, context: Context) -> Any:
        router, config = self._router, self._router.vocabulary.config
        ids = {
            name: config[name] if type(config.get(name)) is int else -1
            for name in ("pad_token_id", "bos_token_id")
        }
        return vllm.GetModelInfoResponse(
            model_path=router.names[0],
            served_model_name=router.names[0],
            tokenizer_path=str(tokenizer_folder(router.vocabulary.folder).absolute()),
            is_generation=True,
            max_context_length=router.context,
            max_req_input_len=router.context - 1,
            vocab_size=router.vocabulary.size,
            model_type=config.get("model_type"),
            architectures=config.get("architectures"),
            eos_token_ids=router.vocabulary.end_ids,
            **ids,
        )

    async def GetServerInfo(self, request: Any, context: Context) -> Any:
        """The mesh appears as one engine with one rank: the router does the balancing within."""
        return vllm.GetServerInfoResponse(
            active_requests=self._router.calls,
            last_receive_timestamp=self._last_call,
            uptime_seconds=time.monotonic() - self._started,
            server_type="vllm-grpc",
            data_parallel_size=1,
        )

    async def GetLoads(self, request: Any, context: Context) -> Any:
        mesh = self._router.mesh
        return vllm.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(),
            version=f"headway {version('headway')}",
            dp_rank_count=1,
            loads=[messages.load(mesh.ready, mesh.held.shares.total)],
        )
