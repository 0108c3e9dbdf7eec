"""What was measured, before any arithmetic, and the JSON file that stores it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from headway.common.errors import HeadwayError, printable

MAX_FILE_BYTES = 1 << 30

_Count = Annotated[int, Field(ge=0)]


@dataclass(slots=True)
class Sample:
    """One request. Times are seconds from the start of its run."""

    planned: float  # When it was due.
    sent: float
    prompt_tokens: _Count  # The server's count, if it gave one.
    max_tokens: _Count
    # When tokens came, and how many.
    chunks: list[tuple[float, Annotated[int, Field(ge=1)]]] = field(default_factory=list)
    ended: float = 0.0
    usage_tokens: _Count | None = None  # Of output, as the server counted them.
    cached_tokens: _Count | None = None
    error: str | None = None
    follows: _Count | None = None  # In a later chat turn: the index of the turn before,
    pause: float = 0.0  # and the time from that one's end until this was due.

    @property
    def ttft(self) -> float | None:
        """From when it was due, so that a client that lags cannot hide a delay."""
        return self.chunks[0][0] - self.planned if self.chunks and self.error is None else None

    @property
    def output_tokens(self) -> int:
        return self.usage_tokens or sum(tokens for _, tokens in self.chunks)


@dataclass
class Run:
    """One server under one rate. Runs of one name make a series."""

    name: str
    rate: Annotated[float, Field(gt=0)]  # Requests a second, as planned.
    samples: list[Sample]  # In the order of the requests.
    interrupted: bool = False


class _File(BaseModel, allow_inf_nan=False):
    format: Literal["headway-bench"]
    version: Literal[1]
    about: Any = None
    runs: list[Run]


def write_runs(path: str, runs: Sequence[Run], about: Mapping[str, Any] | None = None) -> None:
    """`about` is for people and scripts: settings and figures. Reading ignores it."""
    file = _File(format="headway-bench", version=1, about=about, runs=list(runs))
    try:
        Path(path).write_text(file.model_dump_json() + "\n", encoding="utf-8")
    except OSError as error:
        raise HeadwayError(f"cannot write {path}: {error.strerror}") from None


def read_runs(path: str) -> list[Run]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise HeadwayError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB")
        runs = _File.model_validate_json(content).runs
    except OSError as error:
        raise HeadwayError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        raise HeadwayError(f"{path} is not from `headway bench --json`: {explain(error)}") from None
    for number, run in enumerate(runs):
        for index, sample in enumerate(run.samples):
            if sample.follows is not None and sample.follows >= index:
                place = f"runs.{number}.samples.{index}.follows"
                raise HeadwayError(f"{path}: {place} is not an earlier sample")
    return runs


def explain(error: ValidationError) -> str:
    """The first thing wrong, and where."""
    first = error.errors()[0]
    place = printable(".".join(map(str, first["loc"])))
    found = f" (got {first['input']!r:.40})" if place and first["type"] != "missing" else ""
    return f"{place}: {first['msg']}{found}".removeprefix(": ")
