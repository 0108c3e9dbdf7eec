"""headway.v1.Inference and headway.v1.Tokenizer."""

from contextlib import aclosing
from functools import partial
from importlib.metadata import version
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from headway.router.api.grpc_call import Context, GrpcWriter, grpc_call
from headway.router.api.tokenizing import detokenize, tokenize
from headway.router.core import Router
from headway.v1.inference_pb2 import GenerateRequest
from headway.v1.inference_pb2_grpc import InferenceServicer
from headway.v1.tokenizer_pb2 import DESCRIPTOR, GetTokenizerInfoResponse, GetVersionResponse


class InferenceService(InferenceServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(  # type: ignore[override]  # The stubs omit the `context.write` style.
        self, request: GenerateRequest, context: Context
    ) -> None:
        writer = GrpcWriter(self._router, context)
        async with (
            grpc_call(self._router, context) as call,
            aclosing(self._router.generate([request], call)) as responses,
        ):
            async for _, response in responses:
                await writer.write(response)


def tokenizer_handler(router: Router) -> grpc.GenericRpcHandler:
    """Each reply is written as a stream of one, which is the same on the wire. gRPC would send a
    returned reply after the call's account has closed, and wait for its reader without limit."""

    async def serve(method: str, request: Any, context: Context) -> None:
        async with grpc_call(router, context) as call:
            response: Message
            if method == "Tokenize":
                response = await tokenize(router, request, call)
            elif method == "Detokenize":
                response = await detokenize(router, request, call)
            elif method == "GetTokenizerInfo":
                template = router.vocabulary.dialect.template
                response = GetTokenizerInfoResponse(
                    special_tokens=template.tokens,
                    chat_template=template.source,
                    max_model_len=router.context,
                )
            else:
                response = GetVersionResponse(version=version("headway"))
            call.account.reserve(response.ByteSize())
            await GrpcWriter(router, context).write(response)

    service = DESCRIPTOR.services_by_name["Tokenizer"]
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        method.name: grpc.unary_stream_rpc_method_handler(
            partial(serve, method.name),
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
        for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, handlers)
