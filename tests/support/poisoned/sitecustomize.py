"""With this folder on PYTHONPATH, a worker crashes on any prompt that starts with "poison"."""

import os
import sys

if "worker" in sys.orig_argv:
    from headway.worker.sequence import Sequence

    admit = Sequence.__init__

    def admit_or_crash(self, admission, guide):
        if admission.token_ids[:6] == list(b"poison"):
            os._exit(70)
        admit(self, admission, guide)

    Sequence.__init__ = admit_or_crash
