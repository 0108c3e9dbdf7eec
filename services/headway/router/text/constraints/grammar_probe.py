"""A program: tries the grammar on standard input, and prints a `Verdict`'s fields in JSON.

Its arguments are its job (`compile`, or `convert` from GBNF), and the seconds of CPU time and the
bytes of memory that it may use. It imports nothing of Headway's, so that it starts in 0.1 s.
"""

import json
import os
import resource
import signal
import sys
import threading
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

STACK_BYTES = 4 << 20  # Far less than a worker's threads have.


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def try_grammar(grammar: str) -> dict[str, object]:
    """Some faults show only in a mask, so this works out the first, with a token for each byte."""
    limits, tokenizer = LLParserLimits(verbose_errors=False), LLTokenizer("byte")
    LLMatcher(tokenizer, 'start: %json {"type": "object"}').compute_bitmask()  # Loads the code.
    before = resident_bytes()
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    error = matcher.get_error()
    if "Token range" in error.partition("\n")[0]:  # The grammar names the model's tokens by id.
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
        error = messages[0] if failed else ""
    return {"fault": error} if error else {"size": max(0, resident_bytes() - before)}


def convert(gbnf: str) -> dict[str, object]:
    try:
        return {"lark": gbnf_to_lark(gbnf)}
    except MemoryError:
        raise
    except Exception as error:  # The library raises plain Exception.
        return {"fault": "the grammar cannot be read: " + str(error).partition("\n")[0][:200]}


def answer() -> None:
    job = convert if sys.argv[1] == "convert" else try_grammar
    try:
        sys.stdout.write(json.dumps(job(sys.stdin.buffer.read().decode())))
    except MemoryError:
        os.abort()  # As llguidance does.


if __name__ == "__main__":
    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, int(sys.argv[3]))):
        if not 0 <= resource.getrlimit(kind)[1] < limit:
            resource.setrlimit(kind, (limit, limit))
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[2]))  # SIGPROF ends the process.
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=answer).start()
