"""The checkpoints in tests/data/families, and what transformers makes of them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np

from headway.weights.sources.checkpoint import Checkpoint
from tests.support import tiny

DATA = Path(__file__).parents[1] / "data/families"
EXPECTED = {
    path.parent.name: json.loads(path.read_text()) for path in sorted(DATA.glob("*/expected.json"))
}
# What published configs say. docs/models.md tells where each was read.
FULL_SIZE = json.loads((DATA.parent / "full-size-configs.json").read_text())
# Those that tests/mesh runs on three ranks. The slower tests/matrix/test_groups.py has the others.
IN_MAKE_TEST = {"ernie4_5_moe", "granitemoe", "llama", "mixtral", "olmoe", "qwen3_moe"}
ABSENT, WITHOUT = "(absent)", "(without)"  # As in tests/data/make_families.py.
TOLERANCE = 2e-5  # Of a log-probability: float32 sums, taken in another order.


def tensors(family):
    checkpoint = Checkpoint(DATA / family)
    return {
        name: checkpoint.octets(name)
        if entry.dtype in ("U8", "F8_E4M3")
        else checkpoint.floats(name)
        for name, entry in checkpoint.entries.items()
    }


def write(folder, family, weights=None, **changes):
    """A servable copy, with other `weights` or config fields if given."""
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads((DATA / family / "config.json").read_text())
    unused = changes.pop(WITHOUT, None)
    fields = {name: value for name, value in (config | changes).items() if value != ABSENT}
    (folder / "config.json").write_text(json.dumps(fields))
    tiny.write_tokenizer(folder)
    if unused:
        weights = {name: v for name, v in tensors(family).items() if not re.search(unused, name)}
    if weights is None:
        shutil.copy(DATA / family / "model.safetensors", folder)
    else:
        tiny.save(folder / "model.safetensors", weights, "F32")
    return folder


def write_full_size(folder, name, **changes):
    """A published model's config.json, with no weights. `changes` go to its text part."""
    folder.mkdir(parents=True, exist_ok=True)
    config = FULL_SIZE[name]
    if "text_config" in config:
        changes = {"text_config": config["text_config"] | changes}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def write_multimodal(folder, family):
    """A fixture as the text part of a checkpoint that also has a vision tower."""
    text = json.loads((DATA / family.model_type / "config.json").read_text())
    del text["architectures"]
    weights = {
        name.replace("model.", "model.language_model.", 1): values
        for name, values in tensors(family.model_type).items()
    }
    weights["model.visual.patch_embed.proj.weight"] = np.ones((4, 3, 2, 2, 2), np.float32)
    weights["mtp.fc.weight"] = np.ones((24, 48), np.float32)
    write(folder, family.model_type, weights)
    whole = {
        "model_type": family.multimodal.model_type,
        "architectures": [family.multimodal.architecture],
        "text_config": text | {"novel": 1},
        "vision_config": {"depth": 2},
        "image_token_id": 258,
    }
    (folder / "config.json").write_text(json.dumps(whole))
    return folder
