"""The services of the gRPC port."""

from contextlib import aclosing
from functools import partial
from importlib.metadata import version
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from headway.router.api.grpc_call import Context, GrpcWriter, grpc_call
from headway.router.api.tokenizing import detokenize, tokenize
from headway.router.api.vllm.service import VllmService
from headway.router.core import Router
from headway.v1.inference_pb2 import GenerateRequest
from headway.v1.tokenizer_pb2 import GetTokenizerInfoResponse, GetVersionResponse

SERVICES = ["headway.v1.Inference", "headway.v1.Tokenizer", "vllm.grpc.engine.VllmEngine"]


def add_services(server: grpc.aio.Server, router: Router) -> None:
    """Every method is a stream on the wire: see `Gate`. gRPC refuses those that are left out."""
    engine = VllmService(router)
    inference, tokenizer, vllm = map(descriptor_pool.Default().FindServiceByName, SERVICES)
    for service, find in (
        (inference, {"Generate": partial(_generate, router)}.get),
        (tokenizer, lambda name: partial(_answer_for_tokenizer, router, name)),
        (vllm, lambda name: getattr(engine, name, None)),
    ):
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            method.name: grpc.unary_stream_rpc_method_handler(
                serve,
                GetMessageClass(method.input_type).FromString,
                GetMessageClass(method.output_type).SerializeToString,
            )
            for method in service.methods
            if (serve := find(method.name))
        }
        handler = grpc.method_handlers_generic_handler(service.full_name, handlers)
        server.add_generic_rpc_handlers([handler])


async def _generate(router: Router, request: GenerateRequest, context: Context) -> None:
    writer = GrpcWriter(router, context)
    async with (
        grpc_call(router, context) as call,
        aclosing(router.generate([request], call)) as responses,
    ):
        async for _, response in responses:
            await writer.write(response)


async def _answer_for_tokenizer(router: Router, name: str, request: Any, context: Context) -> None:
    """A returned reply would leave after the call's account has closed, and with no time limit."""
    async with grpc_call(router, context) as call:
        response: Message
        if name == "Tokenize":
            response = await tokenize(router, request, call)
        elif name == "Detokenize":
            response = await detokenize(router, request, call)
        elif name == "GetTokenizerInfo":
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
