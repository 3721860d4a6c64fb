"""A place moves codes as it moves their weights, and can be undone."""

import pytest
import torch

import qplug
from qplug_export.gguf.places import ByHead, Place, Transposed, floats, paired, restored, swapped

FIRST, SECOND = swapped(8, 2).chunk(2)
# Each has its places, and the formats that stay codes.
CASES = {
    "rows": ([Place("q", paired(2, 8, 4))], {"Q4_1", "Q4_K"}),
    "split": ([Place("gate", FIRST), Place("up", SECOND, steps=(ByHead(2),))], {"Q4_1", "Q4_K"}),
    "whole blocks": ([Place("out", swapped(2, 2, 256), axis=1)], {"Q4_1", "Q4_K"}),
    "whole groups": ([Place("out", swapped(4, 2, 128), axis=1)], {"Q4_1"}),
    "half groups": ([Place("out", swapped(32, 2, 16), axis=1)], set()),
    "transposed": ([Place("k", FIRST, steps=(Transposed(),)), Place("v", SECOND)], set()),
}


@pytest.mark.parametrize("name", ["Q4_1", "Q4_K"])
@pytest.mark.parametrize("case", CASES)
def test_codes_stay_codes_while_whole_groups_move(case, name):
    (places, kept), codes = (
        CASES[case],
        qplug.round_weight(torch.randn(16, 1024), qplug.KNOWN_FORMATS[name], None),
    )
    pieces = [(place, place.apply(codes)) for place in places]
    for place, piece in pieces:
        assert torch.equal(floats(piece), place.apply(codes.dequantize()))
    back = restored(pieces)
    assert torch.equal(floats(back), codes.dequantize())
    assert isinstance(back, qplug.Codes) == (name in kept)
    if name in kept:
        torch.testing.assert_close({**vars(back), "format": 0}, {**vars(codes), "format": 0}, rtol=0, atol=0)
