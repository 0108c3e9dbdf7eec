"""A model: its family, its spec and its checked weights. Nothing here needs Paddle."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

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
from headway.models.families.family import HEAD, Family, TensorNames
from headway.models.families.quantization import add_quantization
from headway.models.loading.checkpoint import Checkpoint
from headway.models.loading.dummy import DummyTensors
from headway.models.loading.tensors import FP8_SCALES, LoadFormat, Shape, Tensors
from headway.models.loading.weights import (
    LayerReader,
    find_names,
    layer_shapes,
    precise_names,
    unused_names,
)
from headway.models.spec import ModelSpec
from headway.ops.bfloat16 import Bits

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

    @property
    def spec_digest(self) -> str:
        """Unlike `digest`, it is the same for configs that say the same in other words."""
        fields = dataclasses.asdict(self.spec)
        fields["sparse_layers"] = sorted(self.spec.sparse_layers)
        fields["windowed_layers"] = sorted(self.spec.windowed_layers)
        fields["recurrent_layers"] = sorted(self.spec.recurrent_layers)
        fields["rope_type"] = type(self.spec.rope).__name__
        fields["model_type"] = self.family.model_type
        return config_digest(fields)


class ModelSource:
    def __init__(self, folder: Path, load_format: LoadFormat = "safetensors") -> None:
        self.config = ModelConfig(folder)
        spec, family = self.config.spec, self.config.family
        unused = functools.partial(unused_names, spec, family)
        checkpoint = None if load_format == "dummy" else Checkpoint(folder, unused)
        present = {} if checkpoint is None else checkpoint.entries
        names = find_names(spec, family, present)
        # A tied table may be stored under either name, or under both.
        self._tables = [names.embedding, HEAD]
        if spec.tied_head:
            self._tables = [name for name in self._tables if name in present] or [names.embedding]
        self.files = [] if checkpoint is None else checkpoint.files
        self.tensors: Tensors = checkpoint or DummyTensors(
            self._shapes(names), zero_centred_norms=spec.zero_centred_norms
        )
        self.layers = LayerReader(spec, family, names, self.tensors)
        self._weight_warnings = [_DUMMY] if checkpoint is None else self._check(checkpoint, names)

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

    def read_tables(self) -> list[Bits]:
        """The embedding and the output head, or one table that is both."""
        tables = [self.tensors.matrix(name) for name in self._tables]
        if self.config.spec.tied_head and len(tables) == 2 and np.array_equal(tables[0], tables[1]):
            tables.pop()
        return tables

    def _shapes(self, names: TensorNames, most: float = math.inf) -> dict[str, Shape]:
        """Of every tensor that is read, or of the first layers that have more than `most`."""
        spec = self.config.spec
        shapes: dict[str, Shape] = {names.final_norm: (spec.hidden_size,)}
        shapes |= dict.fromkeys(self._tables, (spec.vocab_size, spec.hidden_size))
        for layer in range(spec.layers):
            if len(shapes) <= most:
                shapes |= layer_shapes(spec, names, layer)
        return shapes

    def _check(self, checkpoint: Checkpoint, names: TensorNames) -> list[str]:
        """Requires just the tensors that the config implies. Returns warnings."""
        present = checkpoint.entries
        shapes = self._shapes(names, most=len(present))  # Beyond that, the check fails already.
        checkpoint.check(shapes)
        for name in sorted(present.keys() - shapes.keys() - checkpoint.unused):
            raise HeadwayError(f"the checkpoint has {name!r}, which this architecture does not use")
        others = shapes.keys() - precise_names(self.config.spec, names)
        rounded = [present[name] for name in others if not name.endswith(FP8_SCALES)]
        dtypes = {entry.dtype for entry in rounded if len(entry.shape) > 1} & {"F16", "F32"}
        return [f"the checkpoint's {dtype} weights are rounded to bfloat16" for dtype in dtypes]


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
