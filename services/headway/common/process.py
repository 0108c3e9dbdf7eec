"""A service's life as a process: its log, and its tie to `headway serve`."""

import json
import logging
import os
import sys
import threading

# Set by the launcher. Its children report events on standard output, and end when their standard
# input closes, which happens however the launcher dies.
SUPERVISED = "HEADWAY_SUPERVISED"

# The log level of who listens where and waits for whom. The launcher shows progress in its place.
DETAIL = 15


def start_service(name: str) -> None:
    handler = logging.StreamHandler()
    line = f"%(asctime)s %(levelname)s {name.replace('%', '%%')}: %(message)s"
    handler.setFormatter(logging.Formatter(line, "%H:%M:%S"))
    log = logging.getLogger("headway")
    log.addHandler(handler)
    logging.addLevelName(DETAIL, "DETAIL")
    log.setLevel(logging.INFO if SUPERVISED in os.environ else DETAIL)
    log.propagate = False
    if SUPERVISED in os.environ:
        threading.Thread(target=_end_with_launcher, daemon=True).start()


def report(event: str, **details: object) -> bool:
    """Tells the launcher, and returns whether there is one."""
    if SUPERVISED not in os.environ:
        return False
    os.write(sys.stdout.fileno(), (json.dumps({"event": event, **details}) + "\n").encode())
    return True


def _end_with_launcher() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)
