"""Writes a tiny random Granite MoE checkpoint, with a byte-level tokenizer and a chat template."""

import json
import re

import numpy as np

from headway.models.families import granite
from headway.models.families.config import Config
from headway.models.loading.layout import Layout
from headway.ops import bfloat16

SPECIAL = ["<|end|>", "<|role|>", "<|say|>"]
END, ROLE, SAY = 256, 257, 258
VOCAB = 259
CONFIG = {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "vocab_size": VOCAB,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 2,
    "hidden_size": 72,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_local_experts": 32,
    "num_experts_per_tok": 5,
    "intermediate_size": 20,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.9,
    "logits_scaling": 0.5,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "tie_word_embeddings": True,
    "eos_token_id": END,
}
TEMPLATE = (
    "{% for m in messages %}<|role|>{{ m.role }}<|say|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant<|say|>{% endif %}"
)


def tensors(seed=0, **changes):
    """With no head of its own, even if it is untied."""
    spec = granite.read_spec(Config(CONFIG | changes))
    return draw(spec, granite.FAMILY, seed, head=False)


def skewed_tensors():
    """The routers' scores spread more for the first ten experts, so those are chosen most."""
    weights = tensors()
    for name, values in weights.items():
        if "router" in name:
            values[:10] *= 8
    return weights


# A layer's tensors are drawn in this order, so that a model's weights, on which the tests' limits
# of error rest, do not follow the order in which the loader happens to list them.
DRAWING_ORDER = (
    "input_layernorm",
    r"self_attn\.[qkv]_proj\.weight",
    r"kv_a_proj|kv_b_proj|o_proj\.weight|in_proj_qkv|in_proj_z|out_proj",
    "q_a_proj",
    "q_b_proj",
    r"self_attn\.._proj\.bias",
    "self_attn|linear_attn",
    "^(?!.*shared_expert)",
    "shared_expert",
)


def _place(name):
    return next(at for at, pattern in enumerate(DRAWING_ORDER) if re.search(pattern, name))


def draw(spec, family, seed=0, *, head):
    """Float32 values that bfloat16 holds exactly."""
    shapes = {
        "model.embed_tokens.weight": (spec.vocab_size, spec.hidden_size),
        "model.norm.weight": (spec.hidden_size,),
    }
    for layer in range(spec.layers):
        needs = Layout(spec, family).layer_needs(layer)
        shapes |= {name: needs[name].shape for name in sorted(needs, key=_place)}
    if head:
        shapes["lm_head.weight"] = (spec.vocab_size, spec.hidden_size)
    rng, values = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        drawn = rng.normal(size=shape)
        drawn = 1 + drawn / 10 if len(shape) == 1 else drawn / np.sqrt(shape[-1])
        values[name] = bfloat16.widen(bfloat16.narrow(drawn))
    return values


def write(folder, *, seed=0, weights=None, shards=1, dtype="BF16", **changes):
    folder.mkdir(parents=True, exist_ok=True)
    weights = tensors(seed, **changes) if weights is None else weights
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    write_tokenizer(folder)
    if shards == 1:
        save(folder / "model.safetensors", weights, dtype)
        return folder
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        save(folder / file, {n: v for n, v in weights.items() if files[n] == file}, dtype)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def write_tokenizer(folder):
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer()))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, "eos_token": SPECIAL[0]})
    )


def save(path, weights, dtype):
    header, body = {}, b""
    for name, values in weights.items():
        plain = {"F32": "<f4", "F16": "<f2", "I8": "i1", "U8": "u1", "F8_E4M3": "u1"}
        own = "U8" if values.dtype == np.uint8 else dtype  # The halves of an MXFP4 tensor.
        own = "F8_E4M3" if own == "U8" and f"{name}_scale_inv" in weights else own
        data = (bfloat16.narrow(values) if own == "BF16" else values.astype(plain[own])).tobytes()
        offsets = [len(body), len(body) + len(data)]
        header[name] = {"dtype": own, "shape": values.shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def _tokenizer():
    """Token i is byte i."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocab = {chr(b): b for b in shown} | {chr(256 + i): b for i, b in enumerate(hidden)}
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": 256 + i, "content": text, "special": True, **flags}
            for i, text in enumerate(SPECIAL)
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
