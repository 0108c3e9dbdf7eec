"""A changed result gets past the record only with a new version."""

import pytest

from tests.numerics import record


@pytest.fixture(autouse=True)
def recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "FOLDER", tmp_path)
    monkeypatch.setenv("RECORD_BITS", "1")
    record.check("cpu", 2, {"a": "1"})


@pytest.mark.parametrize("recording", ["", "1"])
@pytest.mark.parametrize(("version", "found"), [(2, {"a": "2"}), (2, {"b": "1"}), (1, {"a": "1"})])
def test_a_changed_or_lost_result_and_a_lower_version_fail(monkeypatch, recording, version, found):
    monkeypatch.setenv("RECORD_BITS", recording)
    with pytest.raises(pytest.fail.Exception, match=r"have changed|may only rise"):
        record.check("cpu", version, found)
    assert record.read("cpu") == {"version": 2, "results": {"a": "1"}}


@pytest.mark.parametrize(("version", "found"), [(3, {"a": "2"}), (2, {"a": "1", "b": "1"})])
def test_a_new_version_or_case_fails_until_it_is_recorded(monkeypatch, version, found):
    with monkeypatch.context() as patch:
        patch.delenv("RECORD_BITS")
        with pytest.raises(pytest.fail.Exception, match="a new version or new cases"):
            record.check("cpu", version, found)
    record.check("cpu", version, found)
    assert record.read("cpu") == {"version": version, "results": found}
