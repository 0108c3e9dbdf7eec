"""How a model writes a chat: its template, its tool calls, its thoughts and its answers."""

from pathlib import Path
from typing import Any

from headway.router.settings import Presenting
from headway.router.text import thoughts
from headway.router.text.chat_template import Chat, ChatTemplate
from headway.router.text.efforts import Efforts
from headway.router.text.fitting import Fitter
from headway.router.text.json_text import read_object
from headway.router.text.tool_formats import find_format
from headway.router.text.tools import ToolUse, plan_tools
from headway.router.text.wrappers import Wrapper, find_wrapper
from headway.v1.inference_pb2 import GenerateRequest


class Dialect:
    def __init__(self, folder: Path, presenting: Presenting) -> None:
        self.template = ChatTemplate(folder, presenting.chat_template)
        self.sources = self.template.source + self.template.tool_source
        self.tool_format = find_format(presenting.tool_format, self.template.tool_source)
        self.thought_format = thoughts.find_format(presenting.reasoning_format, self.sources)
        self.efforts = Efforts(self.template)
        self._fitter = Fitter(self.template, self.tool_format)
        self._wrapper, self._wraps_always = find_wrapper(self.template)

    def variables(self, request: GenerateRequest) -> dict[str, Any]:
        """What the request sets in the template."""
        given = read_object(request.chat_template_kwargs or "{}", "chat_template_kwargs")
        return self.efforts.variables(request.reasoning_effort, given)

    def wrapper_for(self, request: GenerateRequest) -> Wrapper | None:
        """A constraint that spells the wrapper's tags asks for them as text."""
        if self._wrapper is None or not request.messages:
            return None
        if any(
            self._wrapper.opener in t
            for t in (request.regex, request.grammar, *request.choice.texts)
        ):
            return None
        if self._wraps_always:
            return self._wrapper
        variables = self.variables(request)
        return (
            self._wrapper if variables.get("thinking") or variables.get("enable_thinking") else None
        )

    def plan_tools(self, request: GenerateRequest) -> ToolUse | None:
        return plan_tools(request, self.tool_format, self.template.tool_source)

    def render(
        self, chat: Chat, tools: ToolUse | None, begun: str
    ) -> tuple[str, thoughts.Thinking | None]:
        """The prompt's text. `begun` is the start of the answer, if the model is to continue it."""
        text = self._fitter.render(chat)
        thinking = thoughts.thinking_after(self.thought_format, text, begun)
        is_thinking = thinking is not None and thinking.is_open
        if tools and tools.format and tools.is_primed and not is_thinking:
            text += tools.format.openers[0]
            thinking = None
        return text, thinking
