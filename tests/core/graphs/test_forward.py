import copy
import inspect
import pickle
from dataclasses import dataclass

import pytest
import torch
from language_models import language_model
from torch import nn

import qplug
from qplug.compress.summary import implementation_of
from qplug.graphs.effects import Attributes, NotReplayableError, Outcome
from qplug.graphs.model_state import ModelState
from qplug.graphs.own_tensors import OwnTensors, Undo


@dataclass
class Boxed:
    sample: torch.Tensor


class Denoiser(nn.Module):
    """Like diffusers' UNets, it copies a plain number to its device itself."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 64))
        self.register_buffer("shift", torch.randn(64))
        self.scaling = {"default": 1.0}
        self.merged = []

    def forward(self, sample, timestep=None, extras=None, return_dict=False):
        if timestep is not None:
            sample = sample + torch.as_tensor(timestep).to(sample.device) / 1000
        scale = 0 if self.merged else self.scaling["default"]
        output = self.layers(sample + self.shift) * scale + (extras or {}).get("offset", 0)
        return Boxed(output) if return_dict else output


CHANGES = {
    "quantized": lambda model: qplug.quantize(model, "dense"),
    "cast": lambda model: model.half().float(),
    "new weight": lambda model: setattr(model.layers[0].weight, "data", model.layers[0].weight * 2),
    "new buffer": lambda model: setattr(model, "shift", model.shift + 1),
    "new layer": lambda model: model.layers.__setitem__(1, nn.Tanh()),
    "hook": lambda model: model.layers[0].register_forward_hook(lambda _, __, output: -output),
    "adapter scale": lambda model: model.scaling.update(default=0.5),
    "adapter merged": lambda model: model.merged.append("default"),
}


@pytest.fixture
def model():
    return Denoiser().eval().cuda()


def holds(state):
    return state.same_memory() and state.holds() and state.experts.holds()


def sample(rows=4):
    return torch.randn(rows, 64, device="cuda")


def test_it_can_stand_in_for_the_model():
    model = Denoiser()
    twin = qplug.graphed(qplug.graphed(model))
    assert type(twin) is Denoiser
    assert twin.layers is model.layers
    assert twin.state_dict().keys() == model.state_dict().keys()
    assert inspect.signature(twin.forward) == inspect.signature(model.forward)
    assert "forward" not in vars(model)


def test_off_the_gpu_it_warns_and_runs_eagerly_also_as_a_copy():
    model, input = Denoiser(), torch.randn(2, 64)
    twin, expected = qplug.graphed(model), model(input, 5)
    copies = [copy.deepcopy(twin), pickle.loads(pickle.dumps(twin))]
    assert twin.double() is twin
    for each in copies:
        with pytest.warns(UserWarning, match="runs this model eagerly"):
            assert torch.equal(each.float()(input, 5), expected)
    assert model.shift.dtype == torch.float64


def test_wrong_calls_are_refused():
    with pytest.raises(qplug.UsageError, match="max_graphs must be 1 or more"):
        qplug.graphed(Denoiser(), max_graphs=0)
    with pytest.raises(qplug.UsageError, match=r"torch\.nn\.Module"):
        qplug.graphed(print)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_model_is_noticed(change):
    model = Denoiser()
    state = ModelState(model)
    model(torch.randn(2, 64))
    assert holds(state)
    CHANGES[change](model)
    assert not holds(state)


def test_a_new_runner_is_noticed():
    model = Denoiser()
    qplug.quantize(model, "dense:kernel=reference")
    before_use = ModelState(model)
    model(torch.randn(2, 64))
    state = ModelState(model)
    assert holds(before_use)
    assert holds(state)
    model.load_state_dict(model.state_dict())
    assert not holds(state)


EXPERT_CHANGES = {
    "hook": lambda expert: expert.down_proj.register_forward_hook(print),
    "forward": lambda expert: setattr(expert.down_proj, "forward", print),
    "layer": lambda expert: setattr(expert, "down_proj", nn.Identity()),
    "layer, directly": lambda expert: expert._modules.update(down_proj=nn.Identity()),
    "class": lambda expert: setattr(
        expert.down_proj, "__class__", type("Own", (type(expert.down_proj),), {})
    ),
    "tensor": lambda expert: expert.down_proj._apply(torch.clone),
    "data": lambda expert: setattr(next(expert.buffers()), "data", next(expert.buffers()).clone()),
}


@pytest.mark.parametrize("change", EXPERT_CHANGES)
def test_experts_are_watched_without_building_their_runners(change):
    model = language_model("Olmoe", num_experts=2, num_experts_per_tok=1, num_hidden_layers=1)
    qplug.quantize(model, "int4:method=nearest")
    experts = model.model.layers[0].mlp.experts
    runner, state, expert = experts.grouped_runner(torch.float32), ModelState(model), experts.expert(1)
    # What is done to another model is no change.
    copy.deepcopy(experts).expert(1).down_proj.train().register_forward_hook(print)
    assert holds(state) and runner.holds(torch.float32)
    assert expert.down_proj._cache.runner is None
    EXPERT_CHANGES[change](expert)
    assert not holds(state) and not runner.holds(torch.float32)


def test_the_runners_of_experts_are_looked_at_only_after_an_edit(monkeypatch):
    model = language_model("gpt-oss", num_local_experts=4)
    qplug.quantize(model, "int4:method=nearest:kernel=reference")
    layer = model.model.layers[0].mlp.experts.expert(1).down_proj

    def watched():
        assert implementation_of(model) == "reference"
        state = ModelState(model)
        assert holds(state)
        return state

    state = watched()
    with monkeypatch.context() as patch:
        patch.delattr("qplug.layers.runner_cache.RunnerCache.runner")
        assert holds(state)
    layer.reset_runner()
    assert not holds(state)
    state = watched()
    layer.bias.add_(1)
    assert not holds(state)
    # It is back where it was, but has another runner.
    state, own = watched(), layer.scales.data
    layer.scales.data = own.clone()
    layer(torch.zeros(layer.in_features))
    layer.scales.data = own
    assert not holds(state)


def test_watched_experts_pickle_as_they_did_and_a_removed_hook_is_noticed():
    model = language_model("Olmoe", num_experts=2, num_experts_per_tok=1, num_hidden_layers=1)
    qplug.quantize(model, "int4:method=nearest")
    expert = model.model.layers[0].mlp.experts.expert(1)
    with expert.down_proj.register_forward_hook(print):
        state = ModelState(model)
        assert holds(state)
    assert not holds(state)
    assert b"layers_state" not in pickle.dumps(expert)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["float", "dense", "sparse"])
def test_replays_give_the_eager_outputs_and_leave_earlier_ones_alone(model, variant):
    qplug.quantize(model, variant)
    twin = qplug.graphed(model)
    calls = [(sample(rows), step, {"offset": sample(1)}) for rows in (4, 9, 4, 9) for step in (1, 900)]
    outputs = [twin(*call, return_dict=True) for call in calls]
    assert len(twin.forward.captures) == 2
    for call, output in zip(calls, outputs, strict=True):
        assert torch.equal(output.sample, model(*call))


@pytest.mark.gpu
def test_constants_strides_and_cpu_tensors_are_respected(model):
    twin = qplug.graphed(model)
    for input in (sample(), sample(8)[::2], sample(1).expand(4, 64)):
        for offset, step in ((1, 3), (2.5, 700)):
            kwargs = {"timestep": torch.tensor(step), "extras": {"offset": offset}}
            torch.testing.assert_close(twin(input, **kwargs), model(input, **kwargs))


@pytest.mark.gpu
@pytest.mark.parametrize("max_graphs", [1, 2])
def test_the_least_recently_used_graph_goes(model, max_graphs):
    twin = qplug.graphed(model, max_graphs)
    for rows in (1, 2, 1, 3):
        input = sample(rows)
        assert torch.equal(twin(input), model(input))
    assert [len(capture.outcome.output) for capture in twin.forward.captures.values()] == [1, 3][-max_graphs:]


@pytest.mark.gpu
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_captured_again(model, change):
    twin, input = qplug.graphed(model), sample()
    before = twin(input)
    CHANGES[change](model)
    assert torch.equal(twin(input), model(input))
    assert not torch.equal(twin(input), before)


@pytest.mark.gpu
def test_modes_and_streams_can_change_between_calls(model):
    twin, input = qplug.graphed(model), sample()
    for mode in (torch.inference_mode(), torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream())):
        for _ in range(2):
            torch.cuda.synchronize()
            with mode:
                assert torch.equal(twin(input.clone()), model(input))
    assert len(twin.forward.captures) == 2


@pytest.mark.gpu
def test_moving_it_frees_the_graphs(model):
    twin = qplug.graphed(model)
    twin(sample())
    assert not twin.cpu().forward.captures


@pytest.mark.gpu
def test_what_no_graph_can_do_is_an_error_that_leaves_the_gpu_usable(model):
    twin, input = qplug.graphed(model), sample()
    with pytest.raises(qplug.UsageError, match="gives no gradients"):
        twin(sample().requires_grad_())
    with pytest.raises(qplug.UsageError, match="not a Boxed"):
        twin(input, extras={"cache": Boxed(input)})
    handle = model.layers.register_forward_hook(lambda _, __, output: output * output.max().item())
    with pytest.raises(qplug.QplugError, match="cannot be captured"):
        twin(input)
    handle.remove()
    assert torch.equal(twin(input), model(input))


@pytest.mark.filterwarnings("ignore:qplug.graphed runs")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_stands_in_a_diffusers_pipeline(device):
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = UNet2DModel(sample_size=8, block_out_channels=(32,), layers_per_block=1, **blocks).eval()
    pipeline = DDIMPipeline(unet, DDIMScheduler())

    def images():
        generator = torch.Generator().manual_seed(0)
        return pipeline.to(device)(2, generator, num_inference_steps=3, output_type="np").images

    expected = images()
    pipeline.unet = qplug.graphed(pipeline.unet)
    torch.testing.assert_close(images(), expected)
    assert len(pipeline.unet.forward.captures) == (device == "cuda")


class Writer(nn.Module):
    """It changes a tensor, a list and a dictionary that it is given, and a buffer of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x, residuals, features):
        self.calls += 1
        features["sum"] = x.add_(self.calls) + residuals.pop(0)
        return x, features


