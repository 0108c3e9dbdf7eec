"""A program: compiles the grammar on standard input, and prints why it cannot be, if so.

It imports nothing of Headway's, so that it starts in a few hundredths of a second.
"""

import resource
import sys
import threading

from llguidance import LLMatcher, LLParserLimits

MEMORY_BYTES = 2 << 30
STACK_BYTES = 4 << 20  # Far less than a worker's threads have.
CPU_SECONDS = 60  # In case the router dies first.


def compile_grammar() -> None:
    limits = LLParserLimits(verbose_errors=False)
    grammar = sys.stdin.buffer.read().decode()
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    sys.stdout.buffer.write(messages[0].encode() if failed else b"ok")


if __name__ == "__main__":
    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_AS, MEMORY_BYTES),
        (resource.RLIMIT_CPU, CPU_SECONDS),
    ):
        if not 0 <= resource.getrlimit(kind)[1] < limit:
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=compile_grammar).start()
