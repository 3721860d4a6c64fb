import contextlib
import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate import cpu_offload
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qplug


class StrictRunner:
    """Exact, and insists on everything that the base promises a runner."""

    implementation = "strict"

    def __init__(self, function, weight, bias):
        self.function, self.weight = function, weight
        self.bias = None if bias is None else bias.float().clone()

    def __call__(self, input):
        assert input.dtype in (torch.float16, torch.bfloat16, torch.float32)
        assert input.numel() > 0
        assert input.data_ptr() % 16 == 0
        assert not torch.is_autocast_enabled("cpu")
        assert not (torch.is_grad_enabled() and input.requires_grad)
        if self.weight.ndim == 2:
            assert input.is_contiguous()
        else:
            assert input.ndim == 4
            assert input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)
        return self.function(input.float(), self.weight, self.bias).to(input.dtype)


class ExactLinear(qplug.QuantizedLinear):
    decodes = 0

    def dequantize(self):
        self.decodes += 1
        return self.values.clone()

    def build_runner(self):
        return StrictRunner(nn.functional.linear, self.values, self.bias)


class ExactConv2d(qplug.QuantizedConv2d):
    def dequantize(self):
        return self.values.clone()

    def build_runner(self):
        return StrictRunner(self._conv_forward, self.values, self.bias)


def exact(layer):
    kind = ExactLinear if isinstance(layer, nn.Linear) else ExactConv2d
    return kind(layer, {"values": layer.weight.clone()})


@st.composite
def views(draw, shape):
    """A tensor of this shape with any order of dimensions, any steps and any storage offset."""
    order = draw(st.permutations(range(len(shape))))
    strides, extent = [0] * len(shape), 1
    for dimension in order:
        strides[dimension] = extent * draw(st.sampled_from([1, 1, 1, 2, 0]))
        extent = max(extent, strides[dimension] * shape[dimension])
    offset = draw(st.integers(0, 5))
    return torch.randn(extent + offset).as_strided(shape, strides, offset)


seeded_examples = settings(max_examples=120, derandomize=True, deadline=None, database=None)


@seeded_examples
@given(
    st.data(), st.lists(st.integers(0, 4), max_size=4), st.integers(1, 40), st.integers(1, 9), st.booleans()
)
def test_linear_equals_the_float_layer_for_any_shape_and_strides(data, leading, inputs, outputs, bias):
    layer = nn.Linear(inputs, outputs, bias)
    input = data.draw(views([*leading, inputs]))
    module = exact(layer)
    with torch.no_grad():
        # The second call takes the short path, if it may.
        for _ in range(2):
            torch.testing.assert_close(module(input), layer(input))


