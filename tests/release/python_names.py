"""The names in `headway`, `headway.client` and the public protos. buf checks their fields."""

import importlib
import inspect
import typing

import grpc

import headway
import headway.client
from tests.release import facts

# These are not told from the module's imports by looking at them.
CLIENT_NAMES = {"DEFAULT_ADDRESS", "Prompt", "Options", "Access", "Client", "AsyncClient"}

PUBLIC_STUBS = [
    *("headway.v1.inference_pb2", "headway.v1.inference_pb2_grpc"),
    *("headway.v1.tokenizer_pb2", "headway.v1.tokenizer_pb2_grpc"),
    "headway.v1.common_pb2",
]
PUBLIC_COMMON_TYPES = {"FinishReason", "TokenLogprobs"}  # inference.proto uses them.

_SPECIAL_METHODS = {"__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"}


def python_names():
    found = facts.new()
    _add_module(found, headway, headway.__all__)
    _add_module(found, headway.client, CLIENT_NAMES | _defined_in(headway.client))
    for name in PUBLIC_STUBS:
        found[name] = _generated_names(importlib.import_module(name))
    found["headway.v1.common_pb2"] &= PUBLIC_COMMON_TYPES
    error = headway.RequestError(grpc.StatusCode.INTERNAL, "")
    found["headway.RequestError"] |= {f"attribute {name}" for name in vars(error)}
    return found


def _defined_in(module):
    return {
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    }


def _generated_names(module):
    descriptor = getattr(module, "DESCRIPTOR", None)
    if descriptor is None:
        return _defined_in(module)
    return {*descriptor.message_types_by_name, *descriptor.enum_types_by_name}


def _add_module(found, module, names):
    for name in names:
        if hasattr(module, name):
            _add(found, f"{module.__name__}.{name}", getattr(module, name))


def _add(found, name, value):
    traits = found[name]
    if typing.is_typeddict(value):
        traits |= {f"key {key}" for key in typing.get_type_hints(value)}
    elif inspect.isclass(value):
        for member, method in inspect.getmembers(value, inspect.isfunction):
            if member in _SPECIAL_METHODS or not member.startswith("_"):
                _add(found, f"{name}.{member}", method)
    elif inspect.isfunction(value):
        traits |= set(_parameters(value))
        awaited = inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
        traits.add("async" if awaited else "blocking")
    elif isinstance(value, str):
        traits.add(repr(value))


def _parameters(function):
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    for position, parameter in enumerate(parameters):
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            [options] = typing.get_args(parameter.annotation)
            yield from (f"optional {key}=" for key in typing.get_type_hints(options))
        elif parameter.name != "self" and parameter.kind != parameter.VAR_POSITIONAL:
            if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
                yield f"{parameter.name} at position {position}"
            if parameter.default is not parameter.empty:
                yield f"optional {parameter.name}="
