import pytest
import torch

from qplug_kernels.weight_only.layout import by_band, by_row, pack_codes, unpack_codes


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


def test_one_shift_and_one_mask_give_a_pair_in_each_plane():
    codes = torch.randint(8, (16, 64), dtype=torch.uint8)
    words = pack_codes(codes, 3, 0).flatten().view(torch.int32)
    g, t, w, u, h = 6, 1, 2, 1, 1
    lane, pair = 4 * g + t, 4 * w + 2 * u + h
    low = words[2 * lane + pair // 8] >> 2 * (pair % 8) & 0x00030003
    both = int(low | (words[64 + lane] >> pair & 0x00010001) << 2)
    assert [both & 0xFFFF, both >> 16] == codes[2 * g + h, 16 * w + 8 * u + 2 * t :][:2].tolist()


def test_scales_come_back_from_their_bands():
    scales = torch.randn(17, 3)
    assert by_band(scales, 4).shape == (2, 4, 16)
    assert torch.equal(by_row(by_band(scales, 4), 17, 3), scales)
