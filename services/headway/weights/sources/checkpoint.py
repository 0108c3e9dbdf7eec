"""Reads tensors, or some rows of them, from a folder of safetensors files."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from numpy.typing import NDArray

from headway.common.errors import HeadwayError, first_line
from headway.common.host.resources import cpu_quota
from headway.common.model import file_digests
from headway.common.model.model_files import WEIGHT_INDEX, read_json
from headway.ops import bfloat16
from headway.ops.draws import Floats
from headway.weights.tensors import Shape, Stored

_SINGLE = "model.safetensors"
_ROUNDED_AT_ONCE = 1 << 18  # Values. Rounding takes ten times their memory.
_DTYPES = {"BF16": "<i2", "F16": "<f2", "F32": "<f4", "U8": "u1", "F8_E4M3": "u1"}


class Entry(NamedTuple):
    path: Path
    dtype: str
    shape: Shape
    start: int
    end: int


class Checkpoint:
    """Bytes are read into private memory. Mapping the files would double a rank's resident size."""

    def __init__(
        self, folder: Path, unused: Callable[[Collection[str]], set[str]] = lambda names: set()
    ) -> None:
        """`unused` picks the tensors that are not needed. A file with no others is passed over."""
        self.entries: dict[str, Entry] = {}
        index = _read_index(folder)
        needed = {index[name] for name in index.keys() - unused(index)}
        self.files = [folder / name for name in sorted(needed)] if index else [folder / _SINGLE]
        self._stamps = {path: _stamp(path) for path in self.files}
        self._pinned: dict[Path, str] = {}  # Each file's SHA-256.
        for path in self.files:
            entries = _read_header(path)
            for name in entries.keys() & self.entries.keys():
                raise HeadwayError(f"{name} is in both {path} and {self.entries[name].path}")
            self.entries |= entries
        self.unused = unused(index.keys() | self.entries.keys())

    def check(self, needs: dict[str, Stored]) -> list[str]:
        """Requires just these tensors, besides the unused ones. Returns warnings."""
        for name, (shape, dtypes, _) in needs.items():
            entry = self.entries.get(name)
            if entry is None:
                raise HeadwayError(f"the checkpoint lacks the tensor {name}")
            if entry.shape != shape:
                raise HeadwayError(
                    f"{name} has shape {list(entry.shape)}, but config.json implies {list(shape)}"
                )
            if entry.dtype not in dtypes:
                raise HeadwayError(f"{name} is {entry.dtype}; supported: {', '.join(dtypes)}")
        for name in sorted(self.entries.keys() - needs.keys() - self.unused):
            raise HeadwayError(f"the checkpoint has {name!r}, which this architecture does not use")
        rounded = {self.entries[name].dtype for name in needs if needs[name].rounded} - {"BF16"}
        return [f"the checkpoint's {dtype} weights are rounded to bfloat16" for dtype in rounded]

    def matrix(self, name: str, rows: range | None = None) -> bfloat16.Bits:
        entry = self.entries[name]
        if entry.dtype == "BF16":
            return self._read(name, rows)
        rows = range(entry.shape[0]) if rows is None else rows
        bits = np.empty((len(rows), *entry.shape[1:]), np.int16)
        count = max(1, _ROUNDED_AT_ONCE // math.prod(entry.shape[1:]))
        for first in range(0, len(rows), count):
            part = slice(first, first + count)
            bits[part] = bfloat16.narrow(self._read(name, rows[part]))
        return bits

    def floats(self, name: str, rows: range | None = None) -> Floats:
        values = self._read(name, rows)
        bits = self.entries[name].dtype == "BF16"
        return bfloat16.widen(values) if bits else values.astype(np.float32)

    def octets(self, name: str, rows: range | None = None) -> NDArray[np.uint8]:
        return self._read(name, rows)

    def pin(self) -> str:
        """A digest of every byte of its files, whatever their names and wherever they lie."""
        with ThreadPoolExecutor(cpu_quota()) as threads:
            digests = list(threads.map(file_digests.sha256, self.files))
        self._pinned = dict(zip(self.files, digests, strict=True))
        for path in self.files:
            if _stamp(path) != self._stamps[path]:
                raise HeadwayError(f"{path} changed while it was being opened")
        return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()[:16]

    def verify(self) -> None:
        """Raises HeadwayError unless every file is as it was pinned."""
        for path in self.files:
            if _stamp(path) != self._stamps[path]:
                self._hash_again(path)

    def _hash_again(self, path: Path) -> None:
        """A file that was only touched, or replaced by an equal one, is as good as before."""
        stamp = _stamp(path)
        if file_digests.sha256(path) != self._pinned[path] or _stamp(path) != stamp:
            raise HeadwayError(f"{path} has changed since this worker started")
        self._stamps[path] = stamp

    def _read(self, name: str, rows: range | None) -> NDArray[Any]:
        entry = self.entries[name]
        rows = range(entry.shape[0]) if rows is None else rows
        values = np.empty((len(rows), *entry.shape[1:]), _DTYPES[entry.dtype])
        try:
            with entry.path.open("rb") as file:
                file.seek(entry.start + rows.start * math.prod(entry.shape[1:]) * values.itemsize)
                size = file.readinto(values.data.cast("B"))
                stamp = file_digests.stamp(os.fstat(file.fileno()))
        except OSError as error:
            raise HeadwayError(f"cannot read {entry.path}: {first_line(error)}") from None
        if self._pinned and stamp != self._stamps[entry.path]:
            self._hash_again(entry.path)
            return self._read(name, rows)
        if size != values.nbytes:
            raise HeadwayError(f"{entry.path} is truncated inside {name}")
        return values


def _stamp(path: Path) -> str:
    """It changes when the file is written to, replaced or removed."""
    return file_digests.stamp(path.stat()) if path.exists() else ""


def _read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor; empty for a checkpoint in one file."""
    single, index = folder / _SINGLE, folder / WEIGHT_INDEX
    if single.exists():
        return {}
    if not index.exists():
        raise HeadwayError(f"{folder} has neither {single.name} nor {index.name}")
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in files.values()
    ):
        raise HeadwayError(f"{index}: weight_map must map tensors to files in the same folder")
    return files


def _read_header(path: Path) -> dict[str, Entry]:
    if not path.is_file():
        raise HeadwayError(f"{path} is missing")
    try:
        # The library checks the header against the file, but does not tell where tensors lie.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (safetensors.SafetensorError, OSError) as error:
        raise HeadwayError(f"{path} is truncated or damaged: {first_line(error)}") from None
    header.pop("__metadata__", None)
    return {
        name: Entry(
            path,
            entry["dtype"],
            tuple(entry["shape"]),
            *(8 + length + at for at in entry["data_offsets"]),
        )
        for name, entry in header.items()
    }
