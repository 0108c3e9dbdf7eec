"""The gRPC methods that answer, the fields that they fill, and the statuses of their refusals."""

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from headway.v1.inference_pb2 import GenerateRequest
from headway.v1.inference_pb2_grpc import InferenceStub
from tests.release import facts
from tests.release.meshes import API_KEY
from tests.support.cluster import PATIENCE

# A field at zero is not sent, and whether these are zero depends on timing.
UNSTEADY = {
    *("step_wait_seconds", "room_wait_seconds", "queue_seconds", "steps_missed"),
    *("active_requests", "num_running_reqs", "num_waiting_reqs", "num_total_reqs"),
    *("num_used_tokens", "token_usage", "num_waiting_uncached_tokens"),
}
CONSTANTS = {"finish_reason", "status", "server_type"}

SCORED = {"max_tokens": 3, "seed": 1, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": 1}
STOPPED = {"regex": "abc", "stop": ["b"], "seed": 1}
CACHED = {"prompt": "A prompt that is longer than one block.", "max_tokens": 1, "temperature": 0}
TOOL_CALL = {
    "messages": [{"role": "user", "content": "Hi"}],
    "tools": [{"name": "now"}],
    "tool_name": "now",
    "cache_salt": "no hit, whichever tests ran before",
    "seed": 1,
}
REQUESTS = {
    "scored": SCORED | {"prompt": "Hi", "return_prompt_token_ids": True},
    "stopped": STOPPED | {"prompt": "Hi"},
    "cached": CACHED,
    "tool call": TOOL_CALL,
    "out of range": {"prompt": "Hi", "temperature": -1},
}
VLLM_REQUESTS = {
    "streamed": {"text": "Hi", "stream": True, "sampling_params": SCORED | {"n": 2}},
    "stopped": {"text": "Hi", "sampling_params": STOPPED},
    "stop token": {"text": "Hi", "sampling_params": {"regex": "abc", "stop_token_ids": [98]}},
    "out of range": {"text": "Hi", "sampling_params": {"temperature": -1}},
}
VLLM_UNARY = ("Abort", "HealthCheck", "GetModelInfo", "GetServerInfo", "GetLoads")


def grpc_methods(meshes):
    found = facts.new()
    front = meshes.default()
    front.client.complete(**CACHED)
    with grpc.insecure_channel(front.address) as channel:
        _add_services(found, "router", channel)
        generate = InferenceStub(channel).Generate
        for case, fields in REQUESTS.items():
            _call(found, f"Inference/Generate ({case})", generate, GenerateRequest(**fields))
        engine = VllmEngineStub(channel)
        for case, fields in VLLM_REQUESTS.items():
            request = vllm.GenerateRequest(**fields)
            _call(found, f"VllmEngine/Generate ({case})", engine.Generate, request)
        for method in VLLM_UNARY:
            request = getattr(vllm, f"{method}Request")()
            _call(found, f"VllmEngine/{method}", getattr(engine, method), request)
    with grpc.insecure_channel(f"127.0.0.1:{front.schedulers[0]}") as channel:
        _add_services(found, "scheduler", channel)
    [scheduler] = front.service.children("headway scheduler")
    words = scheduler.cmdline()
    with grpc.insecure_channel(words[words.index("--worker") + 1]) as channel:
        _add_services(found, "worker", channel)
    with grpc.insecure_channel(meshes.locked().address) as channel:
        generate = InferenceStub(channel).Generate
        request = GenerateRequest(prompt="Hi")
        key = [("authorization", f"Bearer {API_KEY}")]
        _call(found, "Inference/Generate (no key)", generate, request)
        _call(found, "Inference/Generate (no rank)", generate, request, key)
    return found


def _add_services(found, service, channel):
    """Of a rank's services, only health and reflection are public."""
    listed = ProtoReflectionDescriptorDatabase(channel).get_services()
    found[f"services of the {service}"] = {
        name for name in listed if service == "router" or not name.startswith("headway.")
    }
    check = health_pb2_grpc.HealthStub(channel).Check
    _call(found, f"Health/Check ({service})", check, health_pb2.HealthCheckRequest())


def _call(found, name, method, request, metadata=None):
    try:
        answer = method(request, metadata=metadata, timeout=PATIENCE)
        for message in [answer] if isinstance(answer, Message) else answer:
            found[name] |= set(_fields(message))
        found[name].add("status OK")
    except grpc.RpcError as error:
        found[name].add(f"status {error.code().name}")


def _fields(message, path=""):
    for field, value in message.ListFields():
        name = f"{path}.{field.name}"
        if field.name in CONSTANTS:
            yield f"{name} = {value}"
        elif field.message_type is not None and not field.message_type.GetOptions().map_entry:
            for part in value if field.is_repeated else [value]:
                yield from _fields(part, name)
        elif field.name not in UNSTEADY:
            yield name
