"""headway.v1.Inference."""

from contextlib import aclosing

import grpc

from headway.common.errors import RequestError
from headway.router.arrival import Arrival
from headway.router.core import Router
from headway.v1.inference_pb2 import GenerateRequest, GenerateResponse
from headway.v1.inference_pb2_grpc import InferenceServicer


class InferenceService(InferenceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(  # type: ignore[override]  # The stubs omit the `context.write` style.
        self,
        request: GenerateRequest,
        context: grpc.aio.ServicerContext[GenerateRequest, GenerateResponse],
    ) -> None:
        # gRPC cancels this task when the client leaves or its deadline passes.
        arrival = Arrival.now(dict(context.invocation_metadata() or ()))
        try:
            async with aclosing(self._router.generate([request], arrival)) as responses:
                async for _, response in responses:
                    await context.write(response)
        except RequestError as error:
            await context.abort(error.code, error.message)
