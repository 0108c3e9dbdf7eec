"""Reads config.json so that no field is ignored in silence."""

import json
import math
from typing import Any

from headway.common.errors import HeadwayError

# Fields that have no bearing on the forward pass at inference.
_INERT = {
    "_attn_implementation_autoset",
    "_name_or_path",
    "architectures",
    "attention_dropout",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "initializer_range",
    "output_router_logits",
    "pad_token_id",
    "router_aux_loss_coef",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


class Config:
    """A null field counts as absent."""

    def __init__(self, fields: dict[str, Any], prefix: str = "") -> None:
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._prefix = prefix
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._fields.get(name, default)

    def count(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise self._refuse(name, "it must be a positive whole number")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._refuse(name, "it must be a positive number")
        return float(value)

    def switch(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self._refuse(name, "it must be true or false")
        return value

    def expect(self, name: str, *supported: Any) -> None:
        """Refuses the field unless it is absent or has one of these values."""
        if self.get(name) is not None and self.get(name) not in supported:
            choices = " or ".join(json.dumps(value) for value in supported)
            raise self._refuse(name, f"only {choices} is supported" if choices else "unsupported")

    def rope_theta(self, default: float) -> float:
        """Reads plain rotary embedding, in the older or the transformers 5 spelling."""
        theta = self.number("rope_theta", default)
        self.expect("partial_rotary_factor", 1)
        for name in ("rope_scaling", "rope_parameters"):
            fields = self.get(name, {})
            if not isinstance(fields, dict):
                raise self._refuse(name, "it must be an object")
            rope = Config(fields, f"{name}.")
            rope.expect("rope_type", "default")
            rope.expect("type", "default")
            rope.expect("partial_rotary_factor", 1)
            theta = rope.number("rope_theta", theta)
            for unread in rope.unread():
                rope.expect(unread)
        return theta

    def unread(self) -> list[str]:
        return sorted(self._fields.keys() - self._read - _INERT)

    def _refuse(self, name: str, rule: str) -> HeadwayError:
        value = json.dumps(self._fields[name])[:200] if name in self._fields else "missing"
        return HeadwayError(f"config.json: {self._prefix}{name} is {value}: {rule}")
