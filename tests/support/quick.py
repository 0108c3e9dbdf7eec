"""A pytest plugin for `make test-quick`: it runs only the tests that start no process."""

import sys

import pytest

# Whoever uses one of these starts real services. Other such tests have the marker `processes`.
FIXTURES = {"cluster", "shared_cluster", "reference"}
FOLDERS = {"figures", "interop", "isa", "matrix", "mesh", "pretrained"}  # Not even imported.


def pytest_ignore_collect(collection_path):
    return (collection_path.parent.name == "tests" and collection_path.name in FOLDERS) or None


def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if FIXTURES.isdisjoint(item.fixturenames) and not item.get_closest_marker("processes")
    ]


def pytest_collection_finish():
    sys.addaudithook(_refuse_processes)


def _refuse_processes(event, arguments):
    if event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"):
        pytest.fail("this test starts a process: mark it with pytest.mark.processes")
