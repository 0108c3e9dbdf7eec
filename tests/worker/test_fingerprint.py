"""What a rank's fingerprint follows, besides the weights, and what it does not."""

import hashlib

import numpy as np
import pytest

from headway.common.errors import HeadwayError
from headway.common.model.fingerprint import differences, kv_digest
from headway.engine import startup
from headway.engine.settings import Compute
from headway.v1.fingerprint_pb2 import Fingerprint
from tests.support import tiny


def start(folder, **flags):
    compute = Compute(threads=1, kv_blocks=8, device="cpu", **flags)
    return startup.Startup(str(folder), compute)


def changed(before, folder):
    after = start(folder).fingerprint
    return {
        field.name for field, value in after.ListFields() if value != getattr(before, field.name)
    }


@pytest.fixture(scope="module")
def fingerprint(tiny_model):
    return start(tiny_model).fingerprint


def test_it_follows_the_numerics_version(fingerprint, tiny_model, monkeypatch):
    monkeypatch.setattr(startup, "NUMERICS_VERSION", 999)
    cause = differences(fingerprint, start(tiny_model).fingerprint)
    assert cause == f"numerics version {fingerprint.numerics_version} against 999"


def test_of_all_packages_it_follows_only_llguidance(fingerprint, tiny_model, monkeypatch):
    monkeypatch.setattr(startup, "version", lambda package: "0.0")
    monkeypatch.setattr(np, "__version__", "0.0")
    assert changed(fingerprint, tiny_model) == {"llguidance_version"}


def test_dummy_weights_follow_numpy(tiny_model, monkeypatch):
    before = start(tiny_model, load_format="dummy").fingerprint
    monkeypatch.setattr(np, "__version__", "0.0")
    assert start(tiny_model, load_format="dummy").fingerprint != before


def test_stored_blocks_follow_all_of_it_but_what_decides_masks(fingerprint):
    def with_another(name):
        other = Fingerprint.FromString(fingerprint.SerializeToString())
        setattr(other, name, getattr(other, name) * 2)
        return other

    names = Fingerprint.DESCRIPTOR.fields_by_name
    same = {name for name in names if kv_digest(with_another(name)) == kv_digest(fingerprint)}
    assert same == {"tokenizer", "llguidance_version"}


def test_the_digest_of_stored_blocks_is_made_as_the_manual_says():
    fingerprint = Fingerprint(numerics_version=3, kernels="cpu", tokenizer="t")
    text = b'{"kernels": "cpu", "numerics_version": 3}'
    assert kv_digest(fingerprint) == hashlib.sha256(text).digest()


def test_it_follows_what_the_files_mean_and_not_where_they_lie(fingerprint, tmp_path):
    assert changed(fingerprint, tiny.write(tmp_path)) == set()
    reworded = tiny.write(tmp_path, _name_or_path="/elsewhere", rope_theta=10000)
    assert changed(fingerprint, reworded) == set()
    other = tiny.write(tmp_path, rope_scaling={"rope_type": "yarn", "factor": 2})
    assert changed(fingerprint, other) == {"model_config"}
    (tiny.write(tmp_path) / "generation_config.json").write_text('{"eos_token_id": 257}')
    assert changed(fingerprint, tmp_path) == {"tokenizer"}


def test_weights_that_change_while_they_load_are_refused(tmp_path):
    started = start(tiny.write(tmp_path))
    tiny.write(tmp_path, seed=1)
    with pytest.raises(HeadwayError, match="has changed since this worker started"):
        started.load()
