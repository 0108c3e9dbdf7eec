"""With this folder on PYTHONPATH, these variables change a worker's shared memory.

PRETENDED_HOST: it cannot open the segment of a worker that has another value.
SEGMENT_ROWS: its segment holds so many tokens.
SIGNAL_FILE: when this file exists, the worker removes it, and in the middle of a layer's exchange
    sends itself the signal whose number was in it.
"""

import os
import sys
from pathlib import Path

if "worker" in sys.orig_argv:
    import psutil

    from headway.engine.startup import Startup

    make_transport = Startup._transport

    def make_changed_transport(self):  # Only now has Paddle been set up.
        from headway.engine.exchange import meeting, shared_memory

        open_segment = meeting.open_segment
        give_back = shared_memory.SharedExchange.give_back

        def open_on_the_same_host(offer, size):
            theirs = psutil.Process(offer.pid).environ().get("PRETENDED_HOST")
            if theirs != os.environ.get("PRETENDED_HOST"):
                offer.name = "what another host has at that path"
            return open_segment(offer, size)

        def signal_and_give_back(self, *arguments):
            file = Path(os.environ["SIGNAL_FILE"])
            if file.exists():
                number = int(file.read_text())
                file.unlink()
                os.kill(os.getpid(), number)
            give_back(self, *arguments)

        meeting.open_segment = open_on_the_same_host
        if "SEGMENT_ROWS" in os.environ:
            shared_memory.SEGMENT_ROWS = int(os.environ["SEGMENT_ROWS"])
        if "SIGNAL_FILE" in os.environ:
            shared_memory.SharedExchange.give_back = signal_and_give_back
        return make_transport(self)

    Startup._transport = make_changed_transport
