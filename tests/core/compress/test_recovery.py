"""`recover=STEPS`, from Python."""

import copy
import functools
import gc
import weakref

import pytest
import tiny_models
import torch
from fake_backends import PlainInt8, install_backend
from pretrained_folders import tiny_pipeline, tiny_transformer
from tiny_models import relative_error
from torch import nn

import qplug
from qplug.compress.recovery import job, memory, text, trajectories
from qplug.layers.label import label_of
from qplug.variants.resolve import resolve_variant

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = [
    torch.float32,
    *(pytest.param(dtype, marks=pytest.mark.extended) for dtype in (torch.bfloat16, torch.float16)),
]
BSR = "bsr:block=16:sparsity=0.3"
BY_BLOCK = qplug.Recovery(by_block=True)


def inputs(rows, seed):
    """Of low rank, as real features are."""
    mixing = torch.randn(12, 64, generator=torch.Generator().manual_seed(0))
    return torch.randn(rows, 12, generator=torch.Generator().manual_seed(seed)) @ mixing / 3


BATCHES = list(inputs(1024, 1).split(64))


@functools.cache
def _trained():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16))
    optimizer, data = torch.optim.Adam(model.parameters(), 1e-2), inputs(512, 2)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(data), data[:, :16].sin()).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval()


def trained():
    return copy.deepcopy(_trained())


def compressed(variant, recovery=None):
    summary = qplug.quantize(model := trained(), f"{variant}:protect=false", BATCHES, recovery=recovery)
    return model, summary


@torch.no_grad()
def fresh_error(model):
    return relative_error(model(inputs(512, 3)), _trained()(inputs(512, 3)))


def same_tensors(one, other):
    ours, theirs = one.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("variant", ["sparse:prune=magnitude", "sparse", BSR, "int4:method=nearest"])
def test_it_lowers_a_trained_models_error_on_fresh_inputs(variant, by_block):
    model, summary = compressed(f"{variant}:recover=100", qplug.Recovery(by_block=by_block))
    assert fresh_error(model) < 0.95 * fresh_error(compressed(variant)[0])
    assert (summary.recovered.kept, summary.recovered.by_block) == (True, by_block)
    assert "so the trained weights were kept" in str(summary)


