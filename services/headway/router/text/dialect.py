"""How a model writes a chat: its template, its tool calls and its thoughts."""

from dataclasses import replace
from pathlib import Path

from headway.router.settings import Presenting
from headway.router.text import thoughts
from headway.router.text.chat_template import Chat, ChatTemplate
from headway.router.text.efforts import Efforts
from headway.router.text.tool_formats import find_format
from headway.router.text.tool_history import fit_history
from headway.router.text.tools import ToolUse, plan_tools
from headway.v1.inference_pb2 import GenerateRequest


class Dialect:
    def __init__(self, folder: Path, presenting: Presenting) -> None:
        self.template = ChatTemplate(folder, presenting.chat_template)
        self.sources = self.template.source + self.template.tool_source
        self.tool_format = find_format(presenting.tool_format, self.template.tool_source)
        self.thought_format = thoughts.find_format(presenting.reasoning_format, self.sources)
        self.efforts = Efforts(self.template)

    def plan_tools(self, request: GenerateRequest) -> ToolUse | None:
        return plan_tools(request, self.tool_format, self.template.tool_source)

    def render(
        self, chat: Chat, tools: ToolUse | None, begun: str
    ) -> tuple[str, thoughts.Thinking | None]:
        """The prompt's text. `begun` is the start of the answer, if the model is to continue it."""
        messages = fit_history(
            list(chat.messages), self.tool_format, self.template.source_for(chat)
        )
        text = self.template.render(replace(chat, messages=messages))
        thinking = thoughts.thinking_after(self.thought_format, text, begun)
        is_thinking = thinking is not None and thinking.is_open
        if tools and tools.forced and tools.format and tools.format.writes_list and not is_thinking:
            text += tools.format.openers[0]  # A list of calls is what it has learnt to write next.
            thinking = None
        return text, thinking
