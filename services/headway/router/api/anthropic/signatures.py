"""A thought's signature. It is never checked, but clients do not send a thought back without it."""

import base64
import hashlib

_CARRIER = "thought:"


def signature(thought: str, *, is_hidden: bool) -> str:
    """That of a hidden thought carries it, so that the model has it again at the next turn."""
    if not thought:
        return ""
    data = thought.encode()
    return (
        _CARRIER + base64.b64encode(data).decode()
        if is_hidden
        else hashlib.sha256(data).hexdigest()
    )


def hidden_thought(signature: str) -> str:
    """Empty if the signature is another server's."""
    try:
        _, data = signature.split(_CARRIER)
        return base64.b64decode(data).decode()
    except ValueError:
        return ""
