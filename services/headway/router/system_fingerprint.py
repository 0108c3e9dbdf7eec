"""OpenAI's `system_fingerprint`: equal when the same request and seed would give the same bits."""

import functools
import hashlib
import json
import sys
from datetime import date
from importlib.metadata import version

from headway.common.model.fingerprint import named_values
from headway.common.model.versions import TEXT_VERSION
from headway.router.text.vocabulary import Vocabulary
from headway.v1.fingerprint_pb2 import Fingerprint

KEPT = 64  # Fingerprints of ranks. A mesh has one, or two during an upgrade.
LIBRARIES = ("jinja2", "llguidance", "tokenizers")


class SystemFingerprint:
    def __init__(self, vocabulary: Vocabulary) -> None:
        template, tool_format = vocabulary.dialect.template, vocabulary.dialect.tool_format
        self._router = {
            "tokenizer": vocabulary.digest,
            "templates": [template.source, template.tool_source],
            "template_tokens": template.tokens,
            "defaults": vocabulary.defaults,
            "thought_format": vocabulary.dialect.thought_format,
            "allowed_specials": vocabulary.allowed_specials,
            "end_ids": vocabulary.end_ids,
            "tool_format": tool_format.name if tool_format else None,
            "text_version": TEXT_VERSION,
            "libraries": [*map(version, LIBRARIES)],
            "python": sys.version_info[:2],  # Its Unicode tables change between releases.
        }
        # Such a template, Granite's for one, makes another prompt of the same chat each day.
        self._dated = "strftime_now" in template.source + template.tool_source
        self._cached = functools.lru_cache(KEPT)(self._compute)

    def of(self, rank: bytes, *, chat: bool = True) -> str:
        """For a result from a rank with this serialised Fingerprint."""
        return self._cached(rank, date.today().isoformat() if chat and self._dated else "")

    def _compute(self, rank: bytes, day: str) -> str:
        fingerprint = Fingerprint.FromString(rank)
        fingerprint.ClearField("block_size")
        parts = [self._router, day, named_values(fingerprint)]
        return "fp_" + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