@pytest.mark.parametrize("variant", ["sparse", "sparse:rotate=true", "dense", BSR, "int4"])
def test_the_pattern_and_the_format_hold_and_the_checkpoint_is_ordinary(variant, tmp_path):
    (model, _), (plain, _) = compressed(f"{variant}:recover=20"), compressed(variant)
    assert not same_tensors(model, plain)
    assert label_of(model[0]) == label_of(plain[0])
    for (name, ours), theirs in zip(model.state_dict().items(), plain.state_dict().values(), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert ours.is_contiguous()
        assert name.endswith(("values", "codes", "scales", "bias")) or torch.equal(ours, theirs)
    qplug.save(model, tmp_path / "saved")
    assert torch.equal(qplug.load(tmp_path / "saved", trained())(BATCHES[0]), model(BATCHES[0]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("variant", "convolution"),
    [
        *((variant, False) for variant in ("int4", BSR)),
        *(
            (f"{backend}:rotate={rotate}:smooth={smooth}", convolution)
            for backend in ("dense", "sparse")
            for rotate, smooth in [("false", "false"), ("false", "true"), ("true", "true")]
            for convolution in (False, True)
        ),
    ],
)
def test_a_trainable_form_is_the_weight_that_its_layer_then_stores(variant, convolution, device):
    model = nn.Sequential(nn.Conv2d(6, 5, (3, 2)) if convolution else nn.Linear(70, 21)).to(device)
    model[0].weight.data[1] = 0
    batch = (
        torch.randn(40, 6, 8, 8) * torch.rand(6, 1, 1)
        if convolution
        else torch.randn(300, 70) * torch.rand(70)
    )
    qplug.quantize(model, f"{variant}:protect=false", [batch])
    layer, before = model[0], model[0].dequantize()
    form = resolve_variant(variant).plugin.hook.qplug_make_trainable(layer=layer, options=None)
    torch.testing.assert_close(form(), before)

    form().backward(torch.randn_like(before))
    with torch.no_grad():
        for name, rate in form.rates.items():
            form.get_parameter(name).add_(200 * rate * form.get_parameter(name).grad.sign())
        assert torch.equal(layer.dequantize(), before)
        layer.load_state_dict(layer.state_dict() | form.tensors(), assign=True)
        assert relative_error(form(), before) > 0.1
        # The scales of int4 are rounded to FP16.
        torch.testing.assert_close(layer.dequantize(), form(), rtol=1e-3, atol=1e-6)


def test_it_is_seeded_and_leaves_the_callers_state_alone():
    def recover(seed):
        model = trained().train()
        model.append(nn.LayerNorm(16)).append(nn.Dropout())
        state = torch.get_rng_state()
        with torch.inference_mode():
            recovery = qplug.Recovery(settings=qplug.Settings(seed=seed))
            qplug.quantize(model, "sparse:recover=10", BATCHES, recovery=recovery)
        assert torch.equal(torch.get_rng_state(), state)
        assert all(module.training for module in model.modules())
        assert model[5].weight.requires_grad
        assert model[5].weight.grad is None
        return model

    assert same_tensors(recover(0), recover(0))
    assert not same_tensors(recover(0), recover(1))


@pytest.mark.parametrize("recovery", [None, BY_BLOCK])
def test_training_that_harms_is_thrown_away(monkeypatch, recovery):
    monkeypatch.setattr("qplug_int8.trainable.TrainableInt8.rates", {"shift": 30.0})
    model, summary = compressed("sparse:recover=5", recovery)
    assert same_tensors(model, compressed("sparse")[0])
    assert "so the untrained weights were kept" in str(summary)


def test_held_out_inputs_are_never_trained_on():
    model, seen = trained(), {True: set(), False: set()}
    model.register_forward_pre_hook(
        lambda _, args: seen[torch.is_grad_enabled()].update(args[0][:, 0].tolist())
    )
    qplug.quantize(model, "int4:method=nearest:recover=30", inputs(64, 1))
    assert (len(seen[True]), len(seen[False] - seen[True])) == (56, 8)


def test_progress_gives_the_steps_and_the_loss(monkeypatch, capsys):
    stages = []
    compressed("int4:recover=15", qplug.Recovery(progress=lambda *stage: stages.append(stage)))
    stages = [stage for stage in stages if stage[0].startswith("recovering")]
    assert [stage[1:] for stage in stages] == [(0, 15), (10, 15), (15, 15)]
    assert float(stages[-1][0].removeprefix("recovering, at a loss of ")) > 0
    monkeypatch.setattr("qplug.compress.recovery.session._SECONDS_BETWEEN_LINES", 0)
    compressed("int4:recover=15")
    assert f"qplug: {stages[-1][0]} (15/15)" in capsys.readouterr().err


def test_it_goes_block_by_block_where_the_estimate_does_not_fit(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 250_000)
    _, summary = compressed("sparse:prune=magnitude:recover=10")
    assert (summary.recovered.by_block, summary.recovered.kept) == (True, True)
    assert "block by block: the whole model needs at least" in str(summary)


def failing_once(monkeypatch, error):
    errors, train = [error], job.train

    def fail(*arguments):
        yield from train(*arguments)
        if errors:
            raise errors.pop()

    monkeypatch.setattr(job, "train", fail)


def test_it_goes_block_by_block_after_running_out_of_memory(monkeypatch):
    failing_once(monkeypatch, torch.OutOfMemoryError())
    model, summary = compressed("sparse:recover=10")
    assert "ran out of memory" in str(summary)
    assert same_tensors(model, compressed("sparse:recover=10", BY_BLOCK)[0])


@pytest.mark.parametrize("recovery", [None, BY_BLOCK])
def test_a_fault_in_training_leaves_the_compressed_model(monkeypatch, recovery):
    failing_once(monkeypatch, RuntimeError("no luck"))
    with pytest.raises(qplug.QuantizeError, match=r"recovering failed: .*no luck; the model still runs"):
        qplug.quantize(model := trained(), "sparse:recover=10:protect=false", BATCHES, recovery=recovery)
    assert same_tensors(model, compressed("sparse")[0])


def test_the_float_layers_are_freed_afterwards():
    model = trained()
    storage = weakref.ref(model[2].weight.untyped_storage())
    summary = qplug.quantize(model, "int4:recover=2:protect=false", BATCHES)
    gc.collect()
    assert summary.recovered
    assert storage() is None


@pytest.mark.parametrize(
    ("variant", "calibration", "message"),
    [
        ("int4:recover=5", None, "recover= needs inputs, which a Sequential cannot sample"),
        ("int4:recover=5", [inputs(1, 0)], "give two calibration batches or more"),
        ("int4:recover=5", [torch.ones(2, 3)] * 2, "cannot copy and run the float model"),
        ("int4:recover=-1", BATCHES, "recover must be 0 or more"),
        ("fp8:recover=5", BATCHES, "fp8 has no trainable layers; leave out recover"),
    ],
)
def test_a_wrong_call_changes_nothing(variant, calibration, message):
    with pytest.raises(qplug.UsageError, match=message):
        qplug.quantize(model := trained(), variant, calibration)
    assert same_tensors(model, _trained())


def test_a_recipe_trains_only_the_layers_that_ask_and_can(monkeypatch, tmp_path):
    install_backend(
        monkeypatch,
        "rigid",
        quantize_layer=lambda layer: PlainInt8(layer),
        make_trainable=lambda: qplug.Skip("rigid"),
    )

    def by_recipe(steps):
        variants = {"0": f"sparse:recover={steps}", "2": "int4", "4": f"rigid:recover={steps // 2}"}
        lines = [f'"{name}" = "{variant}:protect=false"' for name, variant in variants.items()]
        (tmp_path / "mix.toml").write_text("\n".join(["version = 1", "[layers]", *lines]))
        return (model := trained()), qplug.quantize(model, tmp_path / "mix.toml", BATCHES)

    (model, summary), (plain, _) = by_recipe(20), by_recipe(0)
    assert [same_tensors(model[index], plain[index]) for index in (0, 2, 4)] == [False, True, True]
    assert summary.recovered.steps == 20
    assert "recovery left 1 of the layers as they were: rigid" in summary.notes


def test_a_block_that_runs_twice_is_trained_only_with_the_whole_model():
    def recover(recovery):
        model = nn.Sequential(*[trained()[2]] * 2, trained()[4])
        return qplug.quantize(model, "sparse:recover=10:protect=false", BATCHES, recovery=recovery)

    assert "left 1 of the layers as they were: their blocks cannot be run apart" in str(recover(BY_BLOCK))
    assert "recovery left" not in str(recover(None))


@pytest.fixture
def short_text(monkeypatch):
    monkeypatch.setattr(text, "_CPU_STEP", (8, 16))
    monkeypatch.setattr(text, "_GPU_STEP", (8, 16))


@pytest.mark.usefixtures("short_text")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("by_block", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_language_model_samples_its_own_text(dtype, by_block, device):
    model = tiny_transformer("llama").to(device, dtype)
    recovery = qplug.Recovery(settings=qplug.Settings(seq_len=16), by_block=by_block)
    summary = qplug.quantize(model, "sparse:recover=16", recovery=recovery)
    assert (summary.recovered.source, summary.recovered.loss) == ("40 x 16 sampled tokens", "KL")
    assert summary.recovered.kept
    assert label_of(model.model.layers[0].mlp.up_proj).options["prune"] == "sparsegpt"
    assert model.config.use_cache
    assert model(torch.tensor([[1, 2, 3]], device=device)).logits.dtype == dtype


@pytest.mark.usefixtures("short_text")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "variant"), [("gpt2", "int4"), ("llama", BSR)])
def test_given_text_is_trained_on_without_its_padding_and_is_continued(kind, variant, device, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_BATCH_BYTES", 500_000)
    model, windows = tiny_transformer(kind).to(device), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: windows.extend(
            kwargs["input_ids"].tolist() if torch.is_grad_enabled() else []
        ),
        with_kwargs=True,
    )
    mask = (torch.arange(20) < 16).long().expand(4, -1)
    summary = qplug.quantize(model, f"{variant}:recover=12", {"input_ids": 7 * mask, "attention_mask": mask})
    assert "4 x 16 calibration tokens and " in summary.recovered.source
    assert [7] * 16 in windows
    assert any(window[:8] == [7] * 8 and window != [7] * 16 for window in windows)


@pytest.mark.extended
@pytest.mark.parametrize("recovery", [None, BY_BLOCK])
def test_an_encoder_decoder_recovers_on_its_batches(recovery):
    batches = [
        {"input_ids": ids, "decoder_input_ids": ids, "use_cache": True}
        for ids in torch.randint(50, (6, 8, 6))
    ]
    variant = "sparse:prune=magnitude:smooth=false:recover=40"
    assert qplug.quantize(tiny_models.t5(), variant, batches, recovery=recovery).recovered.kept


@pytest.mark.extended
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "by_block"), [(torch.float32, False), (torch.float32, True), (torch.float16, False)]
)
def test_a_pipeline_samples_its_own_trajectories(dtype, by_block, device, monkeypatch):
    monkeypatch.setattr(trajectories, "_GPU_IMAGES", 4)
    pipeline = tiny_pipeline().to(device)
    pipeline.unet.to(dtype)
    recovery = qplug.Recovery(pipeline, qplug.Settings(steps=4), by_block)
    summary = qplug.quantize(pipeline.unet, "sparse:recover=16", recovery=recovery)
    assert summary.recovered.source == "the trajectories of 8 images"
    assert summary.recovered.kept


