import pytest
import torch
from safetensors.torch import load_file

from qplug_kernels.spqr.packing import TENSOR_DTYPES, DenseCodes, Outliers, pack
from qplug_kernels.spqr.reference import ReferenceRunner, decode, decode_dense, decode_stored
from qplug_kernels.spqr.synthetic import random_packed
from qplug_kernels.spqr.validation import check_packed


def bits(tensor):
    return tensor.contiguous().view(torch.int16)


@pytest.fixture(params=["csr_64x128", "ptcsr_perm_48x64"])
def sample(request, shared_data):
    tensors = load_file(shared_data / "spqr" / f"{request.param}.safetensors")
    packed = check_packed(
        *tensors["dequantized"].shape, {k: v for k, v in tensors.items() if k in TENSOR_DTYPES}
    )
    assert request.param.startswith(packed.layout)
    return packed, tensors


def test_files_of_spqr_quant_decode_bit_for_bit(sample):
    packed, tensors = sample
    assert torch.equal(bits(decode_stored(packed)), bits(tensors["dequantized"]))
    assert torch.equal(bits(decode_dense(packed.unpack_dense())), bits(tensors["dequantized_dense_only"]))


def test_the_permutation_restores_the_quantizers_column_order(sample):
    packed, tensors = sample
    original = tensors["quantizer_weight"].float()
    # Not exact, since spqr-quant stores whole outliers where residuals belong.
    assert (decode(packed).float() - original).norm() < 0.1 * original.norm()


def test_packing_gives_the_very_words_of_spqr_quant(sample):
    packed, tensors = sample
    permutation = None if packed.in_perm is None else packed.permutation()
    shape = (packed.rows, packed.columns)
    repacked = pack(shape, packed.unpack_dense(), packed.unpack_outliers(), permutation, packed.layout)
    assert repacked.tensors().keys() == tensors.keys() & TENSOR_DTYPES.keys()
    assert all(torch.equal(tensor, tensors[name]) for name, tensor in repacked.tensors().items())


def test_a_tile_worked_out_by_hand():
    codes = (torch.arange(16) % 8).byte().expand(16, 16)
    scale_codes, zero_codes = torch.full((16, 1), 5).byte(), torch.full((16, 1), 2).byte()
    dense = DenseCodes(codes, scale_codes, zero_codes, torch.tensor([[[0.5, 1.5, 1.0, 0.0]]]).half())
    outlier = Outliers(torch.tensor([3]), torch.tensor([0]), torch.tensor([-0.25]).half())
    packed = pack((16, 16), dense, outlier, torch.arange(16).roll(-1), "ptcsr")

    # Row 2 carries the high byte of A, which is 0x3800.
    assert packed.dense_weights[2] == 0x38 << 54 | 0o7654321076543210_2_5
    assert packed.row_offsets.tolist() == [0, 16]
    assert packed.col_vals.tolist() == [0, 0, 0, 0xB400_0000 - 2**32] + [0] * 12
    stored = 0.5 * (5 - 1) * (codes - 1.5 * 2)
    stored[3, 0] -= 0.25
    assert torch.equal(decode(packed), stored.roll(1, dims=1).half())


@pytest.mark.parametrize("share", [0, 0.02, 1])
@pytest.mark.parametrize("shape", [(16, 16), (7, 100), (80, 33)])
def test_both_layouts_hold_the_same_weight(shape, share):
    csr = random_packed(*shape, share)
    ptcsr = check_packed(*shape, csr.with_layout("ptcsr").tensors())
    assert (csr.layout, ptcsr.layout) == ("csr", "ptcsr")
    assert ptcsr.outlier_count() == len(csr.col_vals)
    assert torch.equal(decode(ptcsr), decode(csr))
    assert torch.equal(ptcsr.with_layout("csr").col_vals, csr.col_vals)


def test_the_reference_multiplies_by_the_decoded_weight():
    packed, bias, input = random_packed(7, 100, 0.05), torch.randn(7), torch.randn(2, 3, 100)
    torch.testing.assert_close(ReferenceRunner(packed, bias)(input), input @ decode(packed).float().T + bias)


def test_empty_tensors_of_any_dtype_mean_no_outliers_and_no_permutation():
    tensors = random_packed(16, 32, 0).tensors() | {"col_vals": torch.empty(0), "in_perm": torch.empty(0)}
    packed = check_packed(16, 32, tensors)
    assert torch.equal(decode(packed), decode_dense(packed.unpack_dense()))


def changed(index, change):
    def damage(tensor):
        tensor[index] = change(tensor[index])
        return tensor

    return damage


@pytest.mark.parametrize(
    ("layout", "name", "damage", "message"),
    [
        ("csr", "dense_weights", lambda words: words[:-16], "has 112 words"),
        ("csr", "dense_weights", lambda words: words.int(), "must be a vector of torch.int64"),
        ("csr", "dense_weights", changed(4, lambda word: word ^ 1 << 54), "copies of a tile's record differ"),
        ("csr", "dense_weights", changed(slice(2, 4), lambda words: words | 0x7C << 54), "NaN or inf"),
        ("csr", "row_offsets", lambda offsets: offsets[1:], r"not 33 \(CSR\) or 3"),
        ("csr", "row_offsets", changed(0, lambda _: -1), "start at 0"),
        ("csr", "row_offsets", changed(5, lambda _: 2**31 - 1), "never fall"),
        ("csr", "row_offsets", changed(-1, lambda end: end + 1), "end at the length"),
        ("ptcsr", "row_offsets", changed(1, lambda offset: offset + 1), "multiples of 16"),
        ("csr", "col_vals", changed(-1, lambda entry: entry | 0x8000), "beyond 63"),
        ("csr", "col_vals", changed(1, lambda entry: entry & ~0xFFFF), "must rise"),
        ("csr", "col_vals", changed(0, lambda entry: entry | 0x7C00_0000), "NaN or inf"),
        ("csr", "in_perm", changed(0, lambda _: 0), "no permutation"),
        ("csr", "in_perm", lambda pairs: pairs[1:], "no permutation"),
    ],
)
def test_damage_is_refused(layout, name, damage, message):
    tensors = random_packed(32, 64, 0.2, layout).tensors()
    with pytest.raises(ValueError, match=message):
        check_packed(32, 64, tensors | {name: damage(tensors[name])})


def test_missing_and_unexpected_tensors_are_named():
    tensors = random_packed(16, 16, 0).tensors()
    with pytest.raises(ValueError, match="scales is unexpected"):
        check_packed(16, 16, tensors | {"scales": torch.ones(1)})
    del tensors["col_vals"]
    with pytest.raises(ValueError, match="col_vals is missing"):
        check_packed(16, 16, tensors)
