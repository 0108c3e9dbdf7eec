"""A grammar that is slow to check, or whose check fails, affects only its own requests."""

import asyncio
import json
import sys

import pytest
from llguidance import LLMatcher

from headway import RequestError
from headway.router.text.constraints import grammar_check
from headway.router.text.constraints.grammar_check import GrammarChecker
from headway.scheduler.policy.grammars import SMALL_BYTES

pytestmark = pytest.mark.processes

CHEAP = LLMatcher.grammar_from_regex("a+")


def slow(name):
    """Thousands of optional properties take seconds."""
    schema = {"properties": {f"{name}.{index}": {"type": "integer"} for index in range(8000)}}
    return LLMatcher.grammar_from_lark(f"start: %json {json.dumps(schema)}")


def trial(cpu_seconds=10, memory_bytes=512 << 20, waiting=8):
    return grammar_check.Limits(1, cpu_seconds, memory_bytes, waiting)


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


def test_the_check_tells_a_large_grammar_from_an_ordinary_one():
    def size(properties):
        schema = {"properties": {f"p{index}": {"type": "integer"} for index in range(properties)}}
        grammar = LLMatcher.grammar_from_lark(f"start: %json {json.dumps(schema)}")
        return asyncio.run(GrammarChecker().check(grammar))

    assert size(20) <= SMALL_BYTES < size(900)


def test_a_cheap_grammar_overtakes_a_burst_of_slow_ones():
    async def run():
        checker = GrammarChecker()
        burst = [asyncio.create_task(checker.check(slow(index))) for index in range(40)]
        await asyncio.sleep(0)
        await checker.check(CHEAP)
        ended = sum(task.done() for task in burst)
        await cancel(burst)
        return ended

    assert asyncio.run(run()) == 0


def test_one_tenants_burst_leaves_room_for_anothers_grammar():
    async def run():
        checker = GrammarChecker((trial(waiting=4),))
        grammars = [LLMatcher.grammar_from_regex(f"b{index}") for index in range(6)]
        burst = [asyncio.create_task(checker.check(one, tenant="flood")) for one in grammars]
        with pytest.raises(RequestError, match="RESOURCE_EXHAUSTED: 4 constraints"):
            await burst.pop()
        await checker.check(CHEAP, tenant="quiet")
        ended = sum(task.done() for task in burst)
        await cancel(burst)
        return ended

    assert asyncio.run(run()) == 1


def test_the_oldest_waiter_moves_up_however_many_come_after_it():
    queue, served = grammar_check.TrialQueue(trial()), []

    async def wait(number):
        async with queue.turn():
            await asyncio.sleep(0)
            served.append(number)

    async def run():
        await asyncio.gather(*map(wait, range(6)))

    asyncio.run(run())
    assert served == [0, 5, 1, 4, 2, 3]


def test_a_grammar_moves_on_to_a_trial_with_more_time_and_is_refused_after_the_last():
    async def run():
        checker = GrammarChecker((trial(cpu_seconds=0.001), trial(cpu_seconds=0.2)))
        await checker.check(LLMatcher.grammar_from_regex("|".join(map(str, range(20_000)))))
        with pytest.raises(RequestError, match=r"INVALID_ARGUMENT.*takes over 0\.2 s to compile"):
            await checker.check(slow(0))

    asyncio.run(run())


@pytest.mark.parametrize(
    ("gbnf", "cause"),
    [
        ("root ::= x", "the grammar cannot be read: Rule 'x' not found"),
        ("root ::= " + "(" * 2000, "the grammar cannot be read"),
        (
            "".join(f'r{n} ::= r{n + 1} "a"\n' for n in range(9000)) + 'r9000 ::= "a"\nroot ::= r0',
            r"takes over 0\.2 s",
        ),
    ],
    ids=["faulty", "deep", "slow"],
)
def test_gbnf_is_converted_within_the_same_limits(gbnf, cause):
    with pytest.raises(RequestError, match=f"INVALID_ARGUMENT.*{cause}"):
        asyncio.run(GrammarChecker((trial(cpu_seconds=0.2),)).as_lark(gbnf))


def test_a_full_queue_refuses_and_those_that_leave_give_their_places_back():
    async def run():
        checker = GrammarChecker((trial(waiting=1),))
        held = [asyncio.create_task(checker.check(slow(index))) for index in (0, 1)]
        await asyncio.sleep(0)
        with pytest.raises(RequestError, match=r"RESOURCE_EXHAUSTED.*waiting to be checked"):
            await asyncio.create_task(checker.check(CHEAP))
        await cancel(held)
        await checker.check(CHEAP)

    asyncio.run(run())


def test_requests_share_a_check_that_outlives_the_first_of_them():
    async def run():
        checker = GrammarChecker((trial(waiting=0),))
        first, *others = (asyncio.create_task(checker.check(CHEAP)) for _ in range(600))
        await asyncio.sleep(0)
        first.cancel()
        return await asyncio.gather(*others, return_exceptions=True)

    assert [type(size) for size in asyncio.run(run())] == [int] * 599


@pytest.mark.parametrize(
    ("owner", "name", "value", "error"),
    [
        (sys, "executable", "/nowhere/python", "INTERNAL.*could not be checked.*No such file"),
        (sys, "executable", "false", "INTERNAL.*could not be checked.*status 1"),
        (grammar_check, "CHECK_SECONDS", 0, "RESOURCE_EXHAUSTED.*too busy"),
    ],
    ids=["no process", "process fails", "too late"],
)
def test_a_failed_check_is_not_held_against_the_grammar(monkeypatch, owner, name, value, error):
    async def run():
        checker = GrammarChecker()
        with monkeypatch.context() as patch, pytest.raises(RequestError, match=error):
            patch.setattr(owner, name, value)
            await checker.check(CHEAP)
        await checker.check(CHEAP)

    asyncio.run(run())


def test_the_verdict_that_was_used_longest_ago_is_forgotten(monkeypatch):
    checker, tried = GrammarChecker(), []

    async def judge(job, grammar, tenant):
        tried.append(grammar)
        return grammar_check.Verdict()

    async def run():
        for grammar in "abacab":
            await checker.check(grammar)

    monkeypatch.setitem(grammar_check.KEPT_VERDICTS, "compile", 2)
    monkeypatch.setattr(checker, "_judge", judge)
    asyncio.run(run())
    assert tried == [*"abcb"]


def test_a_verdict_is_remembered_only_for_its_own_salt(monkeypatch):
    checker, trials = GrammarChecker(), []
    judge = checker._judge
    monkeypatch.setattr(checker, "_judge", lambda *job: trials.append(job) or judge(*job))

    async def run():
        for salt, count in (("ann", 1), ("ann", 1), ("bob", 2)):
            await checker.check(CHEAP, salt)
            assert len(trials) == count

    asyncio.run(run())
