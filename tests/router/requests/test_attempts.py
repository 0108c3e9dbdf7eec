"""Attempts over scripted ranks: the real links and mesh, with no network behind them."""

import asyncio
import itertools
import selectors

import pytest

from headway import RequestError
from headway.common.network.protocol import PROTOCOL_VERSION
from headway.common.service.tracing import Span
from headway.router.memory import MESSAGE_BYTES, Account, MemoryBudget
from headway.router.metrics import RequestMetrics
from headway.router.ranks.balancer import Balancer
from headway.router.ranks.discovery import GATHER_SECONDS, Mesh
from headway.router.ranks.link import RankLink
from headway.router.ranks.metrics import RankCollector
from headway.router.requests.attempts import MAX_LOSSES, Attempts, RoutingState
from headway.router.requests.quarantine import MAX_STRIKES, QUARANTINE_STRIKES
from headway.v1.inference_pb2 import GenerateResponse
from headway.v1.scheduler_pb2 import Output, ServeResponse, Submission

UNAVAILABLE = 14
WAITING = "headway_requests_waiting"


class Ranks:
    """One group. `sent` has what each rank has been sent and has not answered."""

    def __init__(self, *roles, hold_seconds=60):
        self.mesh, self.roles, self.epoch = Mesh("", None), roles, 0
        self.routing = RoutingState(self.mesh, Balancer(), RequestMetrics(), hold_seconds)
        self.mesh._found["ranks"] = [str(index) for index in range(len(roles))]
        self.sent = [{} for _ in roles]
        self.accounts = []
        self.ids, self._new_ids = {}, itertools.count(1)
        for address, sent in zip(self.mesh._found["ranks"], self.sent, strict=True):
            link = self.mesh.links[address] = RankLink(address, "", self.mesh._changed)
            link._send = lambda r, sent=sent: sent.update(
                {r.submit.id: r.submit} if r.submit.id else {}
            )

    def say(self, index, *outputs, ready=True, context=99, read=2**63, **fields):
        worker = {"capacity": {"kv_blocks": 99}, "fingerprint": {"block_size": 9}} | self.ids
        info = {"role": self.roles[index], "max_model_len": context, "max_queue": 99}
        status = {
            "cause": "" if ready else "it is away",
            "info": info | {"worker": worker},
            "membership": {"epoch": self.epoch},
        }
        fields = {"protocol_version": PROTOCOL_VERSION, "last_submission": read} | fields
        response = ServeResponse(status=status, outputs=outputs, **fields)
        self.mesh.links[str(index)]._on_response(response)

    async def form(self):
        self.epoch += 1
        for index in range(len(self.roles)):
            self.say(index)
            await settle()
        await asyncio.sleep(1.5 * GATHER_SECONDS)
        await settle()

    async def fall(self, in_flight=True):
        for index, sent in enumerate(self.sent):
            failed = [
                Output(id=id, failure={"code": UNAVAILABLE, "in_flight": in_flight}) for id in sent
            ]
            sent.clear()
            self.say(index, *failed, ready=False)
            await settle()

    async def lose_stream(self, dead):
        """That of the first rank, which then comes back with these processes replaced."""
        self.mesh.links["0"]._on_end("cut")
        self.sent[0].clear()
        await settle()
        self.ids |= {"id": next(self._new_ids)} if "worker" in dead else {}
        await self.form()

    def attempts(self, *prompt, max_tokens=5, **fields):
        submission = Submission(prompt_token_ids=prompt, max_tokens=max_tokens, **fields)
        account = Account(MemoryBudget(1 << 20), on_end=lambda: None)
        self.accounts.append(account)
        return Attempts(self.routing, submission, Span(""), account)

    async def start(self, *prompt, **fields):
        task = asyncio.create_task(self.attempts(*prompt, **fields).outputs())
        await settle()
        return task

    async def run(self):
        """A prompt that starts with 0 brings the group down. Otherwise everyone gets a token."""
        [sent] = self.sent
        if any(submission.prompt_token_ids[0] == 0 for submission in sent.values()):
            await self.fall()
            await self.form()
        else:
            self.say(0, *(Output(id=id, token_id=1) for id in sent))
            sent.clear()
            await settle()


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


