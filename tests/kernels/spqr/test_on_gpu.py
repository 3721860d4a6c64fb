import dataclasses

import pytest
import torch
from safetensors.torch import load_file

from qplug_kernels.spqr.launch import CudaRunner
from qplug_kernels.spqr.packing import Outliers, PackedWeight, pack
from qplug_kernels.spqr.reference import decode, decode_stored
from qplug_kernels.spqr.synthetic import random_packed

pytestmark = pytest.mark.gpu
layouts = pytest.mark.parametrize("layout", ["csr", "ptcsr"])
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def assert_right(packed, input, bias=None):
    """Each row is off by no more than the rounding of its output and of the weights."""
    output = CudaRunner(packed, bias)(input)
    expected = input.double() @ decode(packed).double().T + (0 if bias is None else bias.double())
    assert (output.shape, output.dtype) == (expected.shape, input.dtype)
    errors = (output.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < max(torch.finfo(input.dtype).eps, 1e-5)


def noise(*shape, dtype=torch.float16):
    return torch.randn(shape, device="cuda").to(dtype)


# One tile, ragged steps and batches, padding, uneven blocks, more bands than one wave holds, the widest rows.
@pytest.mark.parametrize(
    "shape", [(16, 16), (48, 80), (23, 100), (576, 1552), (2200, 4112), (40000, 48), (64, 32768)]
)
@layouts
@halves
def test_shapes(shape, layout, dtype):
    packed = random_packed(*shape, 0.02, layout, device="cuda")
    for rows in (1, 8):
        assert_right(packed, noise(rows, shape[1], dtype=dtype), noise(shape[0], dtype=dtype))


@pytest.mark.parametrize("rows", [(), (2,), (3,), (1, 5), (9,), (3, 8), (200,)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_any_rows_and_dtype(rows, dtype):
    assert_right(random_packed(200, 330, 0.02, device="cuda"), noise(*rows, 330, dtype=dtype), noise(200))


@pytest.mark.parametrize("share", [0, 0.3, 1])
@layouts
def test_any_share_of_outliers_without_a_permutation(share, layout):
    packed = dataclasses.replace(random_packed(64, 528, share, layout, device="cuda"), in_perm=None)
    assert_right(packed, noise(1, 528))


@layouts
def test_one_row_that_holds_all_outliers(layout):
    columns = torch.arange(1024, device="cuda")
    outliers = Outliers(torch.full_like(columns, 21), columns, noise(1024))
    dense = random_packed(32, 1024, 0, device="cuda").unpack_dense()
    assert_right(pack((32, 1024), dense, outliers, None, layout), noise(1, 1024))


def test_each_input_element_meets_its_own_weight():
    packed = random_packed(32, 320, 0, device="cuda")
    runner = CudaRunner(packed, None)
    columns = torch.cat([runner(row) for row in torch.eye(320, device="cuda").half().split(1)])
    torch.testing.assert_close(columns.T, decode(packed), rtol=1e-3, atol=1e-6)


@layouts
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_decoding_is_bit_for_bit(layout, dtype):
    packed = random_packed(80, 560, 0.1, layout, device="cuda")
    assert torch.equal(CudaRunner(packed, None).decode_stored(dtype), decode_stored(packed).to(dtype))


@pytest.mark.parametrize("name", ["csr_64x128", "ptcsr_perm_48x64"])
def test_files_of_spqr_quant(name, shared_data):
    tensors = load_file(shared_data / "spqr" / f"{name}.safetensors", device="cuda")
    packed = PackedWeight.from_tensors(*tensors["dequantized"].shape, tensors)
    assert torch.equal(CudaRunner(packed, None).decode_stored(torch.float16), tensors["dequantized"])
    assert_right(packed, noise(1, packed.in_features))


def test_bfloat16_rows_far_outside_the_range_of_float16():
    scales = torch.tensor([1e-30, 1e-7, 1e6, 1e30], device="cuda")[:, None]
    input = (noise(4, 512, dtype=torch.float32) * scales).bfloat16()
    assert_right(random_packed(64, 512, 0.02, device="cuda"), input)


@halves
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_input_stays_in_its_row(dtype, poison):
    runner, input = CudaRunner(random_packed(32, 80, 0.05, device="cuda"), None), noise(4, 80, dtype=dtype)
    clean = runner(input)
    input[1] = poison
    output = runner(input)
    assert not output[1].isfinite().any()
    assert torch.equal(output[[0, 2, 3]], clean[[0, 2, 3]])


def test_packed_tensors_at_odd_addresses_are_copied_and_counted():
    packed = random_packed(32, 64, 0.1, device="cuda")
    shifted = {name: torch.cat([tensor[:1], tensor])[1:] for name, tensor in packed.tensors().items()}
    misaligned = PackedWeight.from_tensors(32, 64, shifted)
    assert_right(misaligned, noise(1, 64))
    copied = CudaRunner(misaligned, None).extra_bytes - CudaRunner(packed, None).extra_bytes
    assert copied == sum(tensor.nbytes for tensor in shifted.values())


def test_overlapping_launches_wait_for_their_input_in_a_graph_and_on_a_side_stream():
    runners = [
        CudaRunner(random_packed(2048, 2048, 0.01, seed=seed, device="cuda"), None) for seed in range(8)
    ]
    input = noise(1, 2048)

    def chain(pause=lambda: None):
        hidden = input
        for runner in runners:
            hidden = runner(hidden)
            pause()
        return hidden

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain()
    for _ in range(10):
        input.normal_()
        expected = chain(torch.cuda.synchronize)
        graph.replay()
        with torch.cuda.stream(torch.cuda.Stream()):
            beside = chain()
        torch.cuda.synchronize()
        assert torch.equal(replayed, expected)
        assert torch.equal(beside, expected)
