"""Keeps a digest that is slow to work out in a file, for as long as its source's state is the same.

There is no lock: a record that is half written, like one that is damaged or stale, fails its check.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 256


def read(path: Path, state: str) -> str | None:
    with suppress(OSError, UnicodeError), path.open("rb") as file:
        record = file.read(MAX_BYTES).decode("ascii")
        digest = record.partition(" ")[0]
        if record == _record(digest, state):
            return digest
    return None


def write(path: Path, state: str, digest: str) -> None:
    """Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_record(digest, state), "ascii")


def _record(digest: str, state: str) -> str:
    check = hashlib.sha256(f"{digest} {state}".encode()).hexdigest()
    return f"{digest} {check}\n"