@seeded_examples
@given(
    st.data(),
    st.lists(st.integers(0, 2), max_size=1),
    st.tuples(st.integers(1, 7), st.integers(1, 7)),
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.integers(1, 3),
    st.sampled_from([0, 1, (2, 0), "valid", "same"]),
    st.integers(1, 2),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution_equals_the_float_layer_for_any_geometry(
    data, batch, size, kernel, stride, padding, step
):
    layer = nn.Conv2d(4, 3, kernel, 1 if padding == "same" else stride, padding, step)
    input = data.draw(views([*batch, 4, *size]))
    module = exact(layer)
    with torch.no_grad():
        module(torch.ones(1, 4, 8, 8))
        try:
            expected = layer(torch.ones(input.shape) if input.numel() else torch.ones(1, 4, *size))
        except RuntimeError:
            with pytest.raises(RuntimeError, match="smaller than the kernel"):
                module(input)
            return
        assert module._output_shape(input.shape)[-3:] == list(expected.shape[-3:])
        torch.testing.assert_close(module(input), layer(input))


@settings(seeded_examples, max_examples=25)
@given(st.data(), st.lists(st.integers(0, 3), max_size=4), st.integers(1, 130), st.integers(1, 40))
@pytest.mark.parametrize("variant", ["dense", "sparse", "bnb", "bnb:kind=nf4", "bsr:block=16:sparsity=0.3"])
def test_backends_apply_their_weight_for_any_shape_and_strides(variant, data, leading, inputs, outputs):
    model = nn.Sequential(nn.Linear(inputs, outputs))
    assert qplug.quantize(model, variant).quantized == ["0"]
    input = data.draw(views([*leading, inputs]))
    weight, bias = model[0].weight, model[0].bias
    # Rounding moves an activation by at most 1/254 of the largest beside it.
    bound = 1 / 254 * inputs * weight.abs().max() * (input.abs().max() if input.numel() else 0)
    torch.testing.assert_close(model(input), input @ weight.T + bias, rtol=0, atol=float(bound) + 1e-6)
    assert torch.equal(model(input), model(input.clone(memory_format=torch.contiguous_format)))


@pytest.mark.parametrize(
    ("input", "message"),
    [
        (torch.ones(2, 7), "expected 8 input features"),
        (torch.ones(0, 7), "expected 8 input features"),
        (torch.ones(()), "expected 8 input features"),
        (torch.ones(2, 8, dtype=torch.int32), "floating-point"),
        (torch.ones(2, 8, device="meta"), "the layer is on cpu"),
    ],
)
def test_wrong_inputs_are_refused_also_after_a_good_one(input, message):
    module = exact(nn.Linear(8, 4))
    module(torch.ones(2, 8))
    with pytest.raises(RuntimeError, match=message):
        module(input)


def test_double_and_meta_inputs():
    module = exact(nn.Linear(8, 4))
    assert module.double()(torch.ones(2, 8, dtype=torch.float64)).dtype == torch.float64
    assert module.to("meta")(torch.ones(2, 8, device="meta")).shape == (2, 4)


def test_facts_about_the_weight_cost_no_decode():
    layer = nn.Linear(8, 4)
    module = exact(layer).half()
    weight = module.weight
    assert (weight.dtype, weight.shape, weight.device.type, weight.ndim) == (torch.float16, (4, 8), "cpu", 2)
    assert (weight.size(1), weight.numel(), weight.data.dtype) == (8, 32, torch.float16)
    assert module.decodes == 0
    assert torch.equal(weight, layer.weight.half())
    assert weight.tolist() == layer.weight.half().tolist()
    assert torch.equal(torch.cat([weight, weight]), layer.weight.half().repeat(2, 1))


@pytest.mark.parametrize(
    "change",
    [
        "weight.data += 1",
        "weight.data = torch.ones(4, 8)",
        "weight.mul_(2)",
        "weight[0] = 1",
        "nn.init.normal_(weight)",
        "torch.add(weight, 1, out=weight)",
    ],
)
def test_writing_to_the_weight_raises_and_is_not_lost(change):
    with pytest.raises(qplug.UsageError, match="read-only"):
        exec(change, {"weight": exact(nn.Linear(8, 4)).weight, "torch": torch, "nn": nn})


def test_casts_leave_the_buffers_dtype_and_layout():
    module = exact(nn.Conv2d(4, 3, 3)).to(torch.bfloat16, memory_format=torch.channels_last)
    assert module.values.dtype == torch.float32
    assert module.values.is_contiguous()
    assert module.bias.dtype == module.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module._buffers.__setitem__("values", 2 * module.values),
        lambda module: setattr(module, "bias", nn.Parameter(module.bias + 1)),
        lambda module: module.bias.add_(1),
        # As diffusers' group offloading moves tensors.
        lambda module: setattr(module.values, "data", 2 * module.values),
        lambda module: setattr(module.bias, "data", module.bias + 1),
        lambda module: module.load_state_dict(exact(nn.Linear(8, 4)).state_dict()),
        lambda module: module.load_state_dict(exact(nn.Linear(8, 4)).state_dict(), assign=True),
    ],
)
@pytest.mark.parametrize("duplicate", [lambda module: module, copy.deepcopy])
@torch.no_grad()
def test_a_change_of_tensors_is_noticed(change, duplicate):
    module, input = duplicate(exact(nn.Linear(8, 4))), torch.randn(2, 8)
    before, runner = module(input), module.runner
    assert module.runner is runner
    change(module)
    assert not torch.equal(module(input), before)
    assert torch.equal(module(input), nn.functional.linear(input, module.values, module.bias))


def test_offloading_keeps_no_runner_and_a_dropped_layer_is_freed_without_the_collector():
    model = nn.Sequential(exact(nn.Linear(8, 4)))
    runners = []
    model[0].register_forward_hook(lambda module, *_: runners.append(module._cache.runner))
    cpu_offload(model, "cpu", offload_buffers=True)(torch.ones(2, 8))
    assert runners == [None]

    module = exact(nn.Linear(8, 4))
    module(torch.ones(2, 8))
    values = weakref.ref(module.values)
    gc.disable()
    try:
        del module
        assert values() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(8, 4), (2, 3, 8)),
        (nn.Linear(8, 4), (8,)),
        (nn.Conv2d(4, 3, 3, 2, 1, padding_mode="reflect"), (2, 4, 6, 5)),
        (nn.Conv2d(4, 3, 3), (4, 6, 5)),
    ],
)
def test_gradients_of_the_input_and_the_bias(layer, shape):
    input = torch.randn(shape, requires_grad=True)
    found, expected = (
        torch.autograd.grad(module(input).relu_().square().sum(), (input, module.bias))
        for module in (exact(layer).requires_grad_(), layer)
    )
    torch.testing.assert_close(found, expected)


