import pytest
import torch
from bsr_weights import PATTERNS, patterned_weight, whole_numbers
from torch.nn import functional

from qplug_kernels.bsr.dispatch import BsrRunner
from qplug_kernels.bsr.launcher import KERNEL_DTYPES, Launcher
from qplug_kernels.bsr.reference import reference_linear
from qplug_kernels.bsr.tiles import TILES

pytestmark = pytest.mark.gpu

FAMILIES = [pytest.param("sm90", marks=pytest.mark.hopper), "sm80"]
EVERY_TILE = [
    pytest.param(tile, marks=[pytest.mark.hopper] if family == "sm90" else [], id=str(tile))
    for family, by_block in TILES.items()
    for tiles in by_block.values()
    for tile in tiles
]


def layer_on_gpu(pattern, shape, block, dtype=torch.float16):
    weight, dense = patterned_weight(pattern, shape, block, dtype, "cuda")
    return weight, dense, whole_numbers(shape[0], dtype=dtype, device="cuda")


def input_for(weight, *rows):
    return whole_numbers(*rows, weight.shape[1], dtype=weight.values.dtype, device="cuda")


def exact_product(input, dense, bias):
    return functional.linear(input.float(), dense.float(), bias.float()).to(input.dtype)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("tile", EVERY_TILE)
def test_each_tile_equals_the_reference_at_every_edge(tile, dtype):
    for pattern in PATTERNS:
        for shape, tokens in [((1, 1), 1), ((131, 257), tile.tokens + 1), ((1160, 1096), tile.tokens - 1)]:
            weight, _, bias = layer_on_gpu(pattern, shape, tile.block, dtype)
            launcher, input = Launcher(weight, bias, tile.family), input_for(weight, tokens)
            output = launcher.prepare(weight, input.shape, tile)(input)
            assert torch.equal(output, reference_linear(input, weight, bias)), (pattern, shape)


@pytest.mark.parametrize("tile", EVERY_TILE)
def test_long_pipelines_wrap_their_rings_and_cross_bands(tile):
    """Each thread block gets several tiles, and the full weight is more than one band."""
    for pattern in ("random", "full", "uneven"):
        weight, dense, bias = layer_on_gpu(pattern, (2304, 4352), tile.block)
        launcher, input = Launcher(weight, bias, tile.family), input_for(weight, 8200)
        run, expected = launcher.prepare(weight, input.shape, tile), exact_product(input, dense, bias)
        assert all(torch.equal(run(input), expected) for _ in range(3)), pattern


@pytest.mark.parametrize("family", FAMILIES)
def test_fractions_round_once(family):
    weight, _, _ = layer_on_gpu("random", (512, 1024), 32)
    weight.values.normal_()
    input = torch.randn(300, 1024, dtype=torch.float16, device="cuda")
    exact = input.double() @ weight.to_dense().double().T
    torch.testing.assert_close(BsrRunner(weight, None, family)(input).double(), exact, rtol=2**-11, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_offsets_beyond_32_bits(family):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    weight, dense, bias = layer_on_gpu("diagonal", (1024, 1024), 64)
    input = torch.empty(2**21 + 5, 1024, dtype=torch.float16, device="cuda").random_(-3, 4)
    output = BsrRunner(weight, bias, family)(input)
    assert torch.equal(output[-300:], exact_product(input[-300:], dense, bias))


@pytest.mark.parametrize("kernel", [*FAMILIES, "auto"])
def test_a_graph_replays_on_new_inputs(kernel):
    weight, dense, bias = layer_on_gpu("random", (512, 512), 64)
    runner, input, graph = BsrRunner(weight, bias, kernel), input_for(weight, 2, 100), torch.cuda.CUDAGraph()
    runner(input)
    with torch.cuda.graph(graph):
        output = runner(runner(input).clamp(-3, 3))
    input.copy_(input_for(weight, 2, 100))
    graph.replay()
    assert torch.equal(output, exact_product(exact_product(input, dense, bias).clamp(-3, 3), dense, bias))


def test_a_dense_copy_is_not_made_during_a_capture():
    weight, dense, bias = layer_on_gpu("full", (1024, 1024), 32)
    runner, input = BsrRunner(weight, bias), input_for(weight, 4096)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="before capturing"):
        runner(input + 1)
    assert torch.equal(runner(input), exact_product(input, dense, bias))


@pytest.mark.parametrize(
    ("pattern", "kernel", "is_dense"),
    [("full", "auto", True), ("full", "sparse", False), ("diagonal", "auto", False)],
)
def test_dense_runs_only_where_allowed_and_is_counted(pattern, kernel, is_dense):
    weight, dense, bias = layer_on_gpu(pattern, (2048, 2048), 32)
    runner, input = BsrRunner(weight, bias, kernel), input_for(weight, 4096)
    assert torch.equal(runner(input), exact_product(input, dense, bias))
    assert runner.implementation in (("dense",) if is_dense else ("sm90", "sm80"))
    assert runner.extra_bytes // dense.nbytes == is_dense


def test_inputs_of_other_dtypes():
    weight, dense, bias = layer_on_gpu("random", (256, 256), 64)
    runner = BsrRunner(weight, bias, "sparse")
    schedules = runner.extra_bytes
    for dtype, implementations in [(torch.bfloat16, ("sm90", "sm80")), (torch.float32, ("reference",))]:
        input = input_for(weight, 9).to(dtype)
        assert torch.equal(runner(input), exact_product(input, dense, bias))
        assert runner.implementation in implementations
    assert runner.extra_bytes == schedules + weight.values.nbytes


def test_torch_as_the_peer():
    weight, dense, bias = layer_on_gpu("random", (250, 300), 32)
    input = input_for(weight, 3, 21)
    assert torch.equal(BsrRunner(weight, bias, "torch")(input), exact_product(input, dense, bias))
