"""The weights of a gated DeltaNet layer."""

import numpy as np

from headway.models.loading import stored
from headway.models.spec import ModelSpec
from headway.ops.delta import DeltaShape
from headway.weights.codecs import plain
from headway.weights.recipes import Matrix, Recipes, combine, floats, join_rows


def gated_delta(spec: ModelSpec, prefix: str, shape: DeltaShape) -> Recipes:
    large = {
        name: stored.stack(spec, f"{prefix}{name}.weight", size)
        for name, size in spec.delta_matrices(shape).items()
    }
    by_head = shape.value_heads, spec.hidden_size
    ba = join_rows(*(plain.stack(f"{prefix}in_proj_{part}.weight", by_head) for part in "ba"))
    taps = floats(f"{prefix}conv1d.weight", (shape.channels, 1, shape.taps))
    return {
        "qkvz": Matrix(join_rows(large["in_proj_qkv"], large["in_proj_z"]), "sensitive"),
        "out": Matrix(large["out_proj"]),
        "ba": Matrix(ba, "precise"),  # An error in a decay adds up over tokens.
        "convolution": combine(lambda values: np.ascontiguousarray(values[:, 0].T), taps),
        "a_log": floats(f"{prefix}A_log", (shape.value_heads,)),
        "dt_bias": floats(f"{prefix}dt_bias", (shape.value_heads,)),
        # It is never zero-centred, whatever the model's other norms are.
        "gated_norm": floats(f"{prefix}norm.weight", (shape.value_size,)),
    }
