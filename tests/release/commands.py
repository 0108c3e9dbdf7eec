"""Make targets, and the commands with their flags, choices and environment variables."""

import os
import re
import subprocess
import sys
from pathlib import Path

import headway
from tests.release import facts
from tests.support.cluster import HEADWAY, PATIENCE

CHECKOUT = Path(headway.__file__).parents[2]  # The install is editable.

PUBLIC_TARGETS = {"clean", "image", "install", "serve", "test"}  # The others are contributors'.

# Other defaults may be tuned, but a script that leaves these out must still find its server.
ADDRESSES = {
    "--host",
    "--grpc-port",
    "--http-port",
    "--address",
    "--url",
    "--schedulers",
    "--worker",
}

# Runs `headway`, and prints the name of each variable that it looks up.
_WATCHED = """
import os, runpy

class Watched(type(os.environ)):
    def __getitem__(self, name):
        print(name)
        return super().__getitem__(name)

os.environ.__class__ = Watched
runpy.run_module("headway", run_name="__main__")
"""


def make_targets():
    database = _run("make", "-C", CHECKOUT, "--print-data-base", "--question", "Makefile").stdout
    found = facts.new()
    for entry in database.split("\n\n"):
        rule = re.search(r"^([a-z][\w-]*):(.*)$", entry, re.MULTILINE)
        if not rule or rule[1] not in PUBLIC_TARGETS or "Phony target" not in entry:
            continue
        if rule[2].strip() or "recipe to execute" in entry:  # Or only .PHONY still names it.
            found[f"make {rule[1]}"] = {"takes ARGS"} if "$(ARGS)" in entry else set()
    return found


def commands():
    found = facts.new()
    overview = _run(*HEADWAY, "--help").stdout
    _add_flags(found, "headway", overview)
    for name in re.findall(r"^  (\S+)", overview.partition("Commands:")[2], re.MULTILINE):
        command = f"headway {name}"
        text = _run(*HEADWAY, name, "--help").stdout
        arguments = text.partition("Arguments:")[2].partition("Options:")[0]
        count = len(re.findall(r"^  \S", arguments, re.MULTILINE))
        found[command] = {f"takes argument {number + 1}" for number in range(count)}
        _add_flags(found, command, text)
        # An argument that is given has its variable passed over, so the help must tell of that.
        for variable in (*_variables(name, count), *re.findall(r"HEADWAY_\w+", arguments)):
            found[f"{command} ${variable}"] = set()
    return found


def _add_flags(found, command, text):
    options = text.partition("Options:")[2].partition("Commands:")[0]
    for entry in re.split(r"^  (?=-)", options, flags=re.MULTILINE)[1:]:
        heading = re.split(r"  |\n", entry)[0]
        spellings = re.match(r"-[\w-]+(?:(?:, | / )-[\w-]+)*", heading)[0]
        value = heading.removeprefix(spellings).strip()
        traits = {"takes a value" if value else "is a switch"}
        if value.startswith("<") and not re.fullmatch(r"<(str|int|float|path)( range)?>", value):
            traits |= {f"choice {choice}" for choice in value.strip("<>").split("|")}
        default = re.search(r"\[default:([^;\]]+)", "".join(entry.split()))
        for flag in re.findall(r"-[\w-]+", spellings):
            found[f"{command} {flag}"] |= traits
            if default and flag in ADDRESSES:
                found[f"{command} {flag}"].add(f"default {default[1]}")


def _variables(command, arguments):
    """One argument too many stops a command after it has read its settings, before it runs."""
    result = _run(sys.executable, "-c", _WATCHED, command, *["x"] * (arguments + 1))
    assert "unexpected extra argument" in result.stderr, result.stderr
    return re.findall(r"^HEADWAY_\w+$", result.stdout, re.MULTILINE)


def _run(*command):
    """In English, at a fixed width, and without the settings of the user or of an outer make."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("HEADWAY_", "MAKE"))}
    env |= {"LC_ALL": "C", "COLUMNS": "80"}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
