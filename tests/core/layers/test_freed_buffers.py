import copy
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import qplug
from qplug.layers.freed_buffers import FreedTensor
from qplug.measure.memory import held_bytes, stored_bytes
from qplug_kernels.int8.cpu import choice


class Negated:
    """Holds the weights in a layout of its own."""

    implementation = "negated"

    def __init__(self, layer):
        self.copy, self.scale = -layer.values, layer.scale
        self.extra_bytes = self.copy.nbytes

    def __call__(self, input):
        return input @ -self.copy.T.float() * self.scale

    def restore(self):
        return -self.copy


class Layer(qplug.QuantizedLinear):
    releasable = "values"

    def dequantize(self):
        return self.values * self.scale[:, None]

    def build_runner(self):
        return Negated(self)


VALUES, INPUT = torch.arange(-64, 64, dtype=torch.int8).view(8, 16), torch.ones(2, 16)
OUTPUT = INPUT @ VALUES.float().T


def new_layer():
    return Layer(nn.Linear(16, 8, bias=False), {"values": VALUES.clone(), "scale": torch.ones(8)})


def is_freed(layer):
    return isinstance(layer._buffers[layer.releasable], FreedTensor)


@pytest.fixture
def layer():
    built = new_layer()
    built(INPUT)
    assert is_freed(built)
    return built


def test_the_memory_is_freed_and_the_weights_count_once():
    layer = new_layer()
    storage, stored = weakref.ref(layer.values.untyped_storage()), stored_bytes(layer)
    assert held_bytes(layer) == stored == stored_bytes(layer)
    assert is_freed(layer) and storage() is None


def test_questions_about_shapes_and_devices_keep_the_runner(layer):
    runner = layer.runner
    values, _ = layer.buffers()
    assert (values.shape, values.dtype, values.device.type) == ((8, 16), torch.int8, "cpu")
    assert layer.weight.dtype == torch.float32 and torch.equal(layer(INPUT.T.contiguous().T), OUTPUT)
    assert layer.runner is runner and is_freed(layer)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "read",
    [
        lambda layer: layer.state_dict()["values"],
        lambda layer: saved(layer.state_dict(keep_vars=True))["values"],
        lambda layer: saved(layer).values,
        lambda layer: copy.deepcopy(layer).values,
        lambda layer: pickle.loads(pickle.dumps(layer)).values,
        lambda layer: layer.half().to("cpu").float().values,
        lambda layer: torch.cat(tensors=[VALUES[:0], layer.values]),
        lambda layer: torch.from_numpy(layer.values.numpy()),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_any_use_gives_the_stored_tensor_and_drops_the_copy(layer, read, mode):
    runner = weakref.ref(layer.runner)
    with mode():
        values = read(layer)
    assert type(values) is torch.Tensor and not vars(values) and torch.equal(values, VALUES)
    assert runner() is None and not layer.values.is_inference()
    assert torch.equal(layer(INPUT), OUTPUT) and is_freed(layer)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.values[:].neg_(),
        lambda layer: setattr(layer.values, "data", -VALUES),
        lambda layer: setattr(layer, "values", -VALUES),
        lambda layer: layer.load_state_dict({"values": -VALUES}, strict=False),
    ],
)
def test_a_write_is_not_lost(layer, write):
    write(layer)
    assert torch.equal(layer(INPUT), -OUTPUT) and torch.equal(layer.values, -VALUES)


def test_a_state_dict_goes_on_sharing_the_buffer(layer):
    state = layer.state_dict()
    layer(INPUT)
    state["values"].neg_()
    layer.reset_runner()
    assert torch.equal(layer(INPUT), -OUTPUT)


def test_a_buffer_that_would_not_come_back_whole_is_kept(monkeypatch):
    monkeypatch.setattr(Negated, "restore", lambda self: self.copy)
    layer = new_layer()
    assert held_bytes(layer) == stored_bytes(layer) + VALUES.nbytes and not is_freed(layer)


def test_a_table_that_is_a_head_too_keeps_its_runner(layer):
    layer.look_up(torch.tensor([1]))
    runner = layer.runner
    assert torch.equal(layer.look_up(torch.tensor([1])), VALUES[1:2].float()) and layer.runner is runner


def test_threads_may_call_and_save_at_once(layer):
    def work(index):
        return torch.equal(layer(INPUT), OUTPUT) if index % 3 else torch.equal(layer.values.clone(), VALUES)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(600)))


@pytest.mark.extended
def test_one_compiled_graph_serves_layers_released_or_not(layer):
    graphs = []
    call = torch.compile(
        lambda each: each(each(INPUT).repeat(1, 2)),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    expected = layer(OUTPUT.repeat(1, 2))
    for each in (layer, new_layer(), layer):
        assert torch.equal(call(each), expected) and is_freed(each)
    assert len(graphs) == 1


@pytest.mark.skipif(choice.obstacle() is not None, reason="needs oneDNN's INT8 kernels")
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(("variant", "most"), [("dense", 1.1), ("sparse", 1.9), ("int4", 1.1)])
def test_the_backends_hold_one_copy_and_save_what_they_were_given(
    monkeypatch, tmp_path, plain, variant, most
):
    def build():
        return nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(256, 512)).eval()

    if not plain:
        monkeypatch.setattr(choice, "reads_plain_matrices", lambda: False)
    model, input = build(), torch.randn(2, 64, 4, 4)
    qplug.quantize(model, f"{variant}:protect=false", [input])
    state = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        output = model(input)
    assert held_bytes(model) < most * sum(tensor.nbytes for tensor in state.values())
    qplug.save(model, tmp_path / "saved")
    loaded = qplug.load(tmp_path / "saved", build())
    torch.testing.assert_close(loaded.state_dict(), state, rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(loaded(input), output) and torch.equal(model(input), output)
