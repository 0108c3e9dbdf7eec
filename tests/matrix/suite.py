"""The tests of one cell. A subclass gives the `mesh` fixture."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from headway.common.responses import join_responses
from headway.v1.inference_pb2 import GenerateRequest
from tests.matrix.features import CHAT, FEATURES, FREE
from tests.matrix.mesh import BLOCK_SIZE, KV_BLOCKS
from tests.support.chunks import slices_run
from tests.support.cluster import PATIENCE, wait_until


def stream(front, answer, **options):
    return front.client.generate(answer.prompt, timeout=PATIENCE, **answer.options, **options)


def together(front, answers, salt):
    """Sends each request again, all at once, and none shares a prefix with another."""

    def send(name):
        return join_responses(stream(front, answers[name], cache_salt=f"{salt} {name}"))

    with ThreadPoolExecutor(len(answers)) as pool:
        return dict(zip(answers, pool.map(send, answers), strict=True))


def crowd_out(mesh, front, answer):
    """Sends the request again, just ahead of one that fills the pool. That overtakes it at a rank
    that slices, and otherwise lets it draw two tokens."""
    role, drawn = ("prefill", 0) if front is mesh.single else ("decode", 2)
    front.wait_idle()
    held = -(-(answer.response.usage.prompt_tokens + drawn) // BLOCK_SIZE)
    filler = [mesh.checkpoint.ids["x"]] * (KV_BLOCKS - held) * BLOCK_SIZE
    urgent = {"max_tokens": 2, "priority": -1, "timeout": PATIENCE}

    def wait_for_requests(count):
        gauges = ("requests_running", "requests_waiting")
        wait_until(lambda: sum(map(front.total, gauges)) == count, "the requests", pause=0.005)

    with ThreadPoolExecutor(2) as pool, mesh.workers[role].frozen():
        sent = pool.submit(join_responses, stream(front, answer, cache_salt="preempted"))
        wait_for_requests(1)
        compiling = front.total("requests_waiting")
        urgent |= {"regex": "x{9}"} if compiling else {"ignore_eos": True}
        filling = pool.submit(front.client.complete, filler, **urgent)
        wait_for_requests(2)
    assert len(filling.result().token_ids) == 2
    return sent.result()


class Suite:
    @pytest.mark.parametrize("name", FEATURES)
    def test_alone(self, mesh, name):
        assert len(mesh.alone(name).response.token_ids) >= 3

    def test_no_field_of_a_request_is_left_out(self, mesh):
        tried = {field for answer in mesh.every_feature().values() for field in answer.options}
        tried |= {"prompt", "messages"}  # The client picks one by the prompt's type.
        tried |= {"prompt_token_ids", "priority", "cache_salt"}  # In test_preempted.
        assert set(GenerateRequest.DESCRIPTOR.fields_by_name) - tried == {"request_id"}

    def test_without_slices(self, mesh):
        answers, front = mesh.every_feature(), mesh.unsliced()
        for name, response in together(front, answers, "unsliced").items():
            mesh.assert_same(name, response)
        assert slices_run(mesh.workers["prefill"]) >= 2 * len(answers)
        assert slices_run(mesh.workers["decode"]) == 0

    def test_from_the_prefix_cache(self, mesh):
        for name, answer in mesh.every_feature().items():
            mesh.single.client.complete(
                answer.prompt,
                cache_salt=name,
                **answer.options | {"max_tokens": 1, "min_tokens": 0},
            )
            response = join_responses(stream(mesh.single, answer, cache_salt=name))
            mesh.assert_same(name, response)
            whole_blocks = (response.usage.prompt_tokens - 1) // BLOCK_SIZE
            assert whole_blocks > 0
            skips_the_cache = "prompt_logprobs" in answer.options
            expected = 0 if skips_the_cache else whole_blocks * BLOCK_SIZE
            assert response.usage.cached_tokens == expected, name

    def test_preempted(self, mesh):
        """An urgent request takes the rest of the pool, and in its second step needs a block more.
        Grammars compile beside the steps, so the two requests may take a few tries to meet."""
        front = mesh.unsliced()
        for name in mesh.every_feature():
            before = front.total("preemptions_total")
            for _ in range(20):
                mesh.assert_same(name, crowd_out(mesh, front, mesh.alone(name)))
                if front.total("preemptions_total") > before:
                    break
            assert front.total("preemptions_total") > before, name

    def test_preempted_in_the_middle_of_a_chunk(self, mesh):
        """No token has been drawn by then, so only the scores of a prompt can be at stake."""
        answers, before = mesh.every_feature(), mesh.single.total("preemptions_total")
        name = next(name for name, one in answers.items() if "prompt_logprobs" in one.options)
        mesh.assert_same(name, crowd_out(mesh, mesh.single, answers[name]))
        assert mesh.single.total("preemptions_total") == before + 1

    def test_n_over_http(self, mesh):
        body = FREE | {"messages": CHAT, "n": 3, "seed": 7, "logprobs": True}
        expected = [mesh.ask(CHAT, seed=seed, **FREE).response for seed in (7, 8, 9)]
        assert len({tuple(response.token_ids) for response in expected}) == 3
        reply = mesh.single.post("/v1/chat/completions", body).raise_for_status().json()
        assert reply["usage"]["completion_tokens"] == 3 * FREE["max_tokens"]
        for choice, alone in zip(reply["choices"], expected, strict=True):
            assert choice["message"]["content"] == alone.text
            scores = [entry["logprob"] for entry in choice["logprobs"]["content"]]
            close = pytest.approx(scores, rel=0, abs=0 if mesh.cell.exact else 1e-4)
            assert [one.logprob for one in alone.logprobs] == close

    def test_handed_off_in_company(self, mesh):
        answers, front = mesh.every_feature(), mesh.pair()
        counters = ("kv_transfers_total", "kv_transfer_failures_total", "replays_total")
        before = [front.total(name) for name in counters]
        for name, response in together(front, answers, "handed off").items():
            mesh.assert_same(name, response)
        front.wait_idle()
        gains = [front.total(name) - total for name, total in zip(counters, before, strict=True)]
        assert gains == [len(answers), 0, 0]

    def test_replayed_in_company(self, mesh):
        """Each has its first token, and is on its way to a decode rank, which then dies."""
        answers, front = mesh.every_feature(), mesh.pair()
        replays = front.total("replays_total")
        streams = {name: stream(front, answer) for name, answer in answers.items()}
        with mesh.schedulers["decode"].frozen():
            begun = {name: until_a_token(responses) for name, responses in streams.items()}
            mesh.schedulers["decode"].kill()
        for name, responses in streams.items():
            mesh.assert_same(name, join_responses([*begun[name], *responses]))
        assert front.total("replays_total") == replays + len(answers)


def until_a_token(responses):
    parts = [next(responses)]
    while not parts[-1].token_ids:
        parts.append(next(responses))
    return parts
