"""Finds a model's files, in a folder or on the Hugging Face hub, and reads its JSON."""

import gc
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from headway.common.errors import HeadwayError, first_line

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MAX_JSON_BYTES = 64 << 20

_DESCRIPTION = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


def fetch(model: str, *, weights: bool) -> Path:
    """The model's folder. A hub model is downloaded first, its weights only if asked for."""
    if Path(model).is_dir():
        return Path(model)
    if model.startswith((".", "/", "~")) or Path(model).exists():
        raise HeadwayError(f"model {model!r} is not a folder")

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    huggingface_hub.logging.set_verbosity_error()
    if not weights:
        disable_progress_bars()
    try:
        patterns = _DESCRIPTION + (_WEIGHTS if weights else [])
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise HeadwayError(
            f"model {model!r} is gated: accept its terms on Hugging Face and set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise HeadwayError(
            f"model {model!r} is neither a folder nor a model on Hugging Face "
            "(check the spelling; a private model needs HF_TOKEN)"
        ) from None
    except Exception as error:  # The network, the disk and the hub each raise their own kinds.
        raise HeadwayError(
            f"model {model!r} is not a folder, and downloading it failed: {first_line(error)}"
        ) from None
    finally:
        gc.collect()  # The hub leaves its bars open, and they would run into the next lines.
        if not weights:
            enable_progress_bars()


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise HeadwayError(f"{path} is larger than {MAX_JSON_BYTES >> 20} MiB")
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional:
            return {}
        raise HeadwayError(f"{path} is missing") from None
    except (OSError, ValueError, RecursionError) as error:
        raise HeadwayError(f"cannot read {path} as JSON: {first_line(error)}") from None
    if not isinstance(value, dict):
        raise HeadwayError(f"{path} must hold a JSON object")
    return value


def end_token_ids(folder: Path) -> list[int]:
    """The model's end-of-text tokens."""
    ids: list[object] = []
    for name in ("config.json", "generation_config.json"):
        field = read_json(folder / name, optional=True).get("eos_token_id")
        ids += field if isinstance(field, list) else [field]
    return sorted({value for value in ids if type(value) is int})


def config_digest(config: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:12]
