"""Finds the source of a model's chat templates."""

from pathlib import Path

import jinja2

from headway.common.model_files import read_json


def read_templates(folder: Path, override: str | None) -> dict[str, str]:
    """By name. `override` is a file's path, or a template itself."""
    return _sources(folder) if override is None else {"default": _given(override)}


def _sources(folder: Path) -> dict[str, str]:
    """By name. Files take the place of all that tokenizer_config.json has."""
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates/tool_use.jinja",
    }
    if found := {
        name: path.read_text("utf-8-sig") for name, path in files.items() if path.is_file()
    }:
        return found
    given = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    return {
        str(entry.get("name")): entry["template"]
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("template"), str)
    }


def _given(override: str) -> str:
    if "{{" in override or "{%" in override:
        return override
    if not (source := Path(override).read_text("utf-8-sig")).strip():
        raise jinja2.TemplateError("the file is empty")
    return source
