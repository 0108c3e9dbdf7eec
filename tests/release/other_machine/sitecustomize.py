"""With this folder on PYTHONPATH, Headway's own code takes PRETENDED_MACHINE for the processor."""

import os
import platform
import sys

real_machine = platform.machine


def machine():
    is_ours = sys._getframe(1).f_globals["__name__"].startswith("headway.")
    return os.environ["PRETENDED_MACHINE"] if is_ours else real_machine()


platform.machine = machine
