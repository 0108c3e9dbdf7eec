import multiprocessing
import random
import resource
import signal
import sqlite3
import time
from contextlib import closing, suppress

import pytest

from headway.worker.kv.store import FILE_NAME, PAGE_BYTES, Entry, Store, StoreError

LIMIT, VALUE = 4 << 20, 50_000


def entry(number, size=VALUE):
    return Entry(key(number), random.Random(number).randbytes(size), number)


def key(number):
    return number.to_bytes(32)


def held(store, count):
    present = store.present([key(number) for number in range(count)])
    return [number for number in range(count) if key(number) in present]


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def fill(store, numbers):
    for number in numbers:
        assert store.write([entry(number)])


def test_values_come_back_up_to_the_first_that_is_missing_and_only_to_their_user(tmp_path):
    store = Store(tmp_path / "a folder?#é", LIMIT)
    fill(store, [0, 1, 3])
    assert [*store.read([*map(key, range(4))])] == [entry(0).value, entry(1).value]
    assert store.path.stat().st_mode & 0o777 == 0o600
    assert store.path.parent.stat().st_mode & 0o777 == 0o700


@pytest.mark.thorough
@pytest.mark.parametrize("value", [100, 9_000, VALUE, 700_000])
def test_ten_times_more_than_fits_stays_within_the_limit(tmp_path, value):
    store, count = Store(tmp_path, LIMIT), min(10 * LIMIT // value, 3000)
    for number in range(count):
        assert store.write([entry(number, value)])
        assert size(tmp_path) <= LIMIT
    kept = held(store, count)
    assert kept == [*range(count - len(kept), count)]
    room = PAGE_BYTES if PAGE_BYTES / 2 < value < PAGE_BYTES else value  # Two fit in no page.
    assert len(kept) == count or len(kept) * room > 0.6 * LIMIT


def test_a_use_saves_a_value_and_nothing_more_recent_gives_way(tmp_path):
    store = Store(tmp_path, LIMIT)
    fill(store, range(10, 60))
    store.touch([(key(10), 1000)])
    fill(store, range(60, 150))
    assert held(store, 12) == [10]
    assert not store.write([entry(1, 500_000)])


def test_values_from_before_the_clock_was_set_back_give_way(tmp_path):
    store, tomorrow = Store(tmp_path, LIMIT), time.time_ns() + 10**14
    for number in range(100):
        store.write([entry(number)._replace(used=tomorrow)])
    assert store.write([entry(100, 500_000)])


def test_a_lower_limit_shrinks_the_file_and_keeps_the_latest(tmp_path):
    fill(Store(tmp_path, 4 * LIMIT), range(250))
    store = Store(tmp_path, LIMIT)
    while store.trim():
        pass
    assert LIMIT / 2 < size(tmp_path) <= LIMIT
    assert [*store.read([key(249)])] == [entry(249).value]


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(60))
def test_damage_never_gives_a_wrong_value_and_the_store_recovers(tmp_path, seed):
    rng, store = random.Random(seed), Store(tmp_path, LIMIT)
    fill(store, range(6))
    data = bytearray(store.path.read_bytes())
    if seed % 4 == 0:
        del data[rng.randrange(len(data)) :]
    else:
        start = rng.randrange(100, len(data)) if seed % 4 == 1 else rng.randrange(1, 9) << 14
        length = rng.choice([1, 8, 5000, 50_000])
        data[start : start + length] = rng.randbytes(length)
    store.path.write_bytes(data)
    for number in range(6):
        with suppress(StoreError):
            assert [*store.read([key(number)])] in ([], [entry(number).value])
    for number in range(6, 200):
        with suppress(StoreError):
            store.write([entry(number)])
    assert [*store.read([key(199)])] == [entry(199).value]


def test_a_flipped_bit_is_an_error_once_and_costs_only_that_value(tmp_path):
    store = Store(tmp_path, LIMIT)
    fill(store, range(3))
    data = bytearray(store.path.read_bytes())
    data[data.index(entry(1).value[-100:])] ^= 1
    store.path.write_bytes(data)
    with pytest.raises(StoreError, match="damaged"):
        list(store.read([key(1)]))
    assert held(store, 3) == [0, 2]


def test_what_is_not_ours_is_left_alone(tmp_path):
    theirs, notes = tmp_path / FILE_NAME, tmp_path / "notes.txt"
    notes.write_text("mine")
    with closing(sqlite3.connect(theirs)) as database:
        database.execute("CREATE TABLE entries (key, checksum, value)")
    before = theirs.read_bytes()
    with pytest.raises(StoreError, match="another program's"):
        fill(Store(tmp_path, LIMIT), [0])
    assert theirs.read_bytes() == before
    theirs.unlink()
    theirs.symlink_to(notes)
    with pytest.raises(StoreError, match="not a plain file"):
        fill(Store(tmp_path, LIMIT), [0])
    theirs.unlink()
    fill(Store(tmp_path, LIMIT), range(200))
    assert notes.read_text() == "mine"


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path):
    store = Store(tmp_path, LIMIT)
    fill(store, range(3))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size(tmp_path), limits[1]))
    try:
        with pytest.raises(StoreError, match="disk"):
            fill(store, [3])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [*store.read([*map(key, range(4))])] == [entry(number).value for number in range(3)]


@pytest.mark.processes
def test_writers_that_share_the_file_and_are_killed_leave_it_whole(tmp_path):
    store, rng = Store(tmp_path, LIMIT), random.Random(0)
    fill(store, [0])

    def keep_writing(start):
        for number in range(start, 10**9, 2):
            store.write([entry(number % 500)._replace(used=time.time_ns())])

    for _ in range(10):
        fork = multiprocessing.get_context("fork")
        writers = [fork.Process(target=keep_writing, args=[start]) for start in (0, 1)]
        for writer in writers:
            writer.start()
        time.sleep(rng.uniform(0.03, 0.1))
        for writer in writers:
            writer.kill()
            writer.join()
            assert writer.exitcode == -signal.SIGKILL
        assert size(tmp_path) <= LIMIT
        for number in held(store, 500):
            assert [*store.read([key(number)])] == [entry(number).value]
    assert len(held(store, 500)) > 1


def test_a_file_that_others_could_read_is_made_private(tmp_path):
    store = Store(tmp_path, LIMIT)
    store.path.touch()
    for number in range(2):  # An empty one, and then one that a copy or a volume has opened up.
        store.path.chmod(0o664)
        fill(store, [number])
        assert store.path.stat().st_mode & 0o777 == 0o600
