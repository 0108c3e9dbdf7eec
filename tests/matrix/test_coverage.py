"""The matrix has the rows, columns and traits that it is meant to have."""

import pytest
from tokenizers import Tokenizer

from headway.models.families import FAMILIES
from headway.models.loading.source import ModelConfig
from tests.matrix import cells, checkpoints


@pytest.mark.parametrize("family", [family.model_type for family in FAMILIES])
def test_every_family_has_a_checkpoint(tmp_path, family):
    folder = checkpoints.write(tmp_path, family).folder
    assert ModelConfig(folder).family.model_type == family


def test_a_family_without_a_fixture_fails(tmp_path):
    with pytest.raises(AssertionError, match="newcomer has no fixture"):
        checkpoints.write(tmp_path, "newcomer")


@pytest.mark.parametrize(
    ("device", "known"),
    [
        ("cpu", {("native", None), ("native", "int8"), ("native", "int4"), ("paddle", None)}),
        ("gpu", {("native", None), ("paddle", None)}),
    ],
)
def test_no_known_column_drops_out(device, known):
    assert known <= {(compute.kernels, compute.quantize) for compute in cells.columns(device)}


def test_the_quick_cells_have_each_trait_and_its_opposite(tmp_path_factory):
    def traits(family):
        checkpoint = checkpoints.write(tmp_path_factory.mktemp(family), family)
        tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
        return {
            "a multiple of 32": checkpoint.vocab_size % 32 == 0,
            "padded": checkpoint.vocab_size > tokenizer.get_vocab_size(),
            "SentencePiece": "<0x00>" in checkpoint.ids,
            "several end tokens": len(checkpoint.end_ids) > 1,
            "tied": checkpoints.TRAITS[family].tied,
        }

    found = [traits(cell.family) for cell in cells.quick_cells("cpu")]
    for name in found[0]:
        assert {one[name] for one in found} == {True, False}, name
