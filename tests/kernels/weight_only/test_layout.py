import pytest
import torch
from random_packed import INT4, OTHERS, random_codes

from qplug_kernels.weight_only.layout import pack_codes, unpack_codes
from qplug_weight_only.packed import PackedWeight


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize(("outputs", "features"), [(1, 1), (17, 100), (32, 256)])
def test_packing_keeps_every_code_in_its_bits(outputs, features, bits):
    codes = torch.randint(2**bits, (outputs, features), dtype=torch.uint8)
    packed = pack_codes(codes, bits, 0)
    assert packed.shape == (-(-outputs // 16), -(-features // 64), 128 * bits)
    assert torch.equal(unpack_codes(packed, outputs, features), codes)


def test_a_4_bit_code_lies_where_checkpoints_have_it():
    g, t, w, e, u = 5, 2, 3, 1, 0
    codes = torch.full((32, 120), 8, dtype=torch.uint8)
    codes[16 + 2 * g + 1, 64 + 16 * w + 8 * u + 2 * t + e] = 5
    expected = torch.full((2, 2, 512), 0x88, dtype=torch.uint8)
    expected[1, 1, 16 * (4 * g + t) + 4 * w + 2 * e + u] = 0x58
    assert torch.equal(pack_codes(codes, 4, 8), expected)


@pytest.mark.parametrize(("bits", "run"), [(3, 1), (6, 2), (8, 4)])
def test_the_halves_of_a_lanes_words_are_streams_of_its_codes(bits, run):
    codes, (g, t, e) = torch.randint(2**bits, (16, 64), dtype=torch.uint8), (6, 1, 1)
    halves = pack_codes(codes, bits, 0).view(-1, 32, run, 2, 2)[:, 4 * g + t, :, e]
    stream = int.from_bytes(bytes(halves.flatten().tolist()), "little")
    expected = [codes[2 * g + pair % 2, pair // 2 * 8 + 2 * t + e] for pair in range(16)]
    assert [stream >> pair * bits & 2**bits - 1 for pair in range(16)] == expected


def test_the_scales_of_int4_lie_where_checkpoints_have_them():
    codes = random_codes(32, 256, INT4[1], "cpu")
    assert torch.equal(PackedWeight.of(codes).tensors["scales"], codes.scales.view(2, 16, 4).mT)


@pytest.mark.parametrize("name", OTHERS)
def test_every_format_comes_back_whole_and_by_rows(name):
    codes, rows = random_codes(35, 600, OTHERS[name], "cpu"), torch.tensor([34, 0, 17, 17])
    packed = PackedWeight.of(codes)
    packed.check()
    assert torch.equal(packed.dequantize(), codes.dequantize())
    assert torch.equal(packed.to_codes(rows).dequantize(), codes.dequantize()[rows])


@pytest.mark.parametrize(
    ("name", "bits"),
    [("Q2_K", 2.625), ("Q3_K", 3.4375), ("Q4_K", 4.5), ("Q6_K", 6.5625), ("IQ4_XS", 4.25), ("MXFP4", 4.25)],
)
def test_a_type_takes_the_bytes_that_gguf_gives_it(name, bits):
    tensors = PackedWeight.of(random_codes(16, 256, OTHERS[name], "cpu")).tensors
    assert sum(each.nbytes for each in tensors.values()) == bits * 16 * 256 / 8


def test_a_small_float_is_stored_as_its_own_bits():
    codes = random_codes(16, 128, OTHERS["e4m3"], "cpu")
    stored = unpack_codes(PackedWeight.of(codes).tensors["codes"], 16, 128)
    assert torch.equal(stored.view(torch.float8_e4m3fn).float(), codes.values)
