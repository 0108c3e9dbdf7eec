"""Tries a grammar in a process of its own: a small schema can overflow the compiler's stack, or
keep it busy for minutes. Only one that has passed reaches a worker."""

import asyncio
import hashlib
import sys
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from headway.common import guidance
from headway.common.errors import invalid

CHECK_SECONDS = 10
MAX_CHECKS = 4  # At once.
MAX_VERDICTS = 4096


class GrammarChecker:
    def __init__(self) -> None:
        self._seats = asyncio.Semaphore(MAX_CHECKS)
        self._verdicts: OrderedDict[bytes, str] = OrderedDict()  # Empty for a sound grammar.

    async def check(self, grammar: str) -> None:
        key = hashlib.sha256(data := grammar.encode()).digest()
        if key not in self._verdicts:
            async with self._seats:
                if key not in self._verdicts:
                    self._verdicts[key] = await _try(data)
        self._verdicts.move_to_end(key)
        if len(self._verdicts) > MAX_VERDICTS:
            self._verdicts.popitem(last=False)
        if cause := self._verdicts[key]:
            raise invalid(f"the constraint cannot be used: {cause}")


async def _try(grammar: bytes) -> str:
    pipe, probe = asyncio.subprocess.PIPE, Path(__file__).with_name("grammar_probe.py")
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", probe, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
    )
    try:
        printed, _ = await asyncio.wait_for(process.communicate(grammar), CHECK_SECONDS)
    except TimeoutError:  # No verdict to keep: the machine may only have been busy.
        raise invalid(f"the constraint takes over {CHECK_SECONDS} s to compile") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode or not printed:
        return "it is too deep or too large to compile"
    # What follows the cause quotes our grammar, not the client's constraint.
    return "" if printed == b"ok" else guidance.brief(printed.decode().partition("\n   1 |")[0])