def test_tensors_that_cannot_make_a_layer():
    with pytest.raises(ValueError, match='none with the name "weight"'):
        ExactLinear(nn.Linear(8, 4), {"weight": torch.ones(4, 8)})
    with pytest.raises(ValueError, match='"bias" is missing'):
        ExactLinear(nn.Linear(8, 4, device="meta"), {"values": torch.ones(4, 8)})
    with pytest.raises(ValueError, match="does not fit"):
        ExactLinear(nn.Linear(8, 4), {"values": torch.ones(4, 8), "bias": torch.ones(3)})


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3, padding=1)
        self.norm = nn.LayerNorm(8)
        self.linear = nn.Linear(8, 4)

    def forward(self, input):
        hidden = self.norm(self.conv(input).movedim(1, -1))
        return self.linear(hidden.to(self.linear.weight.dtype)).relu_().movedim(-1, 1)


def exact_block():
    block = Block()
    block.conv, block.linear = exact(block.conv), exact(block.linear)
    return block


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("fresh_compiler")
def test_whole_graphs_with_gradients_and_dynamic_shapes():
    block = exact_block()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for batch in (2, 3):
        input = torch.randn(batch, 4, 5, 6).to(memory_format=torch.channels_last).requires_grad_()
        outputs = [module(input) for module in (compiled, block)]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(output.sum(), input) for output in outputs))


@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_one_graph_serves_equal_blocks_and_survives_new_tensors():
    blocks, input = [exact_block(), exact_block()], torch.randn(2, 4, 5, 6)
    compiled = [torch.compile(block, fullgraph=True, backend="aot_eager") for block in blocks]
    compiled[0](input)
    blocks[0].linear.values = torch.randn(4, 8)
    with torch.compiler.set_stance("fail_on_recompile"):
        outputs = [module(input) for module in compiled]
    torch.testing.assert_close(outputs, [block(input) for block in blocks])
    assert blocks[0].linear.decodes == 0


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_inductor():
    block, input = exact_block(), torch.randn(2, 4, 5, 6)
    torch.testing.assert_close(torch.compile(block, fullgraph=True)(input), block(input))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_is_refused_because_it_would_miss_the_kernel():
    with pytest.raises(RuntimeError, match=r"use torch\.compile"):
        torch.jit.trace(nn.Sequential(exact(nn.Linear(8, 4))), torch.ones(2, 8))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_is_refused_at_once_and_compiling_still_works(strict):
    block, input = exact_block(), torch.randn(2, 4, 5, 6)
    # Dynamo wraps the error in one of its own.
    with pytest.raises(
        RuntimeError if strict else qplug.UsageError, match=r"use torch\.compile, or qplug\.save"
    ):
        torch.export.export(block, (input,), strict=strict)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(input), block(input))


class SlowToPrepare(ExactLinear):
    """Each preparation waits a while for a second thread to start the same."""

    fusable = True

    def build_runner(self):
        self.prepare("runner")
        runner = super().build_runner()
        runner.fuse = lambda dtype: (self.prepare("fusion"), lambda input: runner(input))[1]
        return runner

    def prepare(self, what):
        self.prepared.append(what)
        with contextlib.suppress(threading.BrokenBarrierError):
            self.meetings[what].wait(0.1)


@pytest.mark.parametrize("fused", [False, True])
def test_threads_share_one_preparation_at_first_and_after_a_change(fused):
    layer, input = nn.Linear(8, 4), torch.randn(2, 8)
    module = SlowToPrepare(layer, {"values": layer.weight})

    def call(_):
        return (module.fused_runner(input) if fused else module)(input)

    for _ in range(2):
        module.prepared, module.meetings = [], {what: threading.Barrier(2) for what in ("runner", "fusion")}
        with ThreadPoolExecutor(2) as pool:
            outputs = list(pool.map(call, range(2)))
        assert module.prepared == ["runner", "fusion"][: 1 + fused]
        torch.testing.assert_close(outputs, [layer(input)] * 2)
        module.bias.add_(1)
