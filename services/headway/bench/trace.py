"""Reads a trace: JSON Lines, one request a line."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Discriminator, Field, Tag, ValidationError

from headway.bench.samples import explain
from headway.bench.settings import MAX_REQUESTS, MAX_SECONDS, MAX_TOKEN_ID, MAX_TOKENS
from headway.common.errors import HeadwayError

MAX_TRACE_BYTES = 256 << 20


def _no_boolean(value: Any) -> Any:
    return str(value) if isinstance(value, bool) else value  # Or true would be read as 1.


_Count = Annotated[int, Field(ge=1, le=MAX_TOKENS), BeforeValidator(_no_boolean)]
_Id = Annotated[int, Field(ge=0, le=MAX_TOKEN_ID, strict=True)]
_Prompt = Annotated[
    Annotated[str, Field(min_length=1), Tag("text")]
    | Annotated[tuple[_Id, ...], Field(min_length=1, max_length=MAX_TOKENS), Tag("ids")],
    Discriminator(lambda value: "text" if isinstance(value, str) else "ids"),
]


class Line(BaseModel, extra="forbid", allow_inf_nan=False):
    arrival: Annotated[float, BeforeValidator(_no_boolean)]
    prompt: _Prompt | None = None
    prompt_tokens: _Count | None = None
    max_tokens: _Count | None = None


def read_trace(path: str) -> list[Line]:
    """In order of arrival."""
    try:
        if Path(path).is_fifo():
            raise HeadwayError(f"--trace: {path} is a pipe; give a file, which each rate can read")
        with Path(path).open("rb") as file:
            content = file.read(MAX_TRACE_BYTES + 1)
    except OSError as error:
        raise HeadwayError(f"--trace: cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_TRACE_BYTES:
        raise HeadwayError(f"{path} is larger than {MAX_TRACE_BYTES >> 20} MiB")
    lines = []
    for number, text in enumerate(content.splitlines(), 1):
        try:
            if text.strip():
                lines.append(_parse(text))
        except ValueError as error:
            raise HeadwayError(f"{path}, line {number}: {error}") from None
    if not 1 <= len(lines) <= MAX_REQUESTS:
        raise HeadwayError(f"{path} has {len(lines)} requests; a trace has 1 to {MAX_REQUESTS:,}")
    lines.sort(key=lambda line: line.arrival)
    if (span := lines[-1].arrival - lines[0].arrival) > MAX_SECONDS:
        raise HeadwayError(f"{path} spans {span:g} s, over {MAX_SECONDS}: is arrival in seconds?")
    return lines


def mean_rate(lines: list[Line]) -> float:
    """Requests that all arrive at once are counted as one second's."""
    span = lines[-1].arrival - lines[0].arrival
    return (len(lines) - 1) / span if span > 1e-9 else float(len(lines))


def _parse(text: bytes) -> Line:
    try:
        line = Line.model_validate_json(text.decode("utf-8-sig"))
    except ValidationError as error:
        cause = explain(error)
        if cause.startswith("Invalid JSON"):
            cause = f"{cause.replace('line 1 column', 'column')}; each line must be one object"
        raise ValueError(cause) from None
    if (line.prompt is None) == (line.prompt_tokens is None):
        raise ValueError("give either prompt or prompt_tokens")
    return line
