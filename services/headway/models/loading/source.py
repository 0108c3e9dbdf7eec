"""A model: its family, its spec and its checked weights. Nothing here needs Paddle."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Literal

from headway.common.errors import HeadwayError
from headway.common.model.model_files import (
    config_digest,
    end_token_ids,
    read_config,
    read_generation_config,
)
from headway.common.sampling import MODEL_DEFAULTS
from headway.models.families import FAMILIES
from headway.models.families.config import Config
from headway.models.families.family import Family
from headway.models.families.quantization import add_quantization
from headway.models.loading.layout import Layout, unused_names
from headway.models.spec import ModelSpec
from headway.weights.sources.checkpoint import Checkpoint
from headway.weights.sources.dummy import DummyTensors
from headway.weights.tensors import Tensors

# Fields of generation_config.json that are used, or that ask nothing of a server.
_GENERATION_FIELDS = {
    *MODEL_DEFAULTS,
    "_from_model_config",
    "bos_token_id",
    "do_sample",
    "eos_token_id",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "transformers_version",
    "use_cache",
}
_DUMMY = "the weights are random (--load-format dummy), so the output means nothing"


class ModelConfig:
    """What the configs alone tell, so that a model can be refused before its weights download."""

    def __init__(self, folder: Path) -> None:
        fields = read_config(folder)
        config = Config(fields)
        path, generation = read_generation_config(folder)
        if path.name == "config.json":  # Its fields that are not applied are among the unread.
            config.ignore(*_GENERATION_FIELDS)
            generation = {}
        self.family = _family(config)
        text_unread: list[str] = []
        whole = self.family.multimodal
        if whole is not None and config.get("model_type") == whole.model_type:
            config.ignore(*whole.other_fields)
            spec, text_unread = _read_text_part(self.family, config)
        else:
            config.expect("text_config")
            spec = add_quantization(config, self.family.read_spec(config), self.family.quantization)
        self.spec = spec
        self.digest = config_digest(fields)
        self.unread = config.unread() + text_unread
        self.end_ids = end_token_ids(folder)
        self.unapplied = sorted(generation.keys() - _GENERATION_FIELDS)


class ModelSource:
    """The `tensors` are just those that the config implies, and the `layout` tells their use."""

    def __init__(
        self, folder: Path, load_format: Literal["safetensors", "dummy"] = "safetensors"
    ) -> None:
        self.config = ModelConfig(folder)
        spec, family = self.config.spec, self.config.family
        self.tensors: Tensors
        self.files: list[Path] = []
        if load_format == "dummy":
            self.layout = Layout(spec, family)
            shapes = {name: stored.shape for name, stored in self.layout.needs().items()}
            self.tensors = DummyTensors(shapes, zero_centred_norms=spec.zero_centred_norms)
            self._weight_warnings = [_DUMMY]
        else:
            checkpoint = Checkpoint(folder, functools.partial(unused_names, spec, family))
            self.tensors, self.files = checkpoint, checkpoint.files
            self.layout = Layout(spec, family, checkpoint.entries)
            needs = self.layout.needs(most=len(checkpoint.entries))  # More would fail anyway.
            self._weight_warnings = checkpoint.check(needs)

    def warnings(self) -> list[str]:
        warnings = []
        if self.config.unread:
            warnings.append(
                f"config.json has unknown fields, which are ignored: {self.config.unread}"
            )
        if self.config.unapplied:
            warnings.append(
                f"generation_config.json has fields that are not applied: {self.config.unapplied}"
            )
        return warnings + self._weight_warnings


def _read_text_part(family: Family, config: Config) -> tuple[ModelSpec, list[str]]:
    """The spec of a multimodal model's text part, and those of its fields that are unknown."""
    text = config.section("text_config")
    text.expect("model_type", family.model_type)
    quantization = config.get("quantization_config")
    if quantization is not None:
        text.expect("quantization_config", quantization)
    spec = family.read_spec(text)
    tied = config.switch("tie_word_embeddings", spec.tied_head)
    for name in config.unread():
        if not _gives_spec(family, config.get("text_config") | {name: config.peek(name)}, spec):
            raise config.refuse(name, "it belongs in text_config, which says otherwise")
    spec = add_quantization(text if quantization is None else config, spec, family.quantization)
    unread = [f"text_config.{name}" for name in text.unread()]
    return dataclasses.replace(spec, tied_head=tied), unread


def _gives_spec(family: Family, fields: dict[str, Any], spec: ModelSpec) -> bool:
    try:
        return family.read_spec(Config(fields)) == spec
    except HeadwayError:
        return False


def _family(config: Config) -> Family:
    model_type, architectures = config.get("model_type"), config.get("architectures")
    for family in FAMILIES:
        # Tools that add or remove a vision tower often change only one of the two fields.
        own = family.architectures
        if model_type in [*own] and architectures in (None, *([one] for one in own.values())):
            return family
    names = (name for family in FAMILIES for name in family.architectures.values())
    supported = ", ".join(dict.fromkeys(names))
    raise HeadwayError(
        f"unsupported architecture {architectures!r} (model_type {model_type!r}); "
        f"supported: {supported}"
    )
