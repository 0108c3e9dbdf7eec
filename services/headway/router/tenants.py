"""Whose call it is, by its key and headers, and which cached prefixes it may use."""

import hashlib
import json
import logging
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from grpc import StatusCode

from headway.common.errors import HeadwayError, RequestError
from headway.common.network.reloading import Reloading
from headway.common.options import API_KEY
from headway.router.settings import Listening, PrefixSharing

log = logging.getLogger(__name__)

DEFAULT_TENANT = "default"  # That of a lone key, or of no key.
MAX_KEY_LENGTH = 1024
MAX_NAME_LENGTH = 64
MAX_FILE_BYTES = 1 << 20
MIN_WEIGHT, MAX_WEIGHT = 0.001, 1_000_000
# llm-d's name, then the Gateway API Inference Extension's, which llm-d reads too.
FAIRNESS_HEADERS = ("x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id")
REFUSAL = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"

_KEY_RULE = f"one word of 1 to {MAX_KEY_LENGTH} ASCII characters"
_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "keys": ("a list of keys in quotes", lambda keys: type(keys) is list),
    "weight": (
        f"a number from {MIN_WEIGHT} to {MAX_WEIGHT}",
        lambda weight: type(weight) in (int, float) and MIN_WEIGHT <= weight <= MAX_WEIGHT,
    ),
    "max_requests": ("a whole number above 0", lambda count: type(count) is int and count > 0),
    "admin": ("true or false", lambda admin: type(admin) is bool),
}


class Tenant(NamedTuple):
    name: str
    weight: float = 1
    max_requests: int | None = None


UNKNOWN = Tenant("")  # Of a call that has shown no good key.

Owners = dict[bytes, Tenant]  # By the digest of each key, so that a look-up's time tells nothing.


class Tenants:
    def __init__(self, listening: Listening) -> None:
        self._sharing: PrefixSharing = listening.share_prefixes
        self._owners: Reloading[Owners] | None = None
        if listening.tenants is not None and listening.api_key_file is not None:
            raise HeadwayError("--tenants and --api-key-file are both set; set only one")
        if (path := listening.tenants) is not None:
            self._owners = Reloading([path], partial(read_tenants, path))
        elif (path := listening.api_key_file) is not None:
            self._owners = Reloading([path], partial(_read_key_file, path))
        elif API_KEY in os.environ:
            self._owners = Reloading([], partial(_lone_key, API_KEY, os.environ[API_KEY].strip()))

    @property
    def have_keys(self) -> bool:
        return self._owners is not None

    def names(self) -> set[str]:
        owners = self._owners.current().values() if self._owners else [Tenant(DEFAULT_TENANT)]
        return {tenant.name for tenant in owners}

    def identify(self, headers: Mapping[str, str | bytes]) -> Tenant:
        """The tenant whose key is among a call's headers. Raises RequestError."""
        if self._owners is None:
            return Tenant(DEFAULT_TENANT)
        owners = self._owners.current()
        scheme, _, bearer = str(headers.get("authorization", "")).partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if tenant := owners.get(_digest(str(key).strip())):
                return tenant
        raise RequestError(StatusCode.UNAUTHENTICATED, REFUSAL)

    def cache_salt(self, tenant: str, user: str, salt: str, fairness_id: str = "") -> str:
        """Equal for requests that may share prefixes. No client's own salt can imitate it."""
        scope = [
            tenant if self._sharing != "all" and tenant != DEFAULT_TENANT else "",
            user if self._sharing == "user" else "",
            salt,
        ]
        if fairness_id and self._sharing == "user":
            scope.append(fairness_id)
        return _digest(json.dumps(scope)).hex() if any(scope) else ""


def fairness_id_of(headers: Mapping[str, str | bytes]) -> str:
    """Whom a gateway says that a call is for, or empty."""
    values = (str(headers.get(name, "")).strip() for name in FAIRNESS_HEADERS)
    return next(filter(None, values), "")


def party_of(fairness_id: str, user: str) -> str:
    """The gateway's word goes first, or its client could get more turns by naming more users."""
    name = fairness_id or user
    return _digest(name)[:16].hex() if name else ""


