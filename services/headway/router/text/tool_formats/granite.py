"""Granite 3: <|tool_call|>[{"name": ..., "arguments": ...}, ...]"""

from headway.router.text.tool_formats.format import JSON_LIST, ToolFormat

OPENER = "<|tool_call|>"

FORMAT = ToolFormat(
    name="granite",
    is_in=lambda template: OPENER in template,
    openers=(OPENER, "<tool_call>"),  # It often spells the second.
    shape=JSON_LIST,
)
