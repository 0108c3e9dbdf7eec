"""The CUDA tests. They also run from a bare checkout, on a GPU machine with no Paddle."""

import importlib.metadata
import sys
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

try:
    importlib.metadata.version("headway")
    INSTALLED = True
except importlib.metadata.PackageNotFoundError:
    # The package's own __init__ imports the client, which needs gRPC and the generated stubs.
    INSTALLED = False
    sys.modules["headway"] = types.ModuleType("headway")
    sys.modules["headway"].__path__ = [str(ROOT / "services/headway")]
