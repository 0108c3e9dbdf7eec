"""Reads JSON that a client or the model wrote, within limits."""

from typing import Any

from pydantic_core import from_json

from headway.common.errors import first_line, invalid

Json = dict[str, Any]

MAX_DEPTH = 64
MAX_VALUES = 1 << 19


def read_object(text: str | bytes | bytearray, what: str) -> Json:
    value = read_value(text, what)
    if not isinstance(value, dict):
        raise invalid(f"{what} must be a JSON object")
    return value


def read_value(text: str | bytes | bytearray, what: str) -> Any:
    """Refuses NaN and lone surrogates too, which nothing downstream can hold."""
    data = text.encode() if isinstance(text, str) else text
    # Parsing holds up every stream, and its cost goes by values. This counts at least all of them.
    if len(data) > MAX_VALUES and sum(map(data.count, b",[{")) > MAX_VALUES:
        raise invalid(f"{what} has over {MAX_VALUES} commas and brackets")
    try:
        value = from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if "recursion limit" not in str(error):
            raise invalid(f"{what} is not JSON: {first_line(error)}") from None
    else:
        if not _too_deep(value):
            return value
    raise invalid(f"{what} is nested more than {MAX_DEPTH} deep")


def _too_deep(value: Any) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        inner = (one.values() if isinstance(one, dict) else one for one in level)
        level = [item for items in inner for item in items if type(item) in (dict, list)]
        if not level:
            return False
    return True
