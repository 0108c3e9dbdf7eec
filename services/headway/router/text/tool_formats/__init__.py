"""The ways in which models write tool calls, one module each."""

from headway.router.text.tool_formats import (
    deepseek,
    glm,
    granite,
    harmony,
    hermes,
    kimi,
    llama,
    mistral,
    qwen_xml,
)
from headway.router.text.tool_formats.format import ToolFormat

# A template gets the first that it fits, so those that use Hermes' tags come before Hermes.
_MODULES = (granite, qwen_xml, glm, hermes, mistral, deepseek, kimi, harmony, llama)
FORMATS: dict[str, ToolFormat] = {module.FORMAT.name: module.FORMAT for module in _MODULES}


def find_format(name: str, template: str) -> ToolFormat | None:
    if name != "auto":
        return FORMATS[name]
    return next((format for format in FORMATS.values() if format.is_in(template)), None)
