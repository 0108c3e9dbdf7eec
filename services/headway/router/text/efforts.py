"""Gives a chat template a request's reasoning effort, as a level that the template knows."""

from typing import Any

from headway.common.errors import invalid
from headway.router.text.channels import CHANNEL
from headway.router.text.chat_template import GREETING, Chat, ChatTemplate

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
HARMONY_EFFORTS = ("low", "medium", "high")  # Its template prints any word.


class Efforts:
    """Some models know only two or three levels, and clients do not know which."""

    def __init__(self, template: ChatTemplate) -> None:
        self._is_harmony = CHANNEL in template.source
        self._known = [
            effort
            for effort in (HARMONY_EFFORTS if self._is_harmony else EFFORTS)
            if template.try_render(Chat(GREETING, variables=effort_variables(effort))) is not None
        ]

    def variables(self, effort: str, given: dict[str, Any]) -> dict[str, Any]:
        """Those that a request has `given` come first. They may name a level of the template's
        own."""
        if effort and effort not in EFFORTS:
            raise invalid(f"reasoning_effort must be one of {', '.join(EFFORTS)}")
        variables = (effort_variables(effort) if effort else {}) | given
        level = variables.get("reasoning_effort")
        if level in EFFORTS:
            variables["reasoning_effort"] = self._nearest(level)
        elif self._is_harmony and variables.pop("reasoning_effort", None):
            levels = ", ".join(EFFORTS)
            raise invalid(f"chat_template_kwargs: reasoning_effort must be one of {levels}")
        return variables

    def _nearest(self, effort: str) -> str:
        """Of two that are as near, the higher. A request to think never becomes `none`."""
        if effort in self._known:
            return effort
        wanted = EFFORTS.index(effort)
        levels = [level for level in reversed(self._known) if level != "none"]
        return min(levels, key=lambda level: abs(EFFORTS.index(level) - wanted), default=effort)


def effort_variables(effort: str) -> dict[str, Any]:
    thinks = effort != "none"  # Templates have two names for that switch.
    return {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