class Impatient(selectors.DefaultSelector):
    """Moves the loop's clock on, where it would wait for a timer."""

    now = 0.0

    def select(self, timeout):
        assert timeout is not None, "nothing is left to happen"
        self.now += timeout
        return super().select(0)


def run_impatiently(work):
    selector = Impatient()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(work)


def run(test):
    return lambda: run_impatiently(test())


@run
async def test_held_requests_spread_over_a_group_that_comes_back_and_count_one_replay():
    ranks = Ranks("mixed", "mixed", "mixed")
    await ranks.form()
    tasks = [await ranks.start(index) for index in range(12)]
    await ranks.fall()
    await ranks.form()
    assert list(map(len, ranks.sent)) == [4, 4, 4]
    assert ranks.routing.metrics.registry.get_sample_value("headway_replays_total") == len(tasks)


@run
async def test_a_batch_mate_outlives_a_second_culprit_that_joins_its_quarantine():
    ranks = Ranks("mixed")
    await ranks.form()
    innocent, first = await ranks.start(1), await ranks.start(0, 1)
    for _ in range(QUARANTINE_STRIKES):
        await ranks.run()
    first.cancel()
    second = await ranks.start(0, 2)
    while not second.done():
        await ranks.run()
    assert await innocent
    with pytest.raises(RequestError, match=r"ABORTED.*may be the cause"):
        await second
    with pytest.raises(RequestError, match="ABORTED: the same prompt"):
        await ranks.attempts(0, 2).outputs()


@run
async def test_suspects_are_held_side_by_side_and_not_in_turn():
    ranks = Ranks("mixed")
    await ranks.form()
    tasks = [await ranks.start(index + 1) for index in range(8)]
    await ranks.fall()
    await ranks.form()
    await ranks.fall()
    assert ranks.mesh.held.shares.total == len(tasks)


@run
async def test_a_request_that_only_ever_loses_its_rank_ends():
    ranks = Ranks("mixed")
    await ranks.form()
    task = await ranks.start(1)
    for _ in range(MAX_LOSSES):
        assert not task.done()
        await ranks.fall(in_flight=False)
        await ranks.form()
    with pytest.raises(RequestError, match=r"UNAVAILABLE.*no progress"):
        await task


@run
async def test_with_no_decode_rank_left_the_prefill_rank_goes_on_without_the_lease():
    ranks = Ranks("prefill", "decode")
    await ranks.form()
    attempts = ranks.attempts(1, 2)
    first = asyncio.create_task(attempts.outputs())
    await settle()
    assert ranks.sent[0].pop(1).routing.hand_off
    ranks.say(1, ready=False)
    ranks.say(0, Output(id=1, token_id=7, lease={"key": b"key"}))
    attempts.advance(GenerateResponse(token_ids=[(await first).popleft().token_id]))
    [again] = ranks.sent[0].values()
    assert again.resumed.output_token_ids == [7]
    assert not again.routing.hand_off and not again.routing.HasField("lease")
    assert list(ranks.mesh.links["0"].attempts) == [again.id]


@run
async def test_outputs_that_wait_are_charged_until_the_client_has_caught_up_or_left():
    ranks = Ranks("mixed")
    await ranks.form()
    attempts = ranks.attempts(1)
    account = attempts._account
    for waiting in (1, 4, 4):
        outputs = asyncio.create_task(attempts.outputs())
        await settle()
        assert account.backlog == 0
        ranks.say(0, *[Output(id=1, token_id=7)] * waiting)
        assert account.backlog // MESSAGE_BYTES == waiting - 1
        (await outputs).clear()
    attempts.close()
    assert account.backlog == 0


async def suspects(ranks, requests):
    """Harmless requests that have been in enough broken steps for the quarantine."""
    tasks = [await ranks.start(1, **fields) for fields in requests]
    for _ in range(QUARANTINE_STRIKES):
        await ranks.fall()
        await ranks.form()
    return tasks


