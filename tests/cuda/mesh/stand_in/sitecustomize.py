"""Makes a worker take the tests' build of the kernels, and the stand-in beside this file."""

import sys
import types

from headway.engine import buffers
from headway.engine.hardware import devices
from tests.cuda import builds

sys.modules[devices.EXTENSION] = builds.module()
devices.installed_version = {"paddlepaddle-gpu": "stand-in"}.get

# A worker imports the collective exchange even if it does not use it.
for name, members in {
    "paddle.base": {"core": None},
    "paddle.distributed": {"stream": None},
    "paddle.distributed.communication.group": {"Group": None},
}.items():
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)

if builds.emulated():
    devices.gpu_memories = lambda: [builds.module().describe(0).total_bytes]
    buffers.BUDGET_CEILING = builds.EMULATED_STEP_TOKENS
