"""Reads config.json so that no field is ignored in silence."""

import json
import sys
from typing import Any

from headway.common.errors import HeadwayError
from headway.common.model.model_files import whole_numbers

# Fields that have no bearing on the forward pass at inference.
_INERT = {
    "_attn_implementation",
    "_attn_implementation_autoset",
    "_name_or_path",
    "architectures",
    "attention_dropout",
    "auto_map",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "initializer_range",
    "output_router_logits",
    "pad_token_id",
    "router_aux_loss_coef",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "use_cache",
}


class Config:
    """A null field counts as absent, except that `assume` leaves it null."""

    def __init__(self, fields: dict[str, Any], prefix: str = "") -> None:
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._nulls = fields.keys() - self._fields.keys()
        self._prefix = prefix
        self._read: set[str] = set()

    def assume(self, **defaults: Any) -> None:
        """Fills in fields that are left out, for which null has another meaning."""
        for name in defaults.keys() - self._nulls:
            self.fill(name, defaults[name])

    def fill(self, name: str, default: Any) -> None:
        """Fills in a field that is left out or null."""
        self._fields.setdefault(name, default)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._fields.get(name, default)

    def peek(self, name: str) -> Any:
        """Unlike `get`, it leaves the field unread."""
        return self._fields.get(name)

    def present_name(self, *names: str) -> str:
        """The first of a field's names that is present; the first of all if none is."""
        return next((name for name in names if name in self._fields), names[0])

    def count(
        self, name: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        value = whole_numbers(self.get(name, default))
        if type(value) is not int or not least <= value <= most:
            raise self.refuse(name, f"it must be a whole number from {least} to {most}")
        return value

    def number(self, name: str, default: float | None = None, *, above: float = 0) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not above < value <= sys.float_info.max:
            raise self.refuse(name, f"it must be a number above {above:g}")
        return float(value)

    def indices(self, name: str) -> frozenset[int]:
        value = whole_numbers(self.get(name, []))
        if not isinstance(value, list) or any(type(index) is not int for index in value):
            raise self.refuse(name, "it must be a list of whole numbers")
        return frozenset(value)

    def section(self, name: str) -> "Config":
        fields = self.get(name, {})
        if not isinstance(fields, dict):
            raise self.refuse(name, "it must be an object")
        return Config(fields, f"{self._prefix}{name}.")

    def switch(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.refuse(name, "it must be true or false")
        return value

    def expect(self, name: str, *supported: Any) -> None:
        """Refuses the field unless it is absent or has one of these values, if any are given."""
        if self.get(name) is not None and self.get(name) not in supported:
            choices = " or ".join(json.dumps(value) for value in supported)
            raise self.refuse(name, f"only {choices} is supported" if choices else "unsupported")

    def ignore(self, *names: str) -> None:
        """Marks fields that are known to have no bearing on this family's forward pass."""
        self._read.update(names)

    def unread(self) -> list[str]:
        return sorted(self._fields.keys() - self._read - _INERT)

    def refuse(self, name: str, rule: str) -> HeadwayError:
        value = json.dumps(self._fields[name])[:200] if name in self._fields else "missing"
        return HeadwayError(f"config.json: {self._prefix}{name} is {value}: {rule}")