def written_arguments(device):
    torch.manual_seed(0)
    return torch.randn(3, device=device), list(torch.randn(2, 3, device=device)), {"kept": 1}


def on_copies(model):
    def call(*arguments):
        return Outcome.of(model, copy.deepcopy((arguments, {}))).deliver((arguments, {}))

    return call


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.inference_mode(False)
def test_what_a_call_writes_reaches_the_caller_once(device):
    model = Writer().to(device)
    twin = (qplug.graphed if device == "cuda" else on_copies)(copy.deepcopy(model))
    for _ in range(3):
        ours, theirs = written_arguments(device), written_arguments(device)
        last, output = ours[1][1], twin(*ours)
        torch.testing.assert_close((output, ours), (model(*theirs), theirs))
        assert output[0] is ours[0] and output[1] is ours[2] and ours[1][0] is last


@torch.inference_mode(False)
def test_copies_cannot_stand_for_inputs_that_overlap_or_change_shape():
    x = torch.zeros(4)
    outcome = Outcome.of(lambda a, b: a.add_(1) + b, ((x.clone(), x.clone()), {}))
    assert outcome.suits(((x, x.clone()), {}))
    assert not outcome.suits(((x, x.view(4)), {}))
    with pytest.raises(NotReplayableError, match="shape"):
        Outcome.of(lambda a: a.unsqueeze_(0), ((x,), {}))


