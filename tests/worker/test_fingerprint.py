"""What a rank's fingerprint follows, besides the weights, and what it does not."""

import shutil

import pytest

from headway.common import code_digest
from headway.common.errors import HeadwayError
from headway.common.model.fingerprint import differences
from headway.engine.settings import Compute
from headway.router import system_fingerprint
from headway.worker import startup
from headway.worker.metrics import WorkerMetrics
from headway.worker.settings import WorkerPlace
from headway.worker.watchdog import Watchdog
from tests.support import tiny


def start(folder):
    compute = Compute(threads=1, kv_blocks=8, device="cpu")
    return startup.Startup(str(folder), 0, ["127.0.0.1:1"], compute)


def changed(before, folder):
    after = start(folder).info.fingerprint
    return {
        field.name for field, value in after.ListFields() if value != getattr(before, field.name)
    }


@pytest.fixture(scope="module")
def fingerprint(tiny_model):
    return start(tiny_model).info.fingerprint


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of Headway's sources, which the digest reads in place of the real ones."""
    ignored = shutil.ignore_patterns("__pycache__", "v1")
    copy = shutil.copytree(code_digest.PACKAGE, tmp_path / "headway", ignore=ignored)
    monkeypatch.setattr(code_digest, "PACKAGE", copy)
    return copy


def append(package, pattern, text):
    [path] = package.glob(pattern)
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize("module", ["families/granite", "draws", "sampler", "model_files"])
def test_it_follows_code_that_decides_bits(fingerprint, package, tiny_model, module):
    assert changed(fingerprint, tiny_model) == set()  # Which leaves a record of the digest.
    append(package, f"**/{module}.py", "SCALE = 2\n")
    assert changed(fingerprint, tiny_model) == {"code"}


def test_it_ignores_comments_docstrings_plumbing_and_moves(fingerprint, package, tiny_model):
    append(package, "**/rope.py", '\n\n# A comment.\n"""A docstring."""\n')
    append(package, "**/logs.py", "SCALE = 2\n")
    append(package, "worker/**/metrics.py", "SCALE = 2\n")
    [old] = package.glob("**/sampler.py")
    (old.parent / "moved").mkdir()
    (old.parent / "moved/__init__.py").write_text('"""A new folder."""\n')
    new = old.rename(old.parent / "moved" / old.name)
    before, after = (".".join(p.relative_to(package).with_suffix("").parts) for p in (old, new))
    for path in package.rglob("*.py"):
        path.write_text(path.read_text().replace(f"headway.{before} ", f"headway.{after} "))
    assert changed(fingerprint, tiny_model) == set()


def test_every_module_that_is_left_out_exists():
    listed = code_digest.COMMON_PLUMBING | startup.PLUMBING | system_fingerprint.PLUMBING
    assert not listed - {path.stem for path in code_digest.PACKAGE.rglob("*.py")}


@pytest.mark.parametrize("library", ["numpy", "llguidance"])
def test_it_follows_libraries(fingerprint, tiny_model, monkeypatch, library):
    real = code_digest.version
    monkeypatch.setattr(code_digest, "version", lambda n: "0.0" if n == library else real(n))
    cause = differences(fingerprint, start(tiny_model).info.fingerprint)
    assert f"{library} {real(library)}" in cause
    assert f"{library} 0.0" in cause
    assert "--revision" not in cause


def test_it_follows_what_the_files_mean_and_not_where_they_lie(fingerprint, tmp_path):
    assert changed(fingerprint, tiny.write(tmp_path)) == set()
    reworded = tiny.write(tmp_path, _name_or_path="/elsewhere", rope_theta=10000)
    assert changed(fingerprint, reworded) == {"model_config"}
    other = tiny.write(tmp_path, rope_scaling={"rope_type": "yarn", "factor": 2})
    assert changed(fingerprint, other) == {"model_config", "model_spec"}
    (tiny.write(tmp_path) / "generation_config.json").write_text('{"eos_token_id": 257}')
    assert changed(fingerprint, tmp_path) == {"tokenizer"}


def test_weights_that_change_while_they_load_are_refused(tmp_path):
    started = start(tiny.write(tmp_path))
    tiny.write(tmp_path, seed=1)
    with pytest.raises(HeadwayError, match="has changed since this worker started"):
        started.load(lambda: None, WorkerMetrics(WorkerPlace()), Watchdog(60, print), None, print)
