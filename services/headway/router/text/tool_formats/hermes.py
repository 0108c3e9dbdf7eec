"""Hermes, Qwen2.5, Qwen3 and ERNIE 4.5: <tool_call>{"name": ..., "arguments": ...}</tool_call>"""

from headway.router.text.tool_formats.format import Shape, ToolFormat

OPENER, CLOSER = "<tool_call>", "</tool_call>"

FORMAT = ToolFormat(
    name="hermes",
    is_in=lambda template: OPENER in template,
    openers=(OPENER,),
    closer=CLOSER,
    shape=Shape(
        start="",
        before_name='\n{"name": "',
        after_arguments=f"}}\n{CLOSER}",
        between_calls=f"\n{OPENER}",
        end="",
    ),
    named_openers=('{"name": "%s"', '{"name":"%s"'),
)
