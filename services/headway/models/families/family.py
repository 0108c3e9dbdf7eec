"""What describes a model family, and the config fields that all families share."""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

from headway.models.families.config import Config
from headway.models.families.rope_config import read_rope, read_rotary_share
from headway.models.spec import ModelSpec

MAX_LAYERS = 1024
MAX_EXPERTS = 1 << 14


class TensorNames(NamedTuple):
    """The names that differ between checkpoints. A layer's come after `ROOT.layers.N.`."""

    router: str  # The matrix that scores the experts. It has nothing to do with `headway router`.
    # Gate, up and down, with {} for the expert; or two stacks of all experts, gate_up and down.
    experts: tuple[str, ...]
    bias: str = ""  # [experts], which only sways the choice of experts.
    bias_is_row: bool = False  # Its shape is then [1, experts].
    shared: str = "mlp.shared_experts"
    # The stacks are [experts, in, out] unless they are MXFP4, and gate and up alternate.
    interleaved: bool = False
    root: str = "model"  # All names but the head's begin with it.

    def of_layer(self, layer: int, part: str = "") -> str:
        return f"{self.root}.layers.{layer}.{part}"

    @property
    def stacked(self) -> bool:
        return len(self.experts) == 2

    def of_expert(self, expert: int) -> list[str]:
        return [part.format(expert) for part in self.experts]


PUBLISHED = TensorNames(
    "mlp.gate.weight",
    tuple(f"mlp.experts.{{}}.{part}_proj.weight" for part in ("gate", "up", "down")),
)
# How transformers 5 holds experts, and saves them with save_original_format=False.
STACKED = TensorNames("mlp.gate.weight", ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"))


class Multimodal(NamedTuple):
    """A model of which the family is the text part, whose fields are under `text_config`."""

    model_type: str
    architecture: str
    other_fields: tuple[str, ...]  # Of config.json, for the other parts.
    root: str = "model.language_model"  # In place of `TensorNames.root`.


class Family(NamedTuple):
    model_type: str
    architecture: str
    read_spec: Callable[[Config], ModelSpec]
    tensor_names: tuple[TensorNames, ...] = (PUBLISHED, STACKED)
    interleaved_rotary: bool = False  # It turns columns (0, 1), (2, 3), ... of a head.
    unused: str = ""  # A pattern for the names of published tensors that serving does not need.
    # A tensor that marks a layer beyond the last as a prediction head, which is not needed either.
    prediction_mark: str = ""
    quantization: Literal["fp8", "mxfp4"] = "fp8"  # What a quantised checkpoint must be.
    other_types: tuple[str, ...] = ()  # Further values of `model_type`.
    multimodal: Multimodal | None = None

    @property
    def architectures(self) -> dict[str, str]:
        """By `model_type`."""
        found = dict.fromkeys((self.model_type, *self.other_types), self.architecture)
        if self.multimodal:
            found[self.multimodal.model_type] = self.multimodal.architecture
        return found


def read_dense(
    config: Config,
    *,
    epsilon: float,
    theta: float,
    tied: bool = False,
    partial_rotary: bool = False,
    multimodal: bool = False,
    own: Container[str] = (),
) -> ModelSpec:
    """The model as if no layer had experts. The family gives its defaults.

    Biases and windows are refused, except for the fields that the family reads on its `own`.
    """
    config.expect("hidden_act", "silu")
    for bias in ("attention_bias", "mlp_bias", "use_bias"):
        if bias not in own:
            config.expect(bias, False)
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden_size // heads)
    layers = config.count("num_hidden_layers", most=MAX_LAYERS)
    rope = read_rope(config, theta, multimodal=multimodal)
    context = rope.context_length(config.count("max_position_embeddings"))
    if "sliding_window" not in own and config.count("sliding_window", context) < context:
        raise config.refuse("sliding_window", f"it must span the context of {context} tokens")
    if "layer_types" not in own and config.get("layer_types") not in (
        None,
        ["full_attention"] * layers,
    ):
        raise config.refuse("layer_types", 'only "full_attention" is supported')
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        context_length=context,
        layers=layers,
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        rotary_size=int(head_size * read_rotary_share(config, partial=partial_rotary)),
        dense_size=config.count("intermediate_size"),
        norm_epsilon=config.number("rms_norm_eps", epsilon),
        rope=rope,
        tied_head=config.switch("tie_word_embeddings", tied),
        attention_scale=head_size**-0.5,
    )


def layers_of_type(
    config: Config, spec: ModelSpec, kind: str, usual: Iterable[int]
) -> frozenset[int]:
    """By `layer_types`, or else the `usual` ones. All the others must have full attention."""
    if (types := config.get("layer_types")) is None:
        return frozenset(usual)
    if not isinstance(types, list) or any(one not in ("full_attention", kind) for one in types):
        raise config.refuse("layer_types", f'each must be "full_attention" or "{kind}"')
    if len(types) != spec.layers:
        raise config.refuse("layer_types", f"there must be {spec.layers}, one for each layer")
    return frozenset(layer for layer, one in enumerate(types) if one == kind)


def add_windows(config: Config, spec: ModelSpec, window: int, usual: Iterable[int]) -> ModelSpec:
    """Gives the window to the layers that `layer_types` names, or else to the `usual` ones.

    A `window` of 0 is none.
    """
    layers = layers_of_type(config, spec, "sliding_attention", usual if window else ())
    if layers and not window:
        raise config.refuse("layer_types", "sliding attention needs a sliding_window")
    if not layers or window >= spec.context_length:
        return spec
    if len(layers) == spec.layers:
        raise config.refuse("sliding_window", "at least one layer must have full attention")
    return replace(spec, window=window, windowed_layers=layers)


def add_experts(config: Config, spec: ModelSpec, count_name: str, size: int) -> ModelSpec:
    """Gives every layer experts of this size. `count_name` is the field that says how many."""
    return replace(
        spec,
        sparse_layers=frozenset(range(spec.layers)),
        experts=read_experts(config, count_name),
        top_k=config.count("num_experts_per_tok"),
        expert_size=size,
    )


def read_experts(config: Config, name: str) -> int:
    """transformers also takes the count under other families' names."""
    return config.count(
        config.present_name(name, "num_experts", "num_local_experts"), most=MAX_EXPERTS
    )
