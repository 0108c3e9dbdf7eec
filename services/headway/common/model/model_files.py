"""Finds a model's files, in a folder or on the Hugging Face hub, and reads its JSON."""

import glob
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headway.common.errors import HeadwayError, first_line
from headway.common.model import hub
from headway.common.model.added_tokens import TokenFiles

log = logging.getLogger(__name__)

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MAX_JSON_BYTES = 64 << 20

_DESCRIPTION = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
]
_OLD_TOKEN_FILES = ["special_tokens_map.json", "added_tokens.json"]
WEIGHT_INDEX = "model.safetensors.index.json"
_WEIGHTS = ["model*.safetensors", WEIGHT_INDEX]
# Of a multimodal config, these fields name the whole model.
_OUTER_FIELDS = ("model_type", "architectures")
_PROVENANCE = {"_name_or_path", "transformers_version"}

# By hub model: the revision that was asked for, and the commit that its first fetch found.
_revisions: dict[str, str] = {}
_commits: dict[str, str] = {}
_tokenizer_folder: Path | None = None


def choose_files(model: str, revision: str | None, tokenizer: str | None) -> Path | None:
    """Sets the branch, tag or commit for `fetch`, and the folder or hub model for
    `tokenizer_folder`. Returns the folder of the latter."""
    global _tokenizer_folder
    if revision and Path(model).is_dir():
        raise HeadwayError(f"--revision is for a model on Hugging Face, but {model!r} is a folder")
    if revision:
        _revisions[model] = revision
    if not tokenizer:
        return None
    try:
        folder = fetch(tokenizer, weights=False).absolute()
    except HeadwayError as error:
        raise HeadwayError(f"--tokenizer: {error}") from None
    if not (folder / "tokenizer.json").is_file():
        raise HeadwayError(f"--tokenizer: {tokenizer!r} has no tokenizer.json")
    _tokenizer_folder = folder
    return folder


def tokenizer_folder(model_folder: Path) -> Path:
    """Where the tokenizer, its config and its chat templates are."""
    return _tokenizer_folder or model_folder


def fetch(model: str, *, weights: bool) -> Path:
    """The model's folder. A hub model is downloaded first, its weights only if asked for.

    Every call gives the same commit, even if the hub's branch moves in between.
    """
    if Path(model).is_dir():
        return Path(model)
    if model.startswith((".", "/", "~")) or Path(model).exists():
        raise HeadwayError(f"model {model!r} is not a folder")
    revision = _commits.get(model) or _revisions.get(model, "main")
    patterns = _DESCRIPTION + _WEIGHTS if weights else _DESCRIPTION
    folder = hub.download(model, revision, patterns, progress=weights)
    if weights and (missing := _missing_shards(folder)):
        hub.download(model, folder.name, [*map(glob.escape, missing)], progress=True)
    if _uses_old_token_files(read_json(folder / "tokenizer_config.json", optional=True)):
        hub.download(model, folder.name, _OLD_TOKEN_FILES, progress=False)
    if model not in _commits:
        _commits[model] = folder.name
        log.info("%s is at commit %s", model, folder.name)
    return folder


def uses_hub() -> bool:
    """Whether this process has fetched a model by its name."""
    return bool(_commits)


def _missing_shards(folder: Path) -> list[str]:
    """An index may give its files any names, such as `layers-0.safetensors`."""
    files = read_json(folder / WEIGHT_INDEX, optional=True).get("weight_map")
    names = {*map(str, files.values())} if isinstance(files, dict) else set()
    shards = (name for name in names if name.endswith(".safetensors") and "/" not in name)
    # Path.exists raises for a name that is too long.
    return sorted(name for name in shards if not os.path.exists(folder / name))  # noqa: PTH110


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise HeadwayError(f"{path} is larger than {MAX_JSON_BYTES >> 20} MiB")
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional and not path.is_symlink():
            return {}
        raise HeadwayError(f"{path} is missing") from None
    except (OSError, ValueError, RecursionError) as error:
        raise HeadwayError(f"cannot read {path} as JSON: {first_line(error)}") from None
    if not isinstance(value, dict):
        raise HeadwayError(f"{path} must hold a JSON object")
    return value


