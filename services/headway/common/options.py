"""Settings are dataclasses. Each field is declared once and becomes a command-line flag."""

import dataclasses
from typing import Any, Literal, TypeVar

T = TypeVar("T")

PREFIX = "HEADWAY_"
API_KEY = "HEADWAY_API_KEY"  # Never a flag, which `ps` would show.

Role = Literal["mixed", "prefill", "decode"]


def option(default: T, help: str, **limits: Any) -> T:
    """A settings field. `limits` go to typer.Option: min, max, metavar."""
    return dataclasses.field(default=default, metadata={"help": help, **limits})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    """The environment variable that sets a flag."""
    return PREFIX + name.upper()


def to_arguments(*settings: Any) -> list[str]:
    """The flags that give another process these settings. Defaults are left out."""
    arguments = []
    for one in settings:
        for field in dataclasses.fields(one):
            value = getattr(one, field.name)
            if value != field.default:
                arguments += [flag(field.name)] if value is True else [flag(field.name), str(value)]
    return arguments
