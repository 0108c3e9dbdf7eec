"""Requests of the shapes that coding agents send when nothing is configured."""

PATCH_GRAMMAR = r"""start: begin change+ end
begin: "*** Begin Patch" LF
end: "*** End Patch" LF?

change: added | deleted | updated
added: "*** Add File: " path LF new_line+
deleted: "*** Delete File: " path LF
updated: "*** Update File: " path LF (place | line)*

path: /(.+)/
new_line: "+" /(.*)/ LF -> new
place: ("@@" | "@@ " /(.+)/) LF
line: ("+" | "-" | " ") /(.*)/ LF

%import common.LF
"""
PATCH = '*** Begin Patch\n*** Update File: a.py\n@@ f\n-x = "\\"\n+x = 1\n*** End Patch\n'
APPLY_PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR},
}
_COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
_CACHED = {"cache_control": {"type": "ephemeral"}}

CODEX = {
    "instructions": "You write code.",
    "input": [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": "Hi"}]}
        for role in ("developer", "user")
    ],
    "tools": [
        {"type": "function", "name": "exec_command", "strict": False, "parameters": _COMMAND},
        APPLY_PATCH,
        {"type": "tool_search", "execution": "client", "description": "Finds tools."},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "7",
    "client_metadata": {"window": "1"},
}
CLAUDE_CODE = {
    "system": [{"type": "text", "text": "You write code."} | _CACHED],
    "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"} | _CACHED]}],
    "tools": [{"name": "Bash", "description": "Runs it.", "input_schema": _COMMAND}],
    "metadata": {"user_id": '{"device_id": "1", "session_id": "2"}'},
    "max_tokens": 32_000,
    "thinking": {"type": "enabled", "budget_tokens": 31_999},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
}
