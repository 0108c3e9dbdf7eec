"""Records the installed commit as a release: `python -m tests.release.record`."""

import contextlib
import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.release import areas, facts, routes, stored
from tests.release.commands import CHECKOUT
from tests.release.meshes import Meshes
from tests.support.cluster import Cluster


def main():
    if _git("status", "--porcelain", "--untracked-files=no"):
        sys.exit("A release is a commit: commit or undo the changes first.")
    release = facts.FOLDER / _git("rev-parse", "--short=7", "HEAD")
    if release.exists():
        sys.exit(f"{release.name} is already recorded.")
    with tempfile.TemporaryDirectory() as logs, tempfile.TemporaryDirectory() as draft:
        _record_protos(Path(draft))
        # A cluster prints its logs as it ends, for pytest.
        with contextlib.redirect_stdout(io.StringIO()), Cluster(Path(logs)) as cluster:
            meshes = Meshes(cluster)
            found = {area: observe() for area, observe in areas.OFFLINE.items()}
            found |= {area: observe(meshes) for area, observe in areas.SERVED.items()}
            stored.store(Path(draft), meshes)
            stored.store_prefixes(Path(draft), cluster)
        _check(found)
        _record_facts(Path(draft), found)
        (Path(draft) / "commit.txt").write_text(_git("rev-parse", "HEAD") + "\n")
        release.mkdir()
        for path in Path(draft).iterdir():
            shutil.copy(path, release)
    print(f"Recorded {release.relative_to(facts.FOLDER.parents[1])}. Commit that folder.")


def _check(found):
    if lost := [line for area in found for line in facts.losses(area, found[area])]:
        sys.exit("\n".join(["This commit breaks an earlier release:", *lost]))
    if uncalled := routes.uncalled(found["routes"]):
        sys.exit(f"Add a call to CALLS in tests/release/routes.py for: {', '.join(uncalled)}")


def _record_facts(draft, found):
    for area, added in found.items():
        for release in facts.releases():
            added = facts.missing(added, facts.read(release, area))
        if added:
            facts.write(draft, area, added)


def _record_protos(draft):
    """The public services, with the types that they use. The other protos may change freely."""
    buf = Path(sys.executable).with_name("buf")
    command = [buf, "build", "--exclude-source-info", "--output", "-#format=binpb"]
    command += ["--type", "headway.v1.Inference", "--type", "headway.v1.Tokenizer"]
    image = subprocess.check_output(command, cwd=CHECKOUT)
    if image not in [path.read_bytes() for path in facts.FOLDER.glob("*/protos.binpb")]:
        (draft / "protos.binpb").write_bytes(image)


def _git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=CHECKOUT, text=True).strip()


if __name__ == "__main__":
    main()
