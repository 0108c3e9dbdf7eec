"""One supervised process."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from headway.common.service.process import SUPERVISED, until_first
from headway.launcher.plan import Service

MAX_LINE_BYTES = 1 << 16
MAX_UNANSWERED = 3  # Pings, at two for each --liveness-seconds. Its peers notice first.
STARTING_SECONDS = 90  # Of silence: loading a library can hold up a whole process.


class Child:
    def __init__(
        self,
        service: Service,
        liveness_seconds: float,
        on_event: Callable[[Service, dict[str, Any]], None],
        on_line: Callable[[str], None],
    ) -> None:
        self.service = service
        self._on_event = on_event
        self._on_line = on_line
        self._ping_seconds = liveness_seconds / 2
        self._patience = max(MAX_UNANSWERED, STARTING_SECONDS / self._ping_seconds)
        self._process: asyncio.subprocess.Process | None = None
        self._started = False
        self._has_answered = False  # From then on, it handles signals.
        self.reports: dict[str, dict[str, Any]] = {}  # The last event of each kind.

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def run(self) -> str:
        """Runs the service until it ends, and returns the cause. Cancelling this kills it."""
        self._error = ""
        self._last_line = ""
        self._started = False
        self._has_answered = False
        self._unanswered = 0
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *[sys.executable, "-P", "-m", "headway", *self.service.arguments],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env={**os.environ, SUPERVISED: "1"},
            process_group=0,  # Ctrl-C is for the launcher, which stops its children itself.
            limit=MAX_LINE_BYTES,
        )
        self._process = process
        try:
            return await until_first(self._follow(process), self._ping(process))
        finally:
            self.signal(signal.SIGKILL)
            await process.wait()

    def signal(self, number: int) -> None:
        # Process.send_signal polls first, and may reap the child behind the event loop's back.
        if self._process is not None and self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def reload(self) -> None:
        if self._has_answered:
            self.signal(signal.SIGHUP)

    def dismiss(self, cause: str) -> bool:
        """Asks it to fail its requests with this cause, and to exit. False if it is not serving."""
        process = self._process
        if process is None or process.returncode is not None or not self._started:
            return False
        assert process.stdin is not None
        process.stdin.write(json.dumps(cause).encode() + b"\n")
        return True

    async def _follow(self, process: asyncio.subprocess.Process) -> str:
        assert process.stdout is not None and process.stderr is not None
        await asyncio.gather(self._read_events(process.stdout), self._relay(process.stderr))
        return self._cause(await process.wait())

    async def _ping(self, process: asyncio.subprocess.Process) -> str:
        """Counts pings and not seconds, since the launcher may have been suspended itself."""
        assert process.stdin is not None
        while self._unanswered < (MAX_UNANSWERED if self._started else self._patience):
            self._unanswered += 1
            process.stdin.write(b"\n")
            await asyncio.sleep(self._ping_seconds)
        return f"it answered no ping for {self._unanswered * self._ping_seconds:g} s"

    async def _read_events(self, stream: asyncio.StreamReader) -> None:
        async for line in _lines(stream):
            if not line.startswith('{"event"'):
                self._on_line(line)
            elif (event := json.loads(line))["event"] == "error":
                self._error = event["message"]
            elif event["event"] in ("started", "alive"):
                self._started |= event["event"] == "started"
                self._has_answered = True
                self._unanswered = 0
            else:
                self.reports[event["event"]] = event
                self._on_event(self.service, event)

    async def _relay(self, stream: asyncio.StreamReader) -> None:
        async for line in _lines(stream):
            self._last_line = line or self._last_line
            self._on_line(line)

    def _cause(self, status: int) -> str:
        if status == -signal.SIGKILL:
            return "it was killed by SIGKILL (the system does that when memory runs out)"
        if status < 0:
            return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
        if status == 0:
            return "it drained after a SIGTERM"
        return self._error or f"it exited with status {status}: {self._last_line}"


async def _lines(stream: asyncio.StreamReader) -> AsyncIterator[str]:
    while not stream.at_eof():
        with suppress(ValueError):  # A line over the limit is dropped.
            if line := await stream.readline():
                yield line.decode(errors="replace").rstrip()
