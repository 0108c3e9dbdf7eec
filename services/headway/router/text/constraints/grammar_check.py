"""Tries a grammar in a process of its own: a small schema can overflow the compiler's stack, or
keep it busy for minutes. Only one that has passed reaches a worker. GBNF is converted to Lark in
the same way, since that can take minutes too.

Each grammar starts in a tier that allows little time and memory, and moves to the next tier if it
needs more. So a cheap grammar never waits for the whole check of a costly one.
"""

import asyncio
import hashlib
import json
import re
import signal
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from grpc import StatusCode

from headway.common.errors import RequestError, first_line, invalid
from headway.router.text.constraints.grammar_errors import explain
from headway.router.text.constraints.lark import check_size


@dataclass(frozen=True)
class Limits:
    processes: int
    cpu_seconds: float  # For each process, as is the memory.
    memory_bytes: int
    waiting: int


TIERS = (  # 896 MiB in all.
    Limits(processes=2, cpu_seconds=0.1, memory_bytes=96 << 20, waiting=1024),
    Limits(processes=1, cpu_seconds=1, memory_bytes=192 << 20, waiting=64),
    Limits(processes=1, cpu_seconds=10, memory_bytes=512 << 20, waiting=8),
)
CHECK_SECONDS = 60  # By the clock, for all of a grammar's waits and tries.
MAX_VERDICTS = 4096
MAX_CONVERSIONS = 32  # These verdicts are whole grammars.
PROBE = Path(__file__).with_name("grammar_probe.py")

TOO_LARGE = "it is too deep or too large to compile"

# llguidance's own test for this takes a time that grows with the square of a run of empty lines.
_IS_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start\s*:)", re.MULTILINE)

Job = Literal["compile", "convert"]


class Verdict(NamedTuple):
    fault: str = ""  # Why the grammar cannot be used.
    size: int = 0  # The bytes of memory that a compiled one takes.
    lark: str = ""  # What a converted one became.


class Tier:
    """Waiters are taken from the two ends of the queue in turn. A grammar that arrives behind a
    burst is then tried soon, and the oldest still moves up."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._free = limits.processes
        self._waiting: deque[asyncio.Event] = deque()
        self._newest_next = False

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        granted = asyncio.Event()
        if self._free:
            self._free -= 1
            granted.set()
        elif len(self._waiting) < self.limits.waiting:
            self._waiting.append(granted)
        else:
            full = (
                f"{len(self._waiting)} constraints as costly as this one are waiting to be checked"
            )
            raise RequestError(StatusCode.RESOURCE_EXHAUSTED, full)
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._pass_on()
            else:
                self._waiting.remove(granted)

    def _pass_on(self) -> None:
        if not self._waiting:
            self._free += 1
            return
        self._newest_next = not self._newest_next
        granted = self._waiting.pop() if self._newest_next else self._waiting.popleft()
        granted.set()


@dataclass
class _Check:
    task: asyncio.Task[Verdict]
    requests: int = 0


class GrammarChecker:
    def __init__(self, tiers: tuple[Limits, ...] = TIERS) -> None:
        self._tiers = [Tier(limits) for limits in tiers]
        self._checks: dict[bytes, _Check] = {}
        self._verdicts: dict[Job, OrderedDict[bytes, Verdict]] = defaultdict(OrderedDict)

    async def check(self, grammar: str, salt: str = "") -> int:
        """The bytes that it takes once compiled. Raises RequestError."""
        return (await self._passed("compile", grammar, salt, MAX_VERDICTS)).size

    async def usable(
        self, grammar: str, simpler: Callable[[], str], salt: str = ""
    ) -> tuple[str, int]:
        """The grammar, or else the simpler one, with its bytes. Raises RequestError."""
        try:
            return grammar, await self.check(grammar, salt)
        except RequestError as error:
            if error.code is not StatusCode.INVALID_ARGUMENT:
                raise
        grammar = await asyncio.to_thread(simpler)
        return grammar, await self.check(grammar, salt)

    async def as_lark(self, grammar: str, salt: str = "") -> str:
        """A client's grammar, which is in Lark or in GBNF. Raises RequestError."""
        check_size([grammar])
        if _IS_LARK.search(grammar):
            return grammar
        return (await self._passed("convert", grammar, salt, MAX_CONVERSIONS)).lark

    async def _passed(self, job: Job, grammar: str, salt: str, kept: int) -> Verdict:
        """Only a fault of the grammar itself is remembered, and not a failure to check it.
        A quick answer shows that somebody sent it, so a verdict is shared as a cached prefix is."""
        key = hashlib.sha256(f"{job} {salt}\n{grammar}".encode()).digest()
        verdicts = self._verdicts[job]
        if (verdict := verdicts.get(key)) is None:
            verdict = await self._join(key, job, grammar)
        verdicts[key] = verdict
        verdicts.move_to_end(key)
        if len(verdicts) > kept:
            verdicts.popitem(last=False)
        if verdict.fault:
            raise invalid(f"the constraint cannot be used: {verdict.fault}")
        return verdict

    async def _join(self, key: bytes, job: Job, grammar: str) -> Verdict:
        """Requests with one grammar share its check, which stops when the last of them leaves."""
        if key not in self._checks:
            self._checks[key] = _Check(asyncio.create_task(self._judge(job, grammar)))
        check = self._checks[key]
        check.requests += 1
        try:
            return await asyncio.shield(check.task)
        finally:
            check.requests -= 1
            if not check.requests:
                del self._checks[key]
                check.task.cancel()

    async def _judge(self, job: Job, grammar: str) -> Verdict:
        try:
            async with asyncio.timeout(CHECK_SECONDS):
                return await self._try_tiers(job, grammar)
        except TimeoutError:
            late = f"the router is too busy to check the constraint within {CHECK_SECONDS} s"
            raise RequestError(StatusCode.RESOURCE_EXHAUSTED, late) from None
        except RequestError:
            raise
        except Exception as error:  # Such as a process that cannot be started.
            raise _failed(first_line(error)) from error

    async def _try_tiers(self, job: Job, grammar: str) -> Verdict:
        for tier in self._tiers:
            async with tier.turn():
                status, printed, complaint = await _probe(job, grammar, tier.limits)
            if status == -signal.SIGPROF:
                cause = f"it takes over {tier.limits.cpu_seconds:g} s to compile"
            elif status == -signal.SIGABRT:  # Out of memory.
                cause = TOO_LARGE
            elif status == -signal.SIGSEGV:  # Out of stack, which is the same in every tier.
                return Verdict(TOO_LARGE)
            elif status or not printed:
                last_line = complaint.strip().rpartition("\n")[2]
                raise _failed(last_line or f"its process ended with status {status}")
            elif job == "convert":
                return _conversion(json.loads(printed))
            elif printed.isdecimal():
                return Verdict(size=int(printed))
            else:
                return Verdict(await asyncio.to_thread(explain, printed, grammar))
        return Verdict(cause)


def _conversion(result: dict[str, str]) -> Verdict:
    if "error" in result:
        return Verdict(f"the grammar cannot be read: {result['error']}")
    return Verdict(lark=result["lark"])


def _failed(cause: str) -> RequestError:
    return RequestError(StatusCode.INTERNAL, f"the constraint could not be checked: {cause[:200]}")


async def _probe(job: Job, grammar: str, limits: Limits) -> tuple[int, str, str]:
    """The exit status, standard output and standard error of one try."""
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