def read_tenants(path: str) -> Owners:
    """An error quotes nothing but a tenant's name, since any other word could be a key."""
    source = f"--tenants {path}"
    text = re.sub(r"[^\S\n]", " ", _read_text(source, path))  # TOML has no no-break spaces.

    def fault(rule: str, *words: str) -> HeadwayError:
        return HeadwayError(f"{source}, line {_line_of(text, words)}: {rule}")

    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError, ValueError) as error:
        place = re.search(r"\(at line (\d+),", str(error))
        line = place[1] if place else len(text.splitlines())
        cause = re.match(r"[\w ]*", str(error))
        raise HeadwayError(f"{source}, line {line}: not TOML: {cause and cause[0]}") from None
    tables = document.pop("tenants", None)
    if document or not tables or type(tables) is not dict:
        raise fault("the file must hold tables such as [tenants.NAME], only", *list(document)[:1])
    owners: Owners = {}
    names: set[str] = set()
    for spelt, table in tables.items():
        name = spelt.strip()
        if type(table) is not dict or "keys" not in table:
            misspelt = [*table.keys() - _FIELDS.keys()][:1] if type(table) is dict else []
            raise fault('each [tenants.NAME] needs keys = ["KEY"]', spelt, *misspelt)
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()) or name in names:
            raise fault(f"a tenant needs its own name of 1 to {MAX_NAME_LENGTH} characters", spelt)
        names.add(name)
        for field, value in table.items():
            if field not in _FIELDS:
                raise fault(f"{name} may have only {', '.join(_FIELDS)}", spelt, field)
            rule, holds = _FIELDS[field]
            if not holds(value):
                raise fault(f"{field} of {name} must be {rule}", spelt, field)
        tenant = Tenant(name, table.get("weight", 1), table.get("max_requests"))
        for key in table["keys"]:
            if type(key) is not str or not _is_key(key.strip()):
                raise fault(f"a key of {name} must be {_KEY_RULE}", spelt, "keys", str(key) or '""')
            if (owner := owners.setdefault(_digest(key.strip()), tenant)) != tenant:
                raise fault(f"{name} has a key that {owner.name} has too", spelt, "keys", key)
    if any("admin" in table for table in tables.values()):
        log.warning("%s: this version does not act on admin", source)
    return owners


def _line_of(text: str, words: tuple[str, ...]) -> int:
    """Where the last of these words stands, each following the one before. tomllib does not say."""
    text = re.sub(r"(?m)(^|\s)#.*", r"\1", text)
    at = 0
    for word in words:
        pattern = rf"(?<![\w-]){re.escape(word)}[\"']?\s*[\].=,]"
        if found := re.compile(pattern).search(text, at):
            at = found.start()
    return text.count("\n", 0, at) + 1


def _read_key_file(path: str) -> Owners:
    """A key on each line. Comments alone admit nobody, so that the last key can be revoked."""
    source = f"--api-key-file {path}"
    lines = _read_text(source, path).split("\n")
    filled = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}
    owners: Owners = {}
    for number, line in (filled or {1: ""}).items():
        if not line.startswith("#"):
            owners |= _lone_key(f"{source}, line {number}", line)
    if not owners:
        log.warning("%s has only comments, so every call is refused", source)
    return owners


def _lone_key(source: str, key: str) -> Owners:
    """An empty one is most likely a secret that failed to arrive, and must not open the door."""
    if not _is_key(key):
        raise HeadwayError(f"{source}: it must hold {_KEY_RULE}")
    return {_digest(key): Tenant(DEFAULT_TENANT)}


def _read_text(source: str, path: str) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise HeadwayError(f"{source}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise HeadwayError(f"{source}, line {line}: it is not UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise HeadwayError(f"{source} is larger than {MAX_FILE_BYTES >> 20} MiB")
    return text


def _is_key(text: str) -> bool:
    return len(text) <= MAX_KEY_LENGTH and re.fullmatch("[!-~]+", text) is not None


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