@pytest.mark.extended
def test_a_pipeline_draws_the_given_prompts_or_its_own(tmp_path):
    plain, prompts = tiny_pipeline(), []

    class Prompted(type(plain)):
        def __call__(self, prompt, **options):
            prompts.extend(prompt)
            return super().__call__(batch_size=len(prompt), **options)

    def drawn(**settings):
        prompts.clear()
        pipeline = Prompted(copy.deepcopy(plain.unet), plain.scheduler)
        recovery = qplug.Recovery(pipeline, qplug.Settings(steps=1, **settings))
        qplug.quantize(pipeline.unet, "int4:method=nearest:recover=6", recovery=recovery)
        return set(prompts)

    (tmp_path / "prompts.txt").write_text("a cat\na dog\n")
    assert drawn(calibration=str(tmp_path / "prompts.txt")) == {"a cat", "a dog"}
    assert len(drawn()) == 4 + 4


@pytest.mark.extended
def test_calibration_images_are_trained_on_beside_the_trajectories():
    pipeline, noised = tiny_pipeline(), [(torch.randn(4, 3, 8, 8), torch.arange(4))] * 2
    recovery = qplug.Recovery(pipeline, qplug.Settings(steps=1, calibration="images"))
    summary = qplug.quantize(pipeline.unet, "int4:method=nearest:recover=2", noised, recovery=recovery)
    assert summary.recovered.source == "the trajectories of 4 images, and 2 calibration batches"


