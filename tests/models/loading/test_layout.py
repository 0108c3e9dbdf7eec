"""The list of tensors that a checkpoint is checked against."""

from unittest import mock

import pytest

from headway.models.loading.layout import Layout
from headway.models.loading.source import ModelConfig
from tests.support import families


@pytest.mark.parametrize("fixture", families.EXPECTED)
def test_the_list_has_what_every_recipe_reads(fixture):
    config = ModelConfig(families.DATA / fixture)
    spec = config.spec
    for names in config.family.tensor_names:
        layout = Layout(spec, config.family._replace(tensor_names=(names,)))
        parts = [layout.ends(), *map(layout.layer, range(spec.layers))]
        parts += [
            layout.expert(at, one) for at in spec.sparse_layers for one in range(spec.experts)
        ]
        read = {}
        for recipe in (recipe for part in parts for recipe in part.values()):
            read |= recipe.needs
        assert layout.needs() == read


def test_listing_makes_the_recipes_of_one_expert_in_each_layer(tmp_path):
    config = ModelConfig(families.write_full_size(tmp_path, "DeepSeek-V3"))
    layout = Layout(config.spec, config.family)
    with mock.patch.object(layout, "expert", wraps=layout.expert) as expert:
        layout.needs()
    assert expert.call_count == len(config.spec.sparse_layers)
