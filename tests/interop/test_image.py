"""The CPU image that `make test-image` has built, with the manifests' own commands."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.manifests import program
from tests.support.pods import serve_and_check

pytestmark = pytest.mark.image

IMAGE = "localhost/headway-test"


def buildah(*arguments):
    return subprocess.check_output([program("buildah"), *arguments], text=True, timeout=300).strip()


@pytest.fixture
def new_container():
    """Gives the start of a command line that runs in a new container, as the image's user."""
    names = []

    def new(*flags):
        names.append(buildah("from", "--pull-never", IMAGE))
        return ["run", "--isolation", "chroot", *flags, names[-1], "--"]

    yield new
    buildah("rm", *names)


@pytest.fixture
def model(tiny_model):
    """A copy that the image's user can read."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        for path in tiny_model.iterdir():
            shutil.copyfile(path, Path(folder, path.name))
        yield folder


def test_it_has_an_installed_wheel_and_no_compiler_or_source(new_container):
    run = new_container()
    assert buildah(*run, "id", "-u") == "10001"
    assert buildah(*run, "sh", "-c", "command -v cc c++ gcc g++ make || true") == ""
    assert buildah(*run, "ls", "-A", "/opt/headway") == ".venv"
    assert "/site-packages/" in buildah(
        *run, "python", "-c", "import headway as h; print(h.__file__)"
    )
    assert buildah(*run, "headway", "doctor").endswith("All is well.")


def test_it_does_not_serve_without_a_key(new_container):
    command = [program("buildah"), *new_container(), "headway", "serve", "--host", "0.0.0.0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode and "--no-api-key" in done.stderr


@pytest.mark.parametrize("overlay", ["cpu", "cpu-host"])
def test_the_manifests_commands_serve_from_it(new_container, cluster, model, reference, overlay):
    def launch(name, command, env):
        flags = [f"--env={key}={value}" for key, value in env.items()]
        run = new_container(*flags, f"--volume={model}:{model}:ro")
        return cluster.run(name, program("buildah"), *run, *command)

    serve_and_check(overlay, model, reference, launch, Path(model))
