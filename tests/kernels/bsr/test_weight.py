from dataclasses import replace

import pytest
import torch
from bsr_weights import PATTERNS, patterned_weight

from qplug_kernels.bsr.weight import BLOCK_SIZES, BsrWeight


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture
def weight():
    """40 x 40 in blocks of 16: two blocks in the first row, none in the second, and the corner."""
    mask = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 0, 1]], dtype=torch.bool)
    return BsrWeight.from_dense(torch.arange(1.0, 1601).view(40, 40), 16, mask)


def test_the_stored_layout(weight):
    assert torch.equal(weight.crow_indices, indices(0, 2, 2, 3))
    assert torch.equal(weight.col_indices, indices(0, 2, 2))
    assert weight.values[1, 1].tolist() == [*range(73, 81), *[0] * 8]
    assert weight.sparsity == pytest.approx(6 / 9)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("block", BLOCK_SIZES)
@pytest.mark.parametrize("shape", [(256, 384), (130, 257), (1, 1)])
def test_round_trips_lose_nothing(pattern, block, shape):
    weight, dense = patterned_weight(pattern, shape, block, torch.bfloat16)
    weight.validate()
    assert torch.equal(weight.to_dense(), dense)
    sparse = weight.to_torch()
    assert sparse.layout == torch.sparse_bsr
    assert torch.equal(sparse.to_dense()[: shape[0], : shape[1]], dense)
    assert torch.equal(BsrWeight.from_torch(sparse, shape).to_dense(), dense)


@pytest.mark.filterwarnings("ignore:Sparse BSR tensor support")
def test_packing_agrees_with_torch():
    ours, dense = patterned_weight("random", (128, 256), 32)
    theirs = BsrWeight.from_torch(dense.to_sparse_bsr(32))
    for name in ("crow_indices", "col_indices", "values"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Sparse BSR tensor support")
def test_other_tensors_are_refused():
    with pytest.raises(ValueError, match="to_sparse_bsr"):
        BsrWeight.from_torch(torch.ones(32, 32))
    with pytest.raises(ValueError, match="square"):
        BsrWeight.from_torch(torch.ones(32, 32).to_sparse_bsr((16, 32)))
    with pytest.raises(ValueError, match="block size"):
        BsrWeight.from_dense(torch.ones(32, 32), 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"crow_indices": indices(0, 2, 3)}, "crow_indices must be"),
        ({"crow_indices": indices(0, 2, 2, 3).long()}, "crow_indices must be"),
        ({"crow_indices": indices(1, 2, 2, 3)}, "must rise"),
        ({"crow_indices": indices(0, 2, 2, 4)}, "must rise"),
        ({"crow_indices": indices(0, 9, 2, 3)}, "must rise"),
        ({"crow_indices": indices(0, 2**31 - 1, -2, 3)}, "must rise"),
        ({"col_indices": indices(0, 2)}, "col_indices must be"),
        ({"col_indices": indices(0, 3, 2)}, "between 0 and 2"),
        ({"col_indices": indices(-1, 2, 2)}, "between 0 and 2"),
        ({"col_indices": indices(2, 0, 2)}, "ascend"),
        ({"col_indices": indices(2, 2, 2)}, "ascend"),
        ({"values": torch.ones(3, 16, 16)}, "zero outside"),
        ({"values": torch.zeros(3, 16, 16, dtype=torch.int16)}, "floating-point"),
        ({"values": torch.zeros(3, 16, 16, dtype=torch.float8_e5m2)}, "floating-point"),
        ({"values": torch.zeros(3, 256)}, "square"),
        ({"values": torch.zeros(())}, "square"),
    ],
)
def test_damaged_tensors_are_refused(weight, change, message):
    with pytest.raises(ValueError, match=message):
        replace(weight, **change).validate()
