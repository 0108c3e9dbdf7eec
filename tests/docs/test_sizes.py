"""docs/sizing.md says what the memory plan and the simulator say."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from headway.cli import app
from tests.docs import sizes

PAGE = (Path(__file__).parents[2] / "docs/sizing.md").read_text()


def test_the_tables_are_those_of_the_memory_plan():
    for table in sizes.tables(sizes.parser.parse_args([])):
        assert f"\n\n{table}\n\n" in PAGE, f"put this into docs/sizing.md:\n{table}"


@pytest.mark.thorough
def test_the_example_needs_the_groups_that_it_names():
    command = re.search(r"^headway (simulate .*?)\n```", PAGE, re.MULTILINE | re.DOTALL)[1]
    arguments = shlex.split(command.replace("\\\n", ""))
    fewer = int(arguments[arguments.index("--groups") + 1]) - 1

    assert CliRunner().invoke(app, arguments).output.endswith("1 s: 40 requests/s\n")
    assert CliRunner().invoke(app, [*arguments, f"--groups={fewer}"]).output.endswith("no rate\n")
