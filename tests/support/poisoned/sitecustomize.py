"""With this folder on PYTHONPATH, a worker has faults that only certain requests set off.

| A request with | Makes |
| --- | --- |
| A prompt that starts with "poison" | The worker crash |
| A prompt that starts with "hang" | The pass hang |
| A prompt that starts with "seize" | The pass hang while it holds the interpreter's lock |
| A prompt that starts with "slow" | The pass wait until the file in $GATE exists |
| A prompt that starts with "stray" | Its penalties name a token that does not exist |
| A grammar that has NOCOMPILE | llguidance panic as it compiles |
| A grammar that has NOMASK | llguidance panic at the fourth mask |
| A grammar that has HELDMASK | The fourth mask wait until the file in $GATE exists |

With $LOADER_GATE, experts are loaded after start-up only while that file exists.
While the file in $BRAKE exists, each layer of a pass takes 20 ms longer.
With $CHUNK_LOG, the worker adds the events of chunk_events.py to that file, and then waits
2 ms, so that much of what happens to a prompt happens between its slices.
"""

import ctypes
import os
import sys
import threading
import time
from pathlib import Path

if "worker" in sys.orig_argv:
    import chunk_events

    from headway.engine.sampling import grammars
    from headway.engine.sampling.sequence import Sequence
    from headway.engine.startup import Startup
    from headway.models.loading.layout import Layout
    from headway.worker.watchdog import Watchdog

    admit = Sequence.__init__
    real_matcher = grammars.LLMatcher

    def wait_for_gate(name="GATE"):
        while not Path(os.environ[name]).exists():
            time.sleep(0.01)

    def admit_with_faults(self, admission, *rest):
        prompt = bytes(token % 256 for token in admission.token_ids[:6])
        if prompt == b"poison":
            os._exit(70)
        if prompt.startswith(b"hang"):
            threading.Event().wait()
        if prompt.startswith(b"seize"):
            ctypes.PyDLL(None).sleep(3600)
        if prompt.startswith(b"slow"):
            wait_for_gate()
        if prompt.startswith(b"stray"):
            admission.sampling.logit_bias[10**9] = 1
        admit(self, admission, *rest)

    class Panic(BaseException):
        """Like pyo3's PanicException."""

    class FaultyMatcher:
        def __init__(self, tokenizer, grammar, **options):
            if "NOCOMPILE" in grammar:
                raise Panic("a panic while compiling")
            self._matcher = real_matcher(tokenizer, grammar, **options)
            self._grammar, self._masks = grammar, 0

        def compute_bitmask(self):
            self._masks += 1
            if self._masks == 4 and "NOMASK" in self._grammar:
                raise Panic("a panic while masking")
            if self._masks == 4 and "HELDMASK" in self._grammar:
                wait_for_gate()
            return self._matcher.compute_bitmask()

        def deep_copy(self):
            return self

        def __getattr__(self, name):
            return getattr(self._matcher, name)

    def read_when_open(reader, *arguments):
        if threading.current_thread() is not threading.main_thread():
            wait_for_gate("LOADER_GATE")
        return read_expert(reader, *arguments)

    def note_progress_slowly(watchdog):
        if Path(os.environ["BRAKE"]).exists():
            time.sleep(0.02)
        note_progress(watchdog)

    def load_and_watch(*arguments):
        engine = load(*arguments)
        chunk_events.watch(engine, log_event)
        return engine

    def log_event(event):
        with Path(os.environ["CHUNK_LOG"]).open("a") as log:
            log.write(f"{event}\n")
        time.sleep(0.002)

    if "CHUNK_LOG" in os.environ:
        load = Startup.load
        Startup.load = load_and_watch
    if "BRAKE" in os.environ:
        note_progress = Watchdog.note_progress
        Watchdog.note_progress = note_progress_slowly
    if "LOADER_GATE" in os.environ:
        read_expert = Layout.expert
        Layout.expert = read_when_open
    Sequence.__init__ = admit_with_faults
    grammars.LLMatcher = FaultyMatcher