@run
async def test_requests_in_quarantine_count_as_waiting():
    ranks = Ranks("mixed")
    await ranks.form()
    tasks = await suspects(ranks, [{}] * 8)
    [waiting] = [m for m in RankCollector(ranks.mesh).collect() if m.name == WAITING]
    assert (len(ranks.sent[0]), waiting.samples[0].value) == (1, len(tasks) - 1)
    for _ in tasks:
        await ranks.run()
    assert all(task.result() for task in tasks) and not ranks.mesh.held.shares.total


@run
async def test_tenants_take_turns_in_quarantine():
    ranks = Ranks("mixed")
    await ranks.form()
    order = ""
    for _ in await suspects(ranks, [{"tenant": name} for name in "aaaaaabb"]):
        [running] = ranks.sent[0].values()
        order += running.tenant
        await ranks.run()
    assert order == "ababaaaa"


@pytest.mark.parametrize("scope", ["tenant", "cache_salt"])
def test_a_ban_stays_within_its_scope(scope):
    async def earn_a_ban():
        ranks = Ranks("mixed")
        await ranks.form()
        poison = await ranks.start(0, **{scope: "ann"})
        for _ in range(MAX_STRIKES):
            await ranks.run()
        with pytest.raises(RequestError, match="may be the cause"):
            await poison
        with pytest.raises(RequestError, match="the same prompt"):
            await ranks.attempts(0, **{scope: "ann"}).outputs()
        other = await ranks.start(0, **{scope: "bob"})
        assert len(ranks.sent[0]) == 1 and not other.done()

    run_impatiently(earn_a_ban())


@pytest.mark.parametrize(
    ("state", "dead", "is_stopped"),
    [
        ("unread", [], False),
        ("unread", ["scheduler"], False),
        ("queued", ["scheduler", "worker"], False),
        ("prefilling", ["scheduler"], False),
        ("prefilling", ["scheduler", "worker"], True),
    ],
)
def test_a_lost_stream_blames_only_a_request_that_a_dead_process_was_at_work_on(
    state, dead, is_stopped
):
    async def lose_streams():
        ranks = Ranks("mixed")
        await ranks.lose_stream(["scheduler", "worker"])
        task = await ranks.start(1)
        for _ in range(MAX_STRIKES):
            [id] = ranks.sent[0]
            ranks.say(0, read=id - (state == "unread"), prefilling=[id] * (state == "prefilling"))
            await ranks.lose_stream(dead)
        if is_stopped:
            with pytest.raises(RequestError, match=r"ABORTED.*may be the cause"):
                task.result()
        else:
            await ranks.run()
            assert task.result()

    run_impatiently(lose_streams())


@run
async def test_a_culprit_that_gets_no_strike_ends_alone():
    ranks = Ranks("mixed")
    await ranks.form()
    culprit, mate = await ranks.start(0), await ranks.start(1)
    while not mate.done():
        if any(one.prompt_token_ids == [0] for one in ranks.sent[0].values()):
            await ranks.lose_stream(["scheduler"])
        else:
            await ranks.run()
    assert mate.result()
    with pytest.raises(RequestError, match=r"UNAVAILABLE.*no progress"):
        culprit.result()


@run
async def test_without_max_tokens_a_replay_goes_on_in_a_smaller_context():
    ranks = Ranks("mixed")
    await ranks.form()
    attempts = ranks.attempts(1, 2, max_tokens=0)
    task = asyncio.create_task(attempts.outputs())
    await settle()
    assert ranks.sent[0][1].max_tokens == 97
    await ranks.fall()
    ranks.epoch += 1
    ranks.say(0, context=90)
    await asyncio.sleep(1.5 * GATHER_SECONDS)
    await settle()
    assert [submission.max_tokens for submission in ranks.sent[0].values()] == [88]
    task.cancel()


@run
async def test_a_rank_of_another_protocol_version_gets_nothing_and_is_reported_by_name():
    ranks = Ranks("mixed", "mixed")
    ranks.say(0, protocol_version=PROTOCOL_VERSION + 1)
    assert f"scheduler at 0: it has protocol version {PROTOCOL_VERSION + 1}," in ranks.mesh.cause
    ranks.say(1)
    tasks = [await ranks.start(1) for _ in range(3)]
    assert [len(sent) for sent in ranks.sent] == [0, len(tasks)]
