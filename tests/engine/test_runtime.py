import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, time
from headway.engine.hardware import runtime
from headway.engine.settings import Compute

signal.signal(signal.SIGTERM, lambda *_: os._exit(42))
runtime.start_paddle(Compute(), threads=1)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""


@pytest.mark.processes
def test_sigterm_keeps_its_handler_when_paddle_starts():
    """A container's first process would otherwise ignore it while the model loads."""
    assert subprocess.run([sys.executable, "-c", SCRIPT], check=False, timeout=120).returncode == 42
