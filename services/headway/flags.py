"""Reads a command line as vLLM's users type it, and explains the flags that are not Headway's."""

import re
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from headway import vllm_flags

SERVICES = ("serve", "router", "scheduler", "worker")
TYPO_LIKENESS = 0.9  # With less, another server's flag would pass for a slip of the finger.

_ADDRESSES = ("--address", "--url")
_SECRETS = ("--api-key", "--hf-token")
_FACTORS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}


def context_length(text: str) -> int | None:
    """8k is 8,000 and 8K is 8,192. With -1 or auto, it is the most that fits."""
    text = text.strip()
    if text.lower() in ("-1", "auto"):
        return None
    # Only the factors of ten may follow a fraction.
    if found := re.fullmatch(r"(\d[\d_]{0,20}|\d{1,20}\.\d{1,20}(?=[kmg]))([kKmMgG]?)", text):
        tokens = int(Decimal(found[1]) * _FACTORS[found[2]])
        if 2 <= tokens < 2**31:
            return tokens
    raise typer.BadParameter(
        f"{text!r} is not a number of tokens from 2 to {2**31 - 1}, such as 8192, 8K or 25.6k, "
        "nor auto"
    )


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Takes --a_b for --a-b. It names every unknown flag at once, and never a value."""
        options = _options(self, ctx)
        words, rest, faults, arguments = list[str](), iter(args), list[str](), 0
        for word in rest:
            name, equals, value = word.partition("=")
            name = name.replace("_", "-")
            if word == "--":
                words += [word, *rest]
            elif name in options:
                words.append(name + equals + value)
                if not equals and not options[name].is_flag:
                    words += [following] if (following := next(rest, None)) is not None else []
            elif re.match(r"--?[A-Za-z]", word):
                faults.append(self._explain(ctx, name.split()[0]))
                if name in _SECRETS and not equals:
                    next(rest, None)  # A key may look like a flag.
            else:
                words.append(word)
                arguments += 1
        if not faults and arguments > 1 and "--served-model-name" in words:
            faults.append("There is an extra argument. --served-model-name takes a list as a,b")
        if faults and "--help" not in words:
            ctx.fail("\n".join(dict.fromkeys(faults)))
        return super().parse_args(ctx, words)

    def _explain(self, ctx: Any, flag: str) -> str:
        options = _options(self, ctx)
        commands = ctx.parent.command.commands
        kin = [name for name in commands if (name in SERVICES) == (self.name in SERVICES)]
        addresses = [f"{name}: {options[name].help}" for name in _ADDRESSES if name in options]
        if addresses and flag in (*_ADDRESSES, "--base-url", "--host", "--port"):
            advice = "Use " + " Or ".join(addresses).rstrip(".")
        elif flag == "--port" and "--grpc-port" in options:
            advice = "Use --grpc-port, or --http-port for probes and metrics"
        elif owners := [name for name in kin if flag in _options(commands[name], ctx)]:
            advice = "It is for " + " and ".join(f"headway {name}" for name in owners)
        elif self.name in SERVICES and (known := vllm_flags.advice(flag)):
            advice = known.replace("`", "")
        elif close := get_close_matches(flag, options, 1, TYPO_LIKENESS):
            advice = f"Did you mean {close[0]}? If not, leave it out"
        else:
            flag = flag if flag.startswith("--") else flag[:2]  # The rest may be its value.
            advice = "Leave it out, or look for its like in --help"
        return f"No such option: {ascii(flag)[1:-1]}. {advice}."


def _options(command: Any, ctx: Any) -> dict[str, TyperOption]:
    given = (option for option in command.get_params(ctx) if isinstance(option, TyperOption))
    return {name: option for option in given for name in option.opts}
