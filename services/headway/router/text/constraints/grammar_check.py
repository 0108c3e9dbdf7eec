"""Tries a grammar in a process of its own: a small schema can overflow the compiler's stack, or
keep it busy for minutes. Only one that has passed reaches a worker. GBNF is converted to Lark in
the same way, since that can take minutes too.

A grammar gets a quick trial, and a full one only if that was not enough. Each has its own queue, so
a cheap grammar never waits for the whole check of a costly one. Each tenant has its own
queues too, and their first grammars take turns.
"""

import asyncio
import hashlib
import json
import re
import signal
import sys
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import cycle
from pathlib import Path
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

from grpc import StatusCode

from headway.common.errors import RequestError, first_line, invalid
from headway.router.text.constraints.grammar_errors import explain
from headway.router.text.constraints.lark import check_size


class Limits(NamedTuple):
    processes: int
    cpu_seconds: float  # For each process, as is the memory.
    memory_bytes: int
    waiting: int  # Of each tenant.


QUICK = Limits(processes=2, cpu_seconds=1, memory_bytes=192 << 20, waiting=1024)
FULL = Limits(processes=1, cpu_seconds=10, memory_bytes=512 << 20, waiting=8)
CHECK_SECONDS = 60  # By the clock, for all of a grammar's waits and trials.
KEPT_VERDICTS = {"compile": 4096, "convert": 32}  # A conversion's is a whole grammar.
PROBE = Path(__file__).with_name("grammar_probe.py")

TOO_LARGE = "it is too deep or too large to compile"

# llguidance's own test for this takes a time that grows with the square of a run of empty lines.
_IS_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start\s*:)", re.MULTILINE)

Job = Literal["compile", "convert"]


class Verdict(NamedTuple):
    fault: str = ""  # Why the grammar cannot be used.
    size: int = 0  # The bytes of memory that a compiled one takes.
    lark: str = ""  # What a converted one became.


class TrialQueue:
    """Waiters are taken from its two ends in turn. A grammar that arrives behind a burst is then
    tried soon, and the oldest still moves up."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._free = limits.processes
        self._waiting: deque[asyncio.Event] = deque()
        self._ends = cycle([self._waiting.pop, self._waiting.popleft])

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        granted = asyncio.Event()
        if self._free:
            self._free -= 1
            granted.set()
        elif (count := len(self._waiting)) < self._limits.waiting:
            self._waiting.append(granted)
        else:
            full = f"{count} constraints as costly as this one are waiting to be checked"
            raise RequestError(StatusCode.RESOURCE_EXHAUSTED, full)
        try:
            await granted.wait()
            yield
        finally:
            if not granted.is_set():
                self._waiting.remove(granted)
            elif self._waiting:
                take = next(self._ends)
                take().set()
            else:
                self._free += 1


class GrammarChecker:
    def __init__(self, trials: tuple[Limits, ...] = (QUICK, FULL)) -> None:
        self._trials = [(limits, asyncio.Semaphore(limits.processes)) for limits in trials]
        self._queues = WeakValueDictionary[tuple[str, Limits], TrialQueue]()  # By tenant and trial.
        self._locks = WeakValueDictionary[bytes, asyncio.Lock]()  # One for each grammar in hand.
        self._verdicts: dict[Job, dict[bytes, Verdict]] = defaultdict(dict)  # The oldest first.

    async def check(self, grammar: str, salt: str = "", tenant: str = "") -> int:
        """The bytes that it takes once compiled. Raises RequestError."""
        return (await self._passed("compile", grammar, salt, tenant)).size

    async def usable(
        self, grammar: str, simpler: Callable[[], str], salt: str = "", tenant: str = ""
    ) -> tuple[str, int]:
        """The grammar, or else the simpler one, with its bytes. Raises RequestError."""
        try:
            return grammar, await self.check(grammar, salt, tenant)
        except RequestError as error:
            if error.code is not StatusCode.INVALID_ARGUMENT:
                raise
        grammar = await asyncio.to_thread(simpler)
        return grammar, await self.check(grammar, salt, tenant)

    async def as_lark(self, grammar: str, salt: str = "", tenant: str = "") -> str:
        """A client's grammar, which is in Lark or in GBNF. Raises RequestError."""
        check_size([grammar])
        if _IS_LARK.search(grammar):
            return grammar
        return (await self._passed("convert", grammar, salt, tenant)).lark

    async def _passed(self, job: Job, grammar: str, salt: str, tenant: str) -> Verdict:
        """Only a fault of the grammar itself is remembered, and not a failure to check it.
        A quick answer shows that somebody sent it, so a verdict is shared as a cached prefix is."""
        key = hashlib.sha256(f"{job} {salt}\n{grammar}".encode()).digest()
        verdicts = self._verdicts[job]
        try:
            # Of the requests with one grammar, the first has it tried. If it leaves, the next does.
            async with asyncio.timeout(CHECK_SECONDS), self._locks.setdefault(key, asyncio.Lock()):
                verdict = verdicts.pop(key, None) or await self._judge(job, grammar, tenant)
                verdicts[key] = verdict
        except TimeoutError:
            late = f"the router is too busy to check the constraint within {CHECK_SECONDS} s"
            raise RequestError(StatusCode.RESOURCE_EXHAUSTED, late) from None
        except RequestError:
            raise
        except Exception as error:  # Such as a process that cannot be started.
            raise _failed(first_line(error)) from error
        if len(verdicts) > KEPT_VERDICTS[job]:
            del verdicts[next(iter(verdicts))]
        if verdict.fault:
            raise invalid(f"the constraint cannot be used: {verdict.fault}")
        return verdict

    async def _judge(self, job: Job, grammar: str, tenant: str) -> Verdict:
        for limits, processes in self._trials:
            queue = self._queues.setdefault((tenant, limits), TrialQueue(limits))
            async with queue.turn(), processes:
                status, printed, complaint = await _probe(job, grammar, limits)
            if status == -signal.SIGPROF:
                cause = f"it takes over {limits.cpu_seconds:g} s to compile"
            elif status == -signal.SIGABRT:  # Out of memory.
                cause = TOO_LARGE
            elif status == -signal.SIGSEGV:  # Out of stack, which is the same in every trial.
                return Verdict(TOO_LARGE)
            elif status or not printed:
                last_line = complaint.strip().rpartition("\n")[2]
                raise _failed(last_line or f"its process ended with status {status}")
            elif (verdict := Verdict(**json.loads(printed))).fault and job == "compile":
                return Verdict(await asyncio.to_thread(explain, verdict.fault, grammar))
            else:
                return verdict
        return Verdict(cause)


def _failed(cause: str) -> RequestError:
    return RequestError(StatusCode.INTERNAL, f"the constraint could not be checked: {cause[:200]}")


async def _probe(job: Job, grammar: str, limits: Limits) -> tuple[int, str, str]:
    """The exit status, standard output and standard error of one trial."""
    pipe = asyncio.subprocess.PIPE
    arguments = (job, str(limits.cpu_seconds), str(limits.memory_bytes))
    command = (sys.executable, "-P", PROBE, *arguments)
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe)
    try:
        printed, complaint = await process.communicate(grammar.encode())
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        status = await process.wait()  # Its memory is free before the next process starts.
    return status, printed.decode(errors="replace"), complaint.decode(errors="replace")