def read_config(folder: Path) -> dict[str, Any]:
    """Its config.json. transformers would apply an adapter that lies beside it, or in its place."""
    if os.path.lexists(adapter := folder / "adapter_config.json"):
        raise HeadwayError(
            f"{adapter} describes an adapter, such as LoRA, and Headway cannot apply one: merge it "
            "into its base model with PEFT's merge_and_unload, and serve a folder without that file"
        )
    return read_json(folder / "config.json")


def read_generation_config(folder: Path) -> tuple[Path, dict[str, Any]]:
    """The file that says how to sample, and its fields. Older models say it in config.json."""
    path = folder / "generation_config.json"
    path = path if os.path.lexists(path) else folder / "config.json"
    return path, whole_numbers(read_json(path))


def whole_numbers(given: Any) -> Any:
    """With 20 for 20.0, at any depth. JSON has one kind of number, and some tools write that."""

    def number(text: str) -> float:
        value = float(text)
        return int(value) if value.is_integer() and abs(value) < 2**53 else value

    return json.loads(json.dumps(given), parse_float=number)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's fields. A multimodal config.json has them under `text_config`."""
    config = dict(whole_numbers(config))
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config
    return text | {name: config[name] for name in _OUTER_FIELDS if config.get(name) is not None}


def end_token_ids(folder: Path) -> list[int]:
    """The model's end-of-text tokens: those of both its configs, and its tokenizer's."""
    config_path, generation_path = folder / "config.json", folder / "generation_config.json"
    config = read_json(config_path, optional=True)
    vocab_size = text_config(config).get("vocab_size")
    if type(vocab_size) is not int:
        raise HeadwayError(f"{config_path}: vocab_size must be a whole number")
    ids = set()
    for path, fields in (
        (config_path, config),
        (config_path, text_config(config)),
        (generation_path, read_json(generation_path, optional=True)),
    ):
        field = fields.get("eos_token_id")
        if field is None:
            continue
        for value in field if isinstance(field, list) else [field]:
            if type(value) not in (int, float) or not 0 <= value < vocab_size or value % 1:
                raise HeadwayError(
                    f"{path}: eos_token_id has {json.dumps(value)[:200]}: "
                    f"a token id is a whole number from 0 to {vocab_size - 1}, without quotes"
                )
            ids.add(int(value))
    return sorted(ids.union(id for id in _tokenizers_end_ids(folder) if id in range(vocab_size)))


def named_tokens(folder: Path) -> dict[str, str]:
    """The tokenizer's `bos_token` and the like."""
    with _token_files(folder) as files:
        return {name: token["content"] for name, token in files.named().items()}


def read_tokenizer(folder: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """tokenizer.json with the tokens that the files beside it add or change, and those alone."""
    tokenizer = read_json(tokenizer_folder(folder) / "tokenizer.json")
    with _token_files(folder) as files:
        changes = files.changes(tokenizer)
        added = {token["id"]: token for token in [*tokenizer.get("added_tokens", []), *changes]}
    return tokenizer | {"added_tokens": list(added.values())}, changes


def has_tokenizer(folder: Path) -> bool:
    """A worker can run without one."""
    return (tokenizer_folder(folder) / "tokenizer.json").is_file()


@contextmanager
def _token_files(folder: Path) -> Iterator[TokenFiles]:
    folder = tokenizer_folder(folder)
    config = read_json(folder / "tokenizer_config.json", optional=True)
    old = _OLD_TOKEN_FILES if _uses_old_token_files(config) else []
    special_map, added = [read_json(folder / name, optional=True) for name in old] or [{}, {}]
    try:
        yield TokenFiles(config, special_map, added)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        names = ["tokenizer.json", "tokenizer_config.json", *old]
        suspects = " or ".join(name for name in names if (folder / name).exists())
        raise HeadwayError(
            f"cannot read {folder}/{suspects}: its tokens are malformed ({error!r:.200})"
        ) from None


def _uses_old_token_files(tokenizer_config: dict[str, Any]) -> bool:
    return "added_tokens_decoder" not in tokenizer_config


def _tokenizers_end_ids(folder: Path) -> list[int]:
    if not has_tokenizer(folder) or (text := named_tokens(folder).get("eos_token")) is None:
        return []
    tokenizer, _ = read_tokenizer(folder)
    return [token["id"] for token in tokenizer["added_tokens"] if token["content"] == text]


def config_digest(config: dict[str, Any]) -> str:
    """Where a model was saved, and by which version of transformers, plays no part."""
    fields = whole_numbers({name: config[name] for name in config.keys() - _PROVENANCE})
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:12]
