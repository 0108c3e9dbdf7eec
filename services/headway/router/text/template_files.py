"""Finds the source of a model's chat templates."""

import json
import re
from pathlib import Path
from typing import Any

import jinja2

from headway.common.model.model_files import read_json

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*\{\s*"|"\{[{%#])')


def model_templates(folder: Path) -> dict[str, str]:
    """By name. Files take the place of all that tokenizer_config.json has."""
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates/tool_use.jinja",
    }
    if found := {
        name: path.read_text("utf-8-sig") for name, path in files.items() if path.is_file()
    }:
        return found
    for name in ("tokenizer_config.json", "chat_template.json"):  # A processor saves the second.
        if found := _named(read_json(folder / name, optional=True)):
            return found
    return {}


def _named(config: dict[str, Any]) -> dict[str, str]:
    """Its `chat_template` is one template, a list of named ones, or an object of them."""
    given = config.get("chat_template")
    if isinstance(given, list):
        given = {str(e.get("name")): e.get("template") for e in given if isinstance(e, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: source for name, source in named.items() if isinstance(source, str) and source}


def given_templates(override: str) -> dict[str, str]:
    """By name. `override` is a file's path, or a template itself."""
    source = override
    if not _is_jinja(override):
        source = Path(override).read_text("utf-8-sig")
    named = {"default": source}
    # Such as chat_template.json, tokenizer_config.json, or a field of one.
    if override.endswith(".json") or _JSON_START.match(source):
        try:
            value = json.loads(source)
        except (ValueError, RecursionError) as error:
            raise jinja2.TemplateError(f"it is not valid JSON: {error}") from None
        named = _named(value if isinstance(value, dict) else {"chat_template": value})
    if "default" not in named:
        raise jinja2.TemplateError("it is JSON without a default chat_template")
    for source in named.values():
        if not source.strip():
            raise jinja2.TemplateError("the file is empty")
        if not _is_jinja(source):
            raise jinja2.TemplateError(
                f"it holds only the text {source.strip()[:40]!r}, which would be every chat's "
                "prompt: give a template's Jinja source, and not its name"
            )
    return named


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
