"""A checkpoint's digest misses no weight, and a file is read for it only once."""

import hashlib
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from headway.common.model import file_digests
from headway.weights.sources.checkpoint import Checkpoint
from tests.support import tiny
from tests.support.hub import MODEL, Hub

TICK = 0.03  # Seconds. Longer than a step of the clock that stamps files.


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """The files that were hashed. Tiny ones are remembered too, in a cache of the test's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_digests, "MIN_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(file_digests, "SETTLE_SECONDS", TICK)
    names, file_digest = [], hashlib.file_digest

    def counted(file, algorithm):
        names.append(Path(file.name).name)
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", counted)
    return names


@pytest.fixture
def local(tiny_model, tmp_path):
    path = shutil.copytree(tiny_model, tmp_path / "local") / "model.safetensors"
    time.sleep(2 * TICK)
    return path


@pytest.fixture
def downloaded(tiny_model, tmp_path):
    """In a cache that huggingface_hub itself has laid out."""
    with Hub(tmp_path / "home") as hub:
        folder = huggingface_hub.snapshot_download(
            MODEL,
            revision=hub.commit(tiny_model),
            endpoint=hub.url,
            cache_dir=hub.cache,
            token=False,
        )
    time.sleep(2 * TICK)
    return Path(folder) / "model.safetensors"


def true_digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def flip(path, at=-5000):
    """Changes one bit in place, and keeps the file's size and mtime."""
    before = path.stat()
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_ten_rows_of_one_matrix_change_the_digest(tiny_model, tmp_path):
    weights = tiny.tensors()
    weights["model.embed_tokens.weight"][20:30] *= 2
    tuned = tiny.write(tmp_path, weights=weights)
    assert Checkpoint(tuned).pin() != Checkpoint(tiny_model).pin()


def test_one_bit_of_any_tensor_of_any_shard_changes_the_digest(tmp_path):
    checkpoint, rng = Checkpoint(tiny.write(tmp_path, shards=3)), np.random.default_rng(0)
    digests = {checkpoint.pin()}
    for entry in checkpoint.entries.values():
        flip(entry.path, rng.integers(entry.start, entry.end))
        digests.add(Checkpoint(tmp_path).pin())
    assert len(digests) == len(checkpoint.entries) + 1


def test_a_local_file_is_read_once_and_again_after_an_edit(reads, local):
    assert file_digests.is_slow(local)
    assert [file_digests.sha256(local) for _ in range(2)] == [true_digest(local)] * 2
    assert len(reads) == 1
    assert not file_digests.is_slow(local)
    flip(local)
    assert file_digests.sha256(local) == true_digest(local)


def test_a_file_that_was_just_written_is_not_remembered(reads, local, monkeypatch):
    monkeypatch.setattr(file_digests, "SETTLE_SECONDS", 3600)
    file_digests.sha256(local)
    assert file_digests.is_slow(local)


@pytest.mark.parametrize(
    "damage",
    [lambda d: b"", lambda d: d[:70], lambda d: b"0" * 64 + d[64:], lambda d: b"\xff" * 9000],
)
def test_a_damaged_record_is_replaced(reads, local, tmp_path, damage):
    file_digests.sha256(local)
    [record] = (tmp_path / "cache/headway/digests").iterdir()
    record.write_bytes(damage(record.read_bytes()))
    assert [file_digests.sha256(local) for _ in range(2)] == [true_digest(local)] * 2
    assert len(reads) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(reads, local, tmp_path, caplog):
    (tmp_path / "cache").touch()  # Permissions would not stop root.
    assert file_digests.sha256(local) == true_digest(local)
    assert "XDG_CACHE_HOME" in caplog.text


def test_workers_may_hash_one_file_at_once(reads, local):
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(file_digests.sha256, [local] * 64)) == {true_digest(local)}
    assert not file_digests.is_slow(local)


def test_a_hub_file_is_read_once_and_equals_its_copy(reads, downloaded, tmp_path):
    digest = Checkpoint(downloaded.parent).pin()
    assert Checkpoint(downloaded.parent).pin() == digest
    assert reads == ["model.safetensors"]
    assert Checkpoint(shutil.copytree(downloaded.parent, tmp_path / "copy")).pin() == digest


def test_a_hub_file_that_was_edited_is_read_again(reads, downloaded):
    before = file_digests.sha256(downloaded)
    flip(downloaded)
    assert file_digests.sha256(downloaded) == true_digest(downloaded) != before
