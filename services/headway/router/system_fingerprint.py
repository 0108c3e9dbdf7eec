"""OpenAI's `system_fingerprint`: equal when the same request and seed would give the same bits."""

import functools
import hashlib
import json
from datetime import date

from headway.common.code_digest import code_digest, library_versions
from headway.router.text.vocabulary import Vocabulary
from headway.v1.fingerprint_pb2 import Fingerprint

KEPT = 64  # Fingerprints of ranks. A mesh has one, or two during an upgrade.

# The router's modules that decide no bits.
PLUMBING = frozenset(
    {
        "balancer",
        "call",
        "connections",
        "discovery",
        "footprint",
        "grpc_call",
        "http_app",
        "http_call",
        "http_errors",
        "http_server",
        "link",
        "memory",
        "merge",
        "outputs",
        "quarantine",
        "security",
        "system_fingerprint",
        "thread_pools",
    }
)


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
            "code": code_digest(["router"], PLUMBING),
            "libraries": library_versions("jinja2", "llguidance", "tokenizers"),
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
        if fingerprint.code:  # Then `code` and `model_spec` say the same, and nothing else.
            fingerprint.ClearField("version")
            fingerprint.ClearField("model_config")
        parts = [self._router, day, fingerprint.SerializeToString(deterministic=True).hex()]
        return "fp_" + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