@torch.inference_mode(False)
def test_a_write_that_torch_does_not_count_is_found():
    arguments = (torch.ones(2), torch.tensor(torch.nan), torch.ones(1).expand(0, 3), torch.ones(1).bool()), {}
    outcome = Outcome.of(lambda x, *others: x.data.zero_(), copy.deepcopy(arguments))
    assert (outcome.written, outcome.with_unseen_writes(arguments).written) == ([], [0])


class Keeper(nn.Module):
    """It updates tensors of its own in each way there is, and draws random numbers."""

    def __init__(self, device):
        super().__init__()
        self.norm, self.gain = nn.BatchNorm1d(64, device=device), 1
        self.average = nn.Parameter(torch.zeros(64, 64, device=device), requires_grad=False)
        self.register_buffer("peak", torch.full((1,), 50.0, device=device))
        self.tallies = {"calls": torch.zeros(1, device=device)}

    def forward(self, x, other=None):
        self.average.data.add_(1)
        self.tallies["calls"] += 1
        torch.maximum(self.peak, x.max()[None], out=self.peak)
        if other is not None:
            other.add_(1)
        return self.norm(x) * self.gain + torch.rand_like(x)

    def kept(self):
        return [*self.buffers(), self.average, self.tallies["calls"]]


@pytest.mark.parametrize("copied_bytes", [2000, 10**6])
@torch.inference_mode(False)
@torch.no_grad()
def test_updates_of_a_models_own_tensors_are_found_and_undone(copied_bytes, monkeypatch):
    monkeypatch.setattr("qplug.graphs.own_tensors.MAX_COPIED_BYTES", copied_bytes)
    model, input = Keeper("cpu"), torch.randn(4, 64)
    before = OwnTensors(model)
    model(input)
    assert set(before.updated()) == set(model.kept())
    undo, values = Undo(before.updated(), torch.default_generator), copy.deepcopy(model.kept())
    first = model(99 * input)
    undo()
    torch.testing.assert_close(model.kept(), values, rtol=0, atol=0)
    assert torch.equal(model(99 * input), first)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:qplug.graphed runs")
@torch.inference_mode(False)
@torch.no_grad()
def test_a_discarded_replay_or_first_call_leaves_no_trace():
    model, twin, input = Keeper("cuda"), qplug.graphed(Keeper("cuda")), sample()
    # A new gain voids a replay. A write into inputs that overlap voids the call that finds it.
    for gain, overlaps in [(1, False), (1, False), (2, False), (2, False), (2, True), (2, True)]:
        outputs = []
        for each in (model, twin):
            torch.manual_seed(gain)
            each.gain, x = gain, input.clone()
            outputs.append(each(x, x if overlaps else None))
        torch.testing.assert_close((outputs[1], twin.kept()), (outputs[0], model.kept()))


class Counter(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def test_what_a_recording_sets_in_a_model_is_undone():
    model = Counter(2, 2)
    model(torch.ones(2))
    attributes = Attributes(model)
    assert attributes.restore() is None
    model(torch.ones(2))
    assert (attributes.restore(), model.calls) == ("calls", 1)


@pytest.mark.gpu
def test_a_model_that_counts_in_python_runs_eagerly():
    model, input = Counter(64, 64).cuda(), sample()
    twin = qplug.graphed(copy.deepcopy(model))
    with pytest.warns(UserWarning, match="sets its attribute 'calls'"):
        assert all(torch.equal(twin(input), model(input)) for _ in range(3))
