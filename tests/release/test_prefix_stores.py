"""A store of prefixes outlasts upgrades. It is hit for as long as the numerics version stays."""

import os
import shutil

import pytest

from headway.common.model.versions import NUMERICS_VERSION
from headway.common.steps.block_hash import MIN_SHARED_TOKENS
from tests.numerics.record import HOW
from tests.release import facts, meshes, stored
from tests.support import families
from tests.support.cluster import bits
from tests.support.prefixes import ALWAYS, OPTIONS, fetched

PRESENT = facts.FOLDER / f"numerics-{NUMERICS_VERSION}"
EARLIER = [
    file
    for file in sorted(facts.FOLDER.glob("*/headway-prefixes-*.sqlite"))
    if file.parent != PRESENT
]
# Blocks alone, blocks with a window, and blocks with a recurrent state.
FAMILIES = ("granitemoe", "gpt_oss", "qwen3_5_text")
# Their bits are the same, but not their fingerprints. So the store has entries for each.
MACHINES = ("x86_64", "aarch64")
FLAGS = ("--device", "cpu", "--cpu-isa", "auto", "--ranks", 1, "--threads", 1, "--kv-blocks", 64)


def cached_tokens(front, prompt):
    """Of a request that must give the bits of computing it, as it is under a salt of its own."""
    response = front.client.complete(prompt, **OPTIONS)
    computed = front.client.complete(prompt, **OPTIONS, cache_salt="never stored")
    assert computed.usage.cached_tokens == 0 and bits(response) == bits(computed)
    front.wait_idle()
    return response.usage.cached_tokens


def record(cluster, models, draft):
    for machine in MACHINES:
        env = {"PYTHONPATH": str(facts.FOLDER / "other_machine"), "PRETENDED_MACHINE": machine}
        for model in models:
            front = cluster.serve(model, *FLAGS, "--kv-cache-dir", draft, env=os.environ | env)
            front.wait_ready().client.complete(stored.PROMPT, max_tokens=1)
            front.wait_idle()
            front.service.kill()
    shutil.copytree(draft, PRESENT)


def test_a_store_with_the_recorded_bits_is_hit(cluster, tmp_path):
    models = [families.write(tmp_path / family, family) for family in FAMILIES]
    if os.environ.get("RECORD_BITS") and not PRESENT.exists():
        record(cluster, models, tmp_path / "draft")
    assert PRESENT.exists(), f"this numerics version has no store: {HOW}"
    store = shutil.copytree(PRESENT, tmp_path / "store")
    fronts = [cluster.serve(model, *FLAGS, *ALWAYS, "--kv-cache-dir", store) for model in models]
    for family, front in zip(FAMILIES, fronts, strict=True):
        cached = cached_tokens(front.wait_ready(), stored.PROMPT)
        assert cached == fetched(front, "disk") >= MIN_SHARED_TOKENS, family


@pytest.mark.parametrize("file", EARLIER, ids=lambda file: file.parent.name)
def test_an_earlier_store_keeps_its_entries_misleads_nobody_and_takes_more(file, cluster, tmp_path):
    recorded = stored.prefixes(file)
    assert recorded
    shutil.copy(file, tmp_path)
    assert stored.read_prefixes(tmp_path, [*recorded]) == recorded
    front = meshes.with_store(cluster, tmp_path, *ALWAYS)
    cached_tokens(front, stored.PROMPT)
    assert cached_tokens(front, stored.PROMPT.upper()) == 0
    assert stored.prefixes(tmp_path / file.name).items() > recorded.items()
