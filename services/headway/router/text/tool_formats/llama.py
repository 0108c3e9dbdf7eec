"""Llama 3: the whole answer is {"name": ..., "parameters": ...}"""

from headway.router.text.tool_formats.format import Shape, ToolFormat

OPENER = "<|python_tag|>"


def _is_in(template: str) -> bool:
    """A template that goes through calls, but writes no markup for them, counts as this too."""
    if "arguments" not in template:
        return "tool_calls" in template
    return '\'{"name": "\'' in template and '"parameters": \'' in template


FORMAT = ToolFormat(
    name="llama",
    is_in=_is_in,
    openers=(OPENER,),
    shape=Shape(start="", after_name='", "parameters": ', between_calls="; ", end=""),
    is_bare=True,
    is_single=True,
)
