"""The sampling defaults that a model's generation_config.json asks for."""

import json
from array import array
from pathlib import Path

from headway.common.errors import HeadwayError
from headway.common.model.model_files import read_generation_config
from headway.common.sampling import INTEGERS, MODEL_DEFAULTS, RANGES


def read_defaults(folder: Path) -> dict[str, float]:
    """Without `do_sample` a model samples, as OpenAI's clients expect and as in vLLM."""
    path, config = read_generation_config(folder)

    def refuse(name: str, rule: str) -> HeadwayError:
        return HeadwayError(
            f"{path}: {name} is {json.dumps(config[name])[:64]}; it must be {rule}. "
            "--no-generation-config leaves that file's defaults out"
        )

    if (samples := config.get("do_sample")) not in (None, True, False):
        raise refuse("do_sample", "true or false")
    if samples is not None and not samples:
        config["temperature"] = 0
    defaults = {name: config[name] for name in MODEL_DEFAULTS if config.get(name) is not None}
    for name, value in defaults.items():
        kind = "a whole number" if name in INTEGERS else "a number"
        is_number = type(value) in ((int,) if name in INTEGERS else (int, float))
        in_range = is_number and abs(value) < 2**31 and RANGES[name].allows(array("f", [value])[0])
        if not in_range:
            raise refuse(name, f"{kind}, {RANGES[name].rule}")
    return defaults
