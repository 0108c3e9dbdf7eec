"""What any release offered still works, and what users stored with it still opens."""

import pytest

from tests.release import areas, facts, seeded, stored
from tests.release.meshes import Meshes


def each_stored(pattern):
    files = [file for release in facts.releases() for file in sorted(release.glob(pattern))]
    assert files, f"no release has {pattern}"
    return pytest.mark.parametrize("file", files, ids=lambda f: f"{f.parent.name}/{f.name}")


@pytest.fixture(scope="module")
def meshes(shared_cluster):
    return Meshes(shared_cluster)


def assert_kept(area, found):
    assert any(facts.read(release, area) for release in facts.releases()), "nothing is recorded"
    if lost := facts.losses(area, found):
        pytest.fail("\n".join(lost), pytrace=False)


def leaves(value, path=""):
    """Each plain value in some JSON, with its path."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path} (length)", len(value)
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


def assert_whole(file, recorded, found):
    """New fields may have come."""
    now = dict(leaves(found, "runs"))
    lost = [
        f"{file.parent.name}/{file.name}: {path} was {value!r}; now {now.get(path, 'gone')}"
        for path, value in leaves(recorded, "runs")
        if path not in now or now[path] != value
    ]
    if lost:
        pytest.fail("\n".join(lost), pytrace=False)


@pytest.mark.processes
@pytest.mark.parametrize("area", areas.OFFLINE)
def test_the_install_has_lost_nothing(area):
    assert_kept(area, areas.OFFLINE[area]())


@pytest.mark.parametrize("area", areas.SERVED)
def test_the_servers_have_lost_nothing(area, meshes):
    found = areas.SERVED[area](meshes)
    assert_kept(area, found)
    if area == "seeded":  # A case that no release has recorded would check nothing.
        assert not found.keys() - {n for one in facts.releases() for n in facts.read(one, area)}


@pytest.mark.processes
@each_stored("bench-*.json")
def test_stored_results_open_whole(file, tmp_path):
    assert_whole(file, stored.runs(file), stored.read_back(file, tmp_path))


@each_stored("trace.jsonl")
def test_a_stored_trace_gives_the_same_requests(file, meshes, tmp_path):
    def requests(runs):
        fields = ("planned", "prompt_tokens", "max_tokens", "usage_tokens", "error")
        return [
            {"samples": [{field: sample[field] for field in fields} for sample in run["samples"]]}
            for run in runs
        ]

    recorded = stored.runs(file.with_name("bench-trace.json"))
    assert_whole(file, requests(recorded), requests(stored.send_trace(file, tmp_path, meshes)))


@pytest.mark.parametrize("front_end", ["/v1/completions", "/v1/chat/completions", "VllmEngine"])
def test_each_sampling_case_has_a_result_of_its_own(front_end):
    """Otherwise its feature could be ignored, and the recorded result would stay the same."""
    cases = {}
    for release in facts.releases():
        recorded = facts.read(release, "seeded")
        for case in seeded.SAMPLING:
            for result in recorded.get(f"seeded {case}, by {front_end}", ()):
                cases.setdefault(result, set()).add(case)
    assert cases
    assert [same for same in cases.values() if len(same) > 1] == []