def test_a_batch_of_trajectories_spans_the_timesteps_and_its_rows_stay_whole():
    # As many ids as rows, though they belong to no row.
    ids = torch.arange(8)
    calls = [{"x": 10 * step + ids[:, None], "t": torch.tensor(step), "ids": ids} for step in range(5)]
    mixed = trajectories._mixed(calls)
    assert sorted(torch.cat([call["x"] for call in mixed]).flatten().tolist()) == [
        10 * step + row for step in range(5) for row in range(8)
    ]
    for call in mixed:
        assert len(call["t"].unique()) > 1
        assert torch.equal(call["x"][:, 0], 10 * call["t"] + call["ids"])


@pytest.mark.extended
@pytest.mark.parametrize("device", DEVICES)
def test_flux_recovers_block_by_block(device):
    from diffusers import FluxTransformer2DModel

    sizes = {
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "axes_dims_rope": (4, 6, 6),
        "in_channels": 8,
    }
    model = FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        guidance_embeds=True,
        **sizes,
    ).to(device, torch.bfloat16)
    shapes = {
        "hidden_states": (2, 16, 8),
        "encoder_hidden_states": (2, 4, 32),
        "pooled_projections": (2, 32),
        "timestep": (2,),
        "guidance": (2,),
        "img_ids": (16, 3),
        "txt_ids": (4, 3),
    }
    calls = [
        {name: torch.randn(shape).to(device, torch.bfloat16) for name, shape in shapes.items()}
        for _ in range(4)
    ]
    summary = qplug.quantize(model, "sparse:recover=8", calls, random_weights=True, recovery=BY_BLOCK)
    assert summary.recovered.kept
    assert "cannot be run apart" not in str(summary)


@pytest.mark.gpu
@pytest.mark.usefixtures("short_text")
def test_a_model_that_waits_on_the_cpu_recovers_on_the_gpu():
    model = tiny_transformer("llama")
    summary = qplug.quantize(model, "sparse:recover=16", device="cuda")
    assert (summary.recovered.by_block, summary.recovered.kept) == (True, True)
    assert all(tensor.is_cpu for tensor in model.state_dict().values())
