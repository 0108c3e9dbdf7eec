"""A program: a scheduler with no worker, which gives every request a token at a steady pace.

Arguments: its port, the router's config digest, and the context limit.
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from headway.common.network.addresses import LOOPBACK, join_address
from headway.common.network.protocol import PROTOCOL_VERSION
from headway.common.service.process import until_first
from headway.v1.common_pb2 import FINISH_REASON_LENGTH
from headway.v1.scheduler_pb2 import RankInfo, RankStatus, ServeRequest, ServeResponse, Submission
from headway.v1.scheduler_pb2_grpc import SchedulerServicer, add_SchedulerServicer_to_server


class StandIn(SchedulerServicer):
    """Requests come in rounds. The first stop token is their number, and the seed a step's µs."""

    def __init__(self, status: RankStatus) -> None:
        self._status, self._arrivals = status, asyncio.Queue[Submission]()

    async def Serve(  # type: ignore[override]  # The stubs omit the `context.write` style.
        self, requests: AsyncIterator[ServeRequest], context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> None:
        async def read() -> None:
            async for request in requests:
                if request.HasField("submit"):
                    self._arrivals.put_nowait(request.submit)

        async def write() -> None:
            await context.write(
                ServeResponse(protocol_version=PROTOCOL_VERSION, status=self._status)
            )
            while True:
                async for response in self._round():
                    await context.write(response)

        await until_first(read(), write())

    async def _round(self) -> AsyncIterator[ServeResponse]:
        first = await self._arrivals.get()
        count, seconds = first.stop_token_ids[0], first.sampling.seed / 1e6
        ids = [first.id, *[(await self._arrivals.get()).id for _ in range(count - 1)]]
        started = time.monotonic()
        for step in range(1, first.max_tokens + 1):
            response = ServeResponse(
                protocol_version=PROTOCOL_VERSION, status=self._status, last_submission=ids[-1]
            )
            finish = FINISH_REASON_LENGTH if step == first.max_tokens else None
            for id in ids:
                response.outputs.add(id=id, token_id=300 + step, finish_reason=finish)
            yield response
            await asyncio.sleep(started + step * seconds - time.monotonic())


async def main(port: str, digest: str, context: str) -> None:
    status = RankStatus(info=RankInfo(role="mixed", max_model_len=int(context), max_queue=65_536))
    status.info.worker.fingerprint.model_config = digest
    server = grpc.aio.server()
    add_SchedulerServicer_to_server(StandIn(status), server)
    server.add_insecure_port(join_address(LOOPBACK, int(port)))
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
