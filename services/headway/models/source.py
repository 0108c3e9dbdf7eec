"""A model on disk: its family, its spec and its checked checkpoint. Nothing here needs Paddle."""

from pathlib import Path

import numpy as np

from headway.common.errors import HeadwayError
from headway.common.model_files import config_digest, read_json
from headway.models import granite
from headway.models.checkpoint import Checkpoint
from headway.models.config import Config
from headway.models.spec import EMBEDDING, FINAL_NORM, HEAD, Family
from headway.ops.bfloat16 import Bits

_FAMILIES: dict[tuple[str, str], Family] = {(granite.MODEL_TYPE, granite.ARCHITECTURE): granite}


class ModelConfig:
    """What config.json alone tells, so that a model can be refused before its weights download."""

    def __init__(self, folder: Path) -> None:
        fields = read_json(folder / "config.json")
        config = Config(fields)
        self.family = _family(config)
        config.expect("quantization_config")
        self.spec = self.family.read_spec(config)
        self.digest = config_digest(fields)
        self.unread = config.unread()


class ModelSource:
    def __init__(self, folder: Path) -> None:
        self.config = ModelConfig(folder)
        self.checkpoint = Checkpoint(folder)
        spec, present = self.config.spec, self.checkpoint.entries
        # A tied table may be stored under either name, or under both.
        self._tables = [EMBEDDING, HEAD]
        if spec.tied_head:
            self._tables = [name for name in self._tables if name in present] or [EMBEDDING]
        shapes: dict[str, tuple[int, ...]] = {FINAL_NORM: (spec.hidden_size,)}
        shapes |= dict.fromkeys(self._tables, (spec.vocab_size, spec.hidden_size))
        for layer in range(min(spec.layers, len(present))):
            shapes |= self.config.family.layer_shapes(spec, layer)
        self.checkpoint.check(shapes)

    def warnings(self) -> list[str]:
        warnings = []
        if self.config.unread:
            warnings.append(
                f"config.json has unknown fields, which are ignored: {self.config.unread}"
            )
        entries = self.checkpoint.entries.values()
        for dtype in {entry.dtype for entry in entries if len(entry.shape) > 1} - {"BF16"}:
            warnings.append(f"the checkpoint's {dtype} weights are rounded to bfloat16")
        return warnings

    def read_tables(self) -> list[Bits]:
        """The embedding and the output head, or one table that is both."""
        tables = [self.checkpoint.matrix(name) for name in self._tables]
        if self.config.spec.tied_head and len(tables) == 2 and np.array_equal(tables[0], tables[1]):
            tables.pop()
        return tables


def _family(config: Config) -> Family:
    model_type, architectures = config.get("model_type"), config.get("architectures")
    for (known_type, architecture), family in _FAMILIES.items():
        if model_type == known_type and architectures in (None, [architecture]):
            return family
    supported = ", ".join(architecture for _, architecture in _FAMILIES)
    raise HeadwayError(
        f"unsupported architecture {architectures!r} (model_type {model_type!r}); "
        f"supported: {supported}"
    )
