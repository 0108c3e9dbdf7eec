"""With `--quantize int4`, which layers' experts keep 8 bits, and the memory planned for them."""

import numpy as np
import pytest

from headway.engine.memory import weight_bytes
from headway.engine.settings import Compute
from headway.models.loading.source import ModelSource
from headway.ops.cpu import CpuOps
from tests.support import tiny
from tests.support.ops import lone_rank

# Whole groups and panels, so that no padding is stored.
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
SHAPE |= {"num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.parametrize(
    ("layers", "activations", "wide"),
    [(12, "auto", [0, 11]), (12, "float32", []), (11, "auto", [])],
)
def test_the_first_and_last_of_a_deep_model(tmp_path, layers, activations, wide):
    source = ModelSource(tiny.write(tmp_path, num_hidden_layers=layers, **SHAPE))
    spec, compute = source.config.spec, Compute(quantize="int4", activations=activations)
    model, _ = lone_rank(source, CpuOps(1, precision=compute.precision), 8)
    held = 0
    for layer in model.spec.sparse_layers:
        slots = model.expert_slots(layer)
        for stack in slots.matrices.values():
            assert stack.format == ("int8" if layer in wide else "int4")
            assert stack.rounds_inputs == (activations == "auto")
            held += np.prod(stack.tensor.shape)
    assert weight_bytes(spec, 2, compute) - weight_bytes(spec, 0, compute) == held
