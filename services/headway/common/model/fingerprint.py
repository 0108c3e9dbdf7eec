"""What ranks and routers compare, and why two ranks cannot work together."""

import hashlib
import json
from pathlib import Path

from headway.common.model.model_files import (
    end_token_ids,
    has_tokenizer,
    read_tokenizer,
    tokenizer_folder,
    uses_hub,
)
from headway.v1.fingerprint_pb2 import Fingerprint

PIN_REVISION = "give every service the same model, and pin a hub model's commit with --revision"
SAME_FILES = (
    "give every service the same model. If its files were overwritten, the workers that were "
    "running still have the old ones in memory: put those back, or restart all the workers"
)

_OF_THE_MODEL = {"model_config", "model_weights", "tokenizer"}
_OF_MASKS_ALONE = {"tokenizer", "llguidance_version"}


def tokenizer_digest(folder: Path) -> str:
    """Of what a grammar's masks depend on."""
    digest = hashlib.sha256(str(end_token_ids(folder)).encode())
    if has_tokenizer(folder):
        _, changes = read_tokenizer(folder)
        digest.update((tokenizer_folder(folder) / "tokenizer.json").read_bytes())
        for token in changes:
            digest.update(json.dumps(token).encode())
    return digest.hexdigest()[:12]


def named_values(fingerprint: Fingerprint) -> dict[str, str | int]:
    """The fields that are set. Unlike its serialised form, this outlasts changes to the proto."""
    return {field.name: value for field, value in fingerprint.ListFields()}


def kv_digest(fingerprint: Fingerprint) -> bytes:
    """Of what the bytes of a KV block depend on, besides its tokens. The store's keys hold it."""
    values = {k: v for k, v in named_values(fingerprint).items() if k not in _OF_MASKS_ALONE}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).digest()


def differences(here: Fingerprint, there: Fingerprint) -> str:
    """Names each field that differs, with both values; empty if none does."""
    names = [field.name for field in Fingerprint.DESCRIPTOR.fields]
    differing = [name for name in names if getattr(here, name) != getattr(there, name)]
    listed = ", ".join(
        f"{name.replace('_', ' ')} {getattr(here, name) or 'unset'} against "
        f"{getattr(there, name) or 'unset'}"
        for name in differing
    )
    advice = PIN_REVISION if uses_hub() else SAME_FILES
    return f"{listed}; {advice}" if _OF_THE_MODEL.intersection(differing) else listed
