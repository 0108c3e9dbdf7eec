"""The SHA-256 of a large file, without reading it at every start."""

import hashlib
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from headway.common.errors import HeadwayError, first_line

log = logging.getLogger(__name__)

MIN_REMEMBERED_BYTES = 4 << 20  # Less is hashed in a few milliseconds.
# File times are coarse, so a second edit this soon after the first might not change them.
SETTLE_SECONDS = 2.0
MAX_RECORD_BYTES = 256


def sha256(path: Path) -> str:
    try:
        if known := _recall(path):
            return known
        status = path.stat()
        settled = time.time() - status.st_ctime > SETTLE_SECONDS
        with path.open("rb", buffering=0) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise HeadwayError(f"cannot read {path}: {first_line(error)}") from None
    if settled and status.st_size >= MIN_REMEMBERED_BYTES:
        _remember(path, status, digest)
    return digest


def is_slow(path: Path) -> bool:
    """Whether `sha256` would have to read a large file."""
    return path.stat().st_size >= MIN_REMEMBERED_BYTES and not _recall(path)


def stamp(status: os.stat_result) -> str:
    """Changes with every write: a program can set a file's mtime back, but not its ctime."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _recall(path: Path) -> str | None:
    """RuntimeError means that the user has no home."""
    with suppress(OSError, UnicodeError, RuntimeError), _record_path(path).open("rb") as file:
        record = file.read(MAX_RECORD_BYTES).decode("ascii")
        digest = record.partition(" ")[0]
        if record == _record(digest, path.stat()):
            return digest
    return None


def _remember(path: Path, status: os.stat_result, digest: str) -> None:
    try:
        _record_path(path).parent.mkdir(parents=True, exist_ok=True)
        _record_path(path).write_text(_record(digest, status), "ascii")
    except (OSError, RuntimeError) as error:
        log.warning(
            "each start will read %s to hash it; point XDG_CACHE_HOME at a writable folder (%s)",
            path,
            first_line(error),
        )


def _record(digest: str, status: os.stat_result) -> str:
    """There is no lock: a record that is half written, damaged or stale fails this check."""
    check = hashlib.sha256(f"{digest} {stamp(status)}".encode()).hexdigest()
    return f"{digest} {check}\n"


def _record_path(path: Path) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "headway" / "digests" / hashlib.sha256(bytes(path.resolve())).hexdigest()
