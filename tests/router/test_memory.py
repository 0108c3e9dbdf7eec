"""The router's memory budget and its count of connections."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway import RequestError
from headway.router.api.connections import GRACE_SECONDS, Connections, connection_limits
from headway.router.memory import SMALL_BYTES, TOO_LARGE, Account, MemoryBudget

LIMIT = 16 * SMALL_BYTES
ACTIONS = ["admit", "upload", "buffer", "buffer", "buffer", "release", "close"]
SIZES = st.sampled_from([1, 100, SMALL_BYTES // 2, SMALL_BYTES, LIMIT // 5, LIMIT // 2, LIMIT])
STEPS = st.tuples(st.integers(0, 11), st.sampled_from(ACTIONS), SIZES)


def main_backlogs(books):
    uploaded = sum(book["held"] for book in books if book["upload"])
    uploads_lead = uploaded > sum(book["backlog"] for book in books if not book["upload"])
    return [book["backlog"] for book in books if book["upload"] == uploads_lead]


@given(st.lists(STEPS, min_size=40, max_size=120))
def test_the_books_balance_and_only_the_largest_backlogs_are_ended(steps):
    budget, accounts, books, ended = MemoryBudget(LIMIT), {}, {}, []
    for name, action, size in steps:
        if name not in books:
            accounts[name] = Account(budget, lambda name=name: ended.append(name))
            books[name] = {"held": 0, "backlog": 0, "upload": False}
        account, own = accounts[name], books[name]
        used, large = budget.used, own["held"] + size > SMALL_BYTES
        possible = own["held"] + size <= LIMIT // 2
        if action in ("admit", "upload"):
            try:
                account.admit(size, upload=action == "upload")
            except RequestError as error:
                refusal = error
            else:
                refusal = None
                own["held"] += size
                own["backlog"] += size * (action == "upload")
                own["upload"] |= action == "upload"
            ceiling = LIMIT * 3 // 4 if large else LIMIT * 7 // 8
            assert name not in ended and not (large and ended)
            if refusal is None:
                assert possible and budget.used <= ceiling
            else:
                assert (refusal.reason == TOO_LARGE) == (not possible)
                assert not possible or budget.used + size > ceiling
                left = main_backlogs([books[other] for other in books.keys() - ended])
                assert large or max(left) <= own["held"] + size
        elif action == "buffer":
            account.buffer(size)
            own["upload"] = False
            own["held"] += size
            own["backlog"] += size
            assert bool(ended) == (not possible or used + size > LIMIT)
        elif action == "release":
            size = min(size, own["backlog"])
            account.release(size)
            own["held"] -= size
            own["backlog"] -= size
            own["upload"] &= own["backlog"] > 0
        else:
            account.close()
            del books[name]

        gone = {victim: books.pop(victim) for victim in ended}
        for victim in ended:
            error = accounts[victim].error  # Only a call that could fit another time may retry.
            assert error.code.name == ("INVALID_ARGUMENT" if error.reason else "RESOURCE_EXHAUSTED")
            rest = [books[other] for other in books.keys() - {name}]
            others = [one["backlog"] for one in rest if one["upload"] == gone[victim]["upload"]]
            assert not possible or gone[victim]["backlog"] >= max(others, default=0)
            accounts[victim].buffer(1)  # What is still on its way changes nothing.
            accounts[victim].release(1)
        ended.clear()
        assert budget.used == sum(book["held"] for book in books.values()) <= LIMIT
        assert {name: accounts[name].backlog for name in books} == {
            name: book["backlog"] for name, book in books.items()
        }
    for account in accounts.values():
        account.close()
    assert (budget.used, budget.accounts) == (0, {})


def test_many_stalled_uploads_do_not_end_a_larger_reply_that_is_being_gathered():
    budget = MemoryBudget(LIMIT)
    reply = Account(budget, lambda: pytest.fail("the reply was ended"))
    reply.buffer(SMALL_BYTES)
    for _ in range(100):
        with suppress(RequestError):
            Account(budget, lambda: None).admit(SMALL_BYTES // 4, upload=True)
    assert budget.used + SMALL_BYTES // 4 > budget.small_ceiling
    for _ in range(3):
        reply.buffer(SMALL_BYTES)
    assert reply.backlog == 4 * SMALL_BYTES


def admitted(budget, tenant, size, weight=1):
    """The accounts of as many calls as get in."""
    accounts = []
    with suppress(RequestError):
        while True:
            account = Account(budget, lambda: None)
            account.belong_to(tenant, weight)
            account.admit(size)
            accounts.append(account)
    return accounts


@pytest.mark.parametrize(("size", "room"), [(SMALL_BYTES // 2, 448), (2 * SMALL_BYTES, 96)])
def test_a_tenant_takes_its_share_from_the_unanswered_calls_of_a_flood(size, room):
    budget = MemoryBudget(16 * LIMIT)
    flood = admitted(budget, "flood", size)
    assert len(flood) == room
    assert not admitted(budget, "", size)  # It has shown no key.
    flood[-1].answered = True
    assert len(admitted(budget, "heavy", size, weight=3)) == room * 3 // 4
    assert not admitted(budget, "flood", size)
    assert [one for one in flood if one.open] == flood[: room // 4 - 1] + flood[-1:]
    assert "(--request-memory-mib), and this tenant had more than its" in flood[-2].error.message


def test_a_stream_that_keeps_up_outlasts_smaller_calls_that_do_not():
    budget = MemoryBudget(LIMIT)
    stream = Account(budget, lambda: pytest.fail("the stream was ended"))
    stream.admit(LIMIT // 4)
    hogs = [Account(budget, lambda: None) for _ in range(100)]
    for hog in hogs:
        hog.buffer(LIMIT // 64)
        stream.buffer(1000)
        stream.release(1000)
    assert sum(hog.open for hog in hogs) == 47


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(["idle", "busy", "gone", "take"]))))
def test_only_the_longest_idle_connection_gives_way_and_only_after_its_grace(steps):
    connections, states = Connections(4), {}
    for tick, (name, action) in enumerate(steps):
        now = tick * GRACE_SECONDS / 2
        if action == "idle":
            connections.set_idle(name, now)
            states[name] = now
        elif action == "busy":
            connections.set_busy(name)
            states[name] = float("inf")
        elif action == "gone":
            connections.remove(name)
            states.pop(name, None)
        else:
            due = [name for name, since in states.items() if since <= now - GRACE_SECONDS]
            taken = connections.take_longest_idle(now)
            assert taken == min(due, key=states.get, default=None)
            states.pop(taken, None)
        assert connections.full == (len(states) >= 4)


@pytest.mark.parametrize("files", [128, 256, 1024, 20_000, 1 << 20])
def test_the_ports_leave_files_for_the_rest(files):
    http, grpc = connection_limits(files)
    http_calls = Connections(http).max_calls
    assert 0 < http_calls < http and 0 < grpc <= files - http - 64
    assert files < 1 << 20 or http_calls == grpc == 16_384
