"""Which calls have room, over scripted ranks."""

import asyncio
import random

import pytest

from headway import RequestError
from headway.router.ranks.admission import check_room
from headway.v1.scheduler_pb2 import ServeResponse, Submission
from tests.router.requests.test_attempts import Ranks, run, run_impatiently, settle


def check(ranks, n, length=1):
    check_room(ranks.mesh, [Submission(prompt_token_ids=[1] * length)], n, "")


def fill(ranks, index, waiting):
    link = ranks.mesh.links[str(index)]
    response = ServeResponse(status=link.status)
    response.status.load.requests_waiting = waiting
    link.update(response)


@pytest.mark.parametrize("routing", ["cheapest", "round-robin"])
def test_calls_are_accepted_while_they_fit_and_no_queue_overflows(routing):
    async def flood(rng):
        roles = rng.choices(["mixed", "prefill"], k=rng.randint(1, 3)) + ["decode"] * rng.randint(
            0, 1
        )
        ranks = Ranks(*roles)
        ranks.routing.balancer._round_robin = routing == "round-robin"
        await ranks.form()
        room, tasks = 0, []
        for index, role in enumerate(roles):
            fill(ranks, index, waiting := rng.randrange(99))
            room += (99 - waiting) * (role != "decode")
        for n in rng.choices([1, 2, 7, 30], k=30):
            if n > room:
                with pytest.raises(RequestError, match=r"RESOURCE_EXHAUSTED.*full.*--max-queue"):
                    check(ranks, n)
                continue
            check(ranks, n)
            room -= n
            tasks += [asyncio.create_task(ranks.attempts(1).outputs()) for _ in range(n)]
            await settle()
        assert sum(map(len, ranks.sent)) == len(tasks)
        assert all(link.requests <= 99 for link in ranks.mesh.ready)

    for seed in range(5):
        run_impatiently(flood(random.Random(seed)))


@run
async def test_only_the_queues_that_could_take_a_call_count():
    ranks = Ranks("prefill", "prefill", "decode")
    await ranks.form()
    ranks.say(1, context=10)
    check(ranks, 128)
    with pytest.raises(RequestError, match=r"INVALID_ARGUMENT.*128 completions.*only 99 places"):
        check(ranks, 128, length=50)
    fill(ranks, 2, 99)
    with pytest.raises(RequestError, match=r"RESOURCE_EXHAUSTED.*every decode rank"):
        check(ranks, 1)


@run
async def test_a_call_that_fits_once_a_rank_is_back_is_told_to_retry():
    ranks = Ranks("mixed", "mixed")
    await ranks.form()
    ranks.say(1, ready=False)
    with pytest.raises(RequestError, match=r"RESOURCE_EXHAUSTED.*needs 128 places, and 99 are"):
        check(ranks, 128)


@run
async def test_held_requests_keep_their_places_and_no_scheduler_may_refuse_them():
    ranks = Ranks("mixed")
    await ranks.form()
    await ranks.fall()
    tasks = [await ranks.start(1) for _ in range(90)]
    check(ranks, 9)
    with pytest.raises(RequestError, match="RESOURCE_EXHAUSTED: 90 requests are waiting for a"):
        check(ranks, 10)
    await ranks.form()
    assert [one.routing.accepted for one in ranks.sent[0].values()] == [True] * len(tasks)
