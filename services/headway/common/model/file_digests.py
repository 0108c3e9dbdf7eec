"""The SHA-256 of a large file, without reading it at every start."""

import hashlib
import logging
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from headway.common.errors import HeadwayError, first_line
from headway.common.model.model_files import read_json

log = logging.getLogger(__name__)

MIN_REMEMBERED_BYTES = 4 << 20  # Less is hashed in a few milliseconds.
# File times are coarse, so a second edit this soon after the first might not change them.
SETTLE_SECONDS = 2.0
MAX_RECORD_BYTES = 256

_SHA256 = re.compile("[0-9a-f]{64}")


def sha256(path: Path) -> str:
    try:
        if known := _from_hub(path) or _recall(path):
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
    return path.stat().st_size >= MIN_REMEMBERED_BYTES and not (_from_hub(path) or _recall(path))


def stamp(status: os.stat_result) -> str:
    """Changes with every write: a program can set a file's mtime back, but not its ctime."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _from_hub(path: Path) -> str | None:
    """The hub's own digest, if `path` is a link in its cache to a file that is as it came.

    A blob's name alone proves nothing: it may be a Git or a Xet hash, or a mirror's ETag.
    """
    snapshot = path.parent.resolve()
    if snapshot.parent.name != "snapshots":
        return None
    with suppress(OSError, HeadwayError, LookupError, TypeError):
        listing = read_json(snapshot.parent.parent / "trees" / f"{snapshot.name}.json")
        listed = listing["files"][path.name]
        digest = listed["lfs_sha256"]
        target = path.readlink()
        blob = path.stat()
        # The first link to a blob was made once it had come, so any later change is an edit.
        links = [
            link.lstat()
            for other in snapshot.parent.iterdir()
            if (link := other / path.name).is_symlink() and link.readlink() == target
        ]
        untouched = all(
            blob.st_mtime_ns <= link.st_mtime_ns and blob.st_ctime_ns <= link.st_ctime_ns
            for link in links
        )
        if untouched and digest == target.name and listed["size"] == blob.st_size:
            return target.name if _SHA256.fullmatch(target.name) else None
    return None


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
