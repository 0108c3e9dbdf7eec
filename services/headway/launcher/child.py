"""One supervised process."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from headway.common.process import SUPERVISED
from headway.launcher.plan import Service

STOP_SECONDS = 5.0
MAX_LINE_BYTES = 1 << 16


class Child:
    def __init__(
        self,
        service: Service,
        on_event: Callable[[Service, dict[str, Any]], None],
        on_line: Callable[[str], None],
    ) -> None:
        self.service, self._on_event, self._on_line = service, on_event, on_line
        self._error = self._last_line = ""

    async def run(self) -> str:
        """Runs the service until it ends, and returns the cause. Cancelling this stops it."""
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
        assert process.stdout is not None and process.stderr is not None
        try:
            await asyncio.gather(self._read_events(process.stdout), self._relay(process.stderr))
            return self._cause(await process.wait())
        finally:
            await _stop(process)

    async def _read_events(self, stream: asyncio.StreamReader) -> None:
        async for line in _lines(stream):
            if not line.startswith('{"event"'):
                self._on_line(line)
            elif (event := json.loads(line))["event"] == "error":
                self._error = event["message"]
            else:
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
        return self._error or f"it exited with status {status}: {self._last_line}"


async def _lines(stream: asyncio.StreamReader) -> AsyncIterator[str]:
    while not stream.at_eof():
        with suppress(ValueError):  # A line over the limit is dropped.
            if line := await stream.readline():
                yield line.decode(errors="replace").rstrip()


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
        try:
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
        except TimeoutError:
            process.kill()
            await process.wait()
