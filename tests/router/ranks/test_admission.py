"""Which calls have room, over scripted ranks."""

import asyncio
import random

import pytest

from headway import RequestError
from headway.router.ranks.admission import make_room
from headway.v1.scheduler_pb2 import ServeResponse, Submission
from tests.router.requests.test_attempts import Ranks, run, run_impatiently, settle


def check(ranks, n, length=1, **fields):
    make_room(ranks.mesh, [Submission(prompt_token_ids=[1] * length, **fields)], n, "")


def fill(ranks, index, waiting):
    link = ranks.mesh.links[str(index)]
    response = ServeResponse(status=link.status)
    response.status.load.requests_waiting = waiting
    response.status.load.tenants[""].requests = waiting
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


@run
async def test_a_tenant_under_its_share_has_room_in_queues_that_another_has_filled():
    ranks = Ranks("prefill", "prefill", "decode")
    await ranks.form()
    for index in range(3):
        fill(ranks, index, 99)
    check(ranks, 66, tenant="light", weight=0.5)
    with pytest.raises(RequestError, match=r"RESOURCE_EXHAUSTED.*needs 67 places"):
        check(ranks, 67, tenant="light", weight=0.5)
    tasks = [await ranks.start(1, tenant="light", weight=0.5) for _ in range(66)]
    assert [len(sent) for sent in ranks.sent] == [len(tasks) // 2] * 2 + [0]
    with pytest.raises(RequestError, match=r"RESOURCE_EXHAUSTED.*rank 0 of group .* is full"):
        check(ranks, 1, tenant="light", weight=0.5)


@run
async def test_a_held_flood_gives_up_its_newest_places_but_none_that_was_promised():
    ranks = Ranks("mixed")
    await ranks.form()
    tasks = [await ranks.start(1, tenant="flood")]  # It is to be replayed.
    await ranks.fall(in_flight=False)
    tasks += [await ranks.start(1, tenant="flood") for _ in range(3)]
    tasks += [await ranks.start(1, tenant="flood", routing={"accepted": True}) for _ in range(95)]
    for tenant, n in (("flood", 1), ("quiet", 51)):
        with pytest.raises(RequestError, match="99 requests are waiting for a rank already"):
            check(ranks, n, tenant=tenant)

    def displaced():
        return [index for index, account in enumerate(ranks.accounts) if account.error]

    check(ranks, 2, tenant="quiet")
    assert displaced() == [2, 3] and ranks.mesh.held.shares.total == 97
    assert "for a rank, and this tenant had more than its share" in ranks.accounts[2].error.message
    check(ranks, 50, tenant="quiet")
    assert displaced() == [1, 2, 3]


@run
async def test_what_a_rank_has_yet_to_see_and_what_is_held_count_as_their_tenants():
    ranks = Ranks("mixed")
    await ranks.form()
    tasks = [await ranks.start(1, tenant="flood") for _ in range(90)]
    ranks.say(0, read=0)
    for _ in range(99 - len(tasks)):
        ranks.mesh.held.place(Submission(tenant="flood"))
    with pytest.raises(RequestError, match="needs 1 places, and 0 are free"):
        check(ranks, 1, tenant="flood")
    check(ranks, 50, tenant="quiet")
