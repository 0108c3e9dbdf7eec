"""Identifies the Python code and the libraries that decide the bits of a result."""

import ast
import hashlib
import sys
from collections.abc import Sequence, Set
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from headway.common.model import digest_records

PACKAGE = Path(__file__).parent.parent

# Modules that decide no bits, by file name, in whichever folder. One that is not listed counts,
# so forgetting a new module can only make two equal builds look different.
COMMON_PLUMBING = frozenset(
    {
        "block_hash",
        "code_digest",
        "digest_records",
        "duplex",
        "errors",
        "file_digests",
        "fingerprint",
        "hub",
        "logs",
        "main",
        "mesh_secret",
        "metrics",
        "addresses",
        "numa",
        "options",
        "probes",
        "process",
        "refusals",
        "reloading",
        "resources",
        "rpc",
        "settings",
        "cost",
        "tls",
        "tracing",
    }
)


def code_digest(packages: Sequence[str], plumbing: Set[str], *, with_common: bool = True) -> str:
    """Comments, docstrings, layout and folders play no part."""
    sources = {
        path: path.read_bytes()
        for package in (("common", *packages) if with_common else packages)
        for path in sorted((PACKAGE / package).rglob("*.py"))
    }
    skipped = COMMON_PLUMBING | plumbing
    # Parsing takes a tenth of a second, so its result is kept where Python keeps its own.
    record = PACKAGE / "__pycache__" / f"{'-'.join(packages)}.digest".replace("/", ".")
    state = hashlib.sha256(repr([sys.version, sorted(skipped), sources]).encode()).hexdigest()
    if known := digest_records.read(record, state):
        return known
    modules = [
        f"{path.stem}\n{code}"
        for path, source in sources.items()
        if path.stem not in skipped and (code := _bare_code(source))
    ]
    digest = hashlib.sha256("\0".join(sorted(modules)).encode()).hexdigest()[:12]
    with suppress(OSError):
        digest_records.write(record, state, digest)
    return digest


def library_versions(*names: str) -> str:
    """With Python's own, since its arithmetic and its Unicode tables change between releases."""
    python = f"python {sys.version_info.major}.{sys.version_info.minor}"
    return " / ".join([python, *(f"{name} {version(name)}" for name in names)])


def _bare_code(source: bytes) -> str:
    return "\n".join(map(ast.dump, _bare(ast.parse(source).body)))


def _bare(body: list[ast.stmt]) -> list[ast.stmt]:
    """Without docstrings, and with our own imports in a form and an order that a move keeps."""
    imports: list[ast.stmt] = []
    statements = []
    for statement in body:
        if isinstance(statement, ast.ImportFrom) and (statement.module or "").startswith("headway"):
            parts = str(statement.module).split(".")
            module = "" if PACKAGE.joinpath(*parts[1:]).is_dir() else parts[-1]
            imports += [ast.ImportFrom(module, [name], 0) for name in statement.names]
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            if hasattr(statement, "body"):
                statement.body = _bare(statement.body)
            statements.append(statement)
    return sorted(imports, key=ast.dump) + statements
