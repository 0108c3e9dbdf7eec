"""Names a block of tokens by everything that its keys and values depend on."""

import hashlib
from array import array

MIN_SHARED_TOKENS = 64  # A shorter prefix is not worth a fetch, a wait or a write to disk.


def extend_hashes(hashes: list[bytes], tokens: list[int], block_size: int, salt: str) -> None:
    """Adds the hashes of the full blocks of `tokens` that `hashes` lacks.

    Each covers the one before it, and the chain starts from the salt. SHA-256 keeps one tenant
    from making a prompt that collides with another's.
    """
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        before = hashes[-1] if hashes else hashlib.sha256(b"salt" + salt.encode()).digest()
        block = array("i", tokens[start : start + block_size]).tobytes()
        hashes.append(hashlib.sha256(b"link" + before + block).digest())


def short_name(digest: bytes) -> int:
    """What routers know a block by. A collision there costs a poor choice of rank, no more."""
    return int.from_bytes(digest[:8], "little")
