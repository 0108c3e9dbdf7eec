"""Reads a JSON body into a checked object, for any of the HTTP APIs."""

import codecs
import json
import logging
from typing import Annotated, Any, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from headway.router.api.http_errors import ApiError
from headway.router.core import Router
from headway.router.text.json_text import read_object
from headway.v1.inference_pb2 import Tool

log = logging.getLogger(__name__)

MAX_FIELDS = 256  # Of one object.
MAX_LOGGED_NAMES = 256

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
JsonObject = dict[str, Any]
TokenIds = Annotated[list[Int32], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Empty = Annotated[list[Any], Field(max_length=0)]

_logged_names: set[str] = set()


class Body(BaseModel):
    """An unknown field is passed over, and named once in the log. A known one that would change
    the result, and is not supported, is declared with the type None, which refuses it."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, value: Any) -> Any:
        """A null counts as not set, and 16.0 as 16."""
        if not isinstance(value, dict):
            return value
        if len(value) > MAX_FIELDS:
            raise ValueError(f"it has over {MAX_FIELDS} fields")
        return cls.as_read({name: _whole(item) for name, item in value.items() if item is not None})

    @classmethod
    def as_read(cls, fields: JsonObject) -> JsonObject:
        """For a subclass to change the fields before they are checked."""
        return fields

    def model_post_init(self, context: Any) -> None:
        self.check()
        for name in self.model_extra or ():
            name_passed_over("the unknown field", name)

    def check(self) -> None:
        """For a subclass's rules about several fields, such as which ones each `type` needs."""

    def refuse(self, field: str, cause: str) -> NoReturn:
        raise PydanticCustomError("field", "{cause}", {"field": field, "cause": cause})

    def require(self, *fields: str) -> None:
        for field in fields:
            if field not in self.model_fields_set:
                self.refuse(field, "Field required")

    def require_if_misspelt(self, field: str, *misplaced: str) -> None:
        """It may be left out, but not beside an unknown field, which would hold what was meant."""
        unknown = (name for name in self.model_extra or () if name != "cache_control")
        others = [*unknown, *self.model_fields_set.intersection(misplaced)]
        if others and field not in self.model_fields_set:
            self.refuse(field, f"Field required, and {others[0][:64]!r} does not stand for it")


class Echoed(Body):
    """Clients send parts of a response back, with whatever their library has added."""

    def model_post_init(self, context: Any) -> None:
        self.check()


Kind = TypeVar("Kind", bound=Body)


def read_fields(data: bytes) -> JsonObject:
    return read_object(data.removeprefix(codecs.BOM_UTF8), "the body")


def validate(kind: type[Kind], fields: JsonObject) -> Kind:
    try:
        return kind.model_validate(fields)
    except ValidationError as errors:
        found = errors.errors(include_url=False, include_input=False)
    for one in found:
        one["loc"] += (one["ctx"]["field"],) if one["type"] == "field" else ()
    # Where a field has several forms, the one that got furthest is the one that was meant.
    error = max(found, key=lambda one: (one["loc"][:1] == found[0]["loc"][:1], len(one["loc"])))
    param = _param(error["loc"])
    if error["type"] == "none_required":
        raise ApiError(400, f"{param} is not supported", "unsupported_parameter", param)
    raise ApiError(400, f"{param or 'the body'}: {error['msg']}", "invalid_value", param)


def served_name(router: Router, name: str | None) -> str:
    """The model that a body asks for, or else the first that is served."""
    if name and name not in router.names:
        message = (
            f"the model {name[:200]!r} is not served here: ask for {router.names[0]!r}, "
            "or add the name to --served-model-name"
        )
        raise ApiError(404, message, "model_not_found", "model")
    return name or router.names[0]


def make_tool(name: str, description: str, schema: JsonObject | None, *, strict: bool) -> Tool:
    parameters = json.dumps(schema) if schema else ""
    return Tool(name=name, description=description, parameters=parameters, strict=strict)


def object_schema(properties: JsonObject, *required: str) -> JsonObject:
    schema: JsonObject = {"type": "object", "properties": properties, "required": required}
    return schema | {"additionalProperties": False}


def _whole(value: Any) -> Any:
    """From 2**53 on, a float may have been rounded."""
    is_whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def name_passed_over(what: str, name: str) -> None:
    """In the log, once."""
    name = name[:64]
    if name in _logged_names or len(_logged_names) >= MAX_LOGGED_NAMES:
        return
    _logged_names.add(name)
    last = "; no more are named" if len(_logged_names) == MAX_LOGGED_NAMES else ""
    log.warning("requests have %s %r, which is passed over%s", what, name, last)


def _param(location: tuple[int | str, ...]) -> str:
    """As OpenAI names a field: messages[0].content. Pydantic's names of types are left out."""
    param = ""
    for step in location:
        if isinstance(step, int):
            param += f"[{step}]"
        elif step.isidentifier() and step != "str" and not step[0].isupper():
            param += f".{step[:64]}"
    return param.removeprefix(".")
