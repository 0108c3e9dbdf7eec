"""A pytest plugin for `make test-quick`: it runs the tests that start no process, but for a few
thorough ones."""

import subprocess

import pytest

# Whoever uses one of these starts real services. Other such tests have the marker `processes`.
FIXTURES = {"cluster", "shared_cluster", "reference"}
FOLDERS = {"figures", "interop", "isa", "matrix", "mesh", "pretrained"}  # Not even imported.


def pytest_ignore_collect(collection_path):
    return (collection_path.parent.name == "tests" and collection_path.name in FOLDERS) or None


def pytest_collection_modifyitems(items):
    def is_quick(item):
        marked = item.get_closest_marker("processes") or item.get_closest_marker("thorough")
        return not marked and FIXTURES.isdisjoint(item.fixturenames)

    items[:] = filter(is_quick, items)


def pytest_collection_finish():
    subprocess.Popen.__init__ = _refuse_process


def _refuse_process(*arguments, **options):
    pytest.fail("this test starts a process: mark it with pytest.mark.processes")
