import copy
import json

import diffusers
import pytest
import torch
from command_line import Project, rows, values
from diffusion_models import flux, stable_diffusion, tiny, wan
from pretrained_folders import build, output_of, saved, write_images

import qplug
from qplug.inputs.batches import as_batch
from qplug.layers.label import compressed_layers

BOTH = "--model float --components transformer,text_encoder_2 --height 64 --width 96 --steps 2"
SMALL = {"height": 16, "width": 32, "seq_len": 16, "steps": 2}


@pytest.fixture(scope="module")
def flux_folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("flux"), flux())


def compressed(pipeline):
    models = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
    return {name for name, model in models.items() if any(compressed_layers(model))}


def latents(pipeline):
    noise = torch.Generator().manual_seed(0)
    return pipeline(
        "a pier", height=16, width=16, num_inference_steps=2, generator=noise, output_type="latent"
    )[0]


@pytest.mark.extended
def test_two_components_go_through_run_quantize_and_loading(tmp_path):
    project, pipeline = Project(tmp_path), flux()
    saved(tmp_path / "float", pipeline)
    done = project.call(f"run {BOTH} --backends dense --repeats 1 --samples 1 --format json")
    assert done.returncode == 0, done.stderr
    asked = {"components": "transformer,text_encoder_2", "height": 64, "width": 96}
    assert asked.items() <= json.loads(done.stdout)["workload"].items()
    row = rows(done.stdout)["dense"]
    assert 0 < values(row)["trajectory_rel_error"] < 0.05 and 20 < values(row)["image_psnr_db"] < 100
    assert "load_s" in values(row) and not any("never reached" in each for each in row["warnings"])

    assert project.call(f"quantize {BOTH} --backend dense --out calibrated").returncode == 0
    loaded = qplug.load_companions(tmp_path / "calibrated", qplug.load(tmp_path / "calibrated"))["pipeline"]
    assert compressed(loaded) == {"transformer", "text_encoder_2"}
    assert torch.equal(
        latents(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "calibrated")), latents(loaded)
    )

    again = project.call(f"run {BOTH.replace('float', 'calibrated')} --repeats 1 --format json")
    assert values(rows(again.stdout)["baseline"])["load_s"] > 0

    assert project.call(f"quantize {BOTH} --backend dense:smooth=false --out plain").returncode == 0
    parts = (pipeline.transformer, pipeline.text_encoder_2)
    assert row["layers"]["quantized"] == sum(len(qplug.quantize(each, "dense").quantized) for each in parts)
    assert torch.equal(
        latents(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "plain")), latents(pipeline)
    )


@pytest.mark.extended
def test_two_components_are_tuned_and_saved_together(tmp_path):
    saved(tmp_path / "float", flux())
    flags = "--seq-len 16 --samples 1 --repeats 1 --backends dense --objective size --max-error 0.5 --out out"
    done = Project(tmp_path).call(f"tune {BOTH} {flags}")
    assert done.returncode == 0, done.stderr
    assert compressed(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out")) == {
        "transformer",
        "text_encoder_2",
    }


def test_each_component_is_protected_and_calibrated_as_if_it_were_alone(flux_folder):
    workload = build(flux_folder, components="text_encoder_2, transformer", **SMALL)
    assert list(workload.model) == ["transformer", "text_encoder_2"]
    alone, batches = copy.deepcopy(workload.model), workload.calibration().batches
    summary = qplug.quantize(workload.model, "dense", batches)
    assert summary.skipped["transformer.proj_out"] == "protected first or last layer"
    for name, part in alone.items():
        calls = [as_batch(part, *batch[name]) for batch in batches if name in batch]
        qplug.quantize(part, "dense", calls)
    torch.testing.assert_close(workload.model.state_dict(), alone.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "call"), [("vae", "vae.decode"), ("text_encoder", "text_encoder")])
def test_a_component_other_than_the_denoiser(flux_folder, tmp_path, name, call):
    workload = build(flux_folder, components=name, **SMALL)
    assert list(workload.kwargs) == [call] and "decode" not in vars(workload.model[name])
    qplug.quantize(workload.model, "dense", workload.calibration)
    qplug.save(workload.model, tmp_path, companions=workload.companions)
    assert compressed(build(tmp_path, **SMALL).companions["pipeline"]) == {name}


def test_the_report_gets_the_size_that_was_drawn(flux_folder):
    workload = build(flux_folder, **SMALL | {"height": 20})
    assert output_of(workload).shape == (1, 2 * 4, 16)
    assert (workload.details["height"], workload.details["width"]) == (16, 32)
    assert workload.warnings == ("the pipeline changed --height 20 to 16",)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"components": "tokenizer"}, "no model 'tokenizer'; choose from .*text_encoder_2"),
        ({"frames": 5}, "leave out --frames"),
        ({"seq_len": 600}, "FluxPipeline refused its inputs: .*512"),
    ],
)
def test_what_a_pipeline_cannot_do_is_refused(flux_folder, flags, message):
    with pytest.raises(qplug.UsageError, match=message):
        build(flux_folder, **SMALL | flags)


def test_a_video_pipeline(tmp_path):
    workload = build(saved(tmp_path, wan()), frames=5, components="transformer,text_encoder", **SMALL)
    assert workload.kwargs["transformer"][1]["hidden_states"].shape == (1, 16, 2, 2, 4)
    assert workload.details["frames"] == 5


@pytest.mark.parametrize("kind", ["Img2Img", "Inpaint", "ControlNet", "ControlNetImg2Img"])
def test_an_input_image_comes_from_the_data(tmp_path, kind):
    parts = {}
    if "ControlNet" in kind:
        parts["controlnet"] = tiny("ControlNetModel")
        # A new ControlNet adds zeros.
        for weight in parts["controlnet"].parameters():
            weight.data.normal_(std=0.3)
    model = saved(tmp_path / "model", stable_diffusion(f"StableDiffusion{kind}Pipeline", **parts))
    with pytest.raises(qplug.UsageError, match="give a folder of images as --data"):
        build(model)
    dark, light = (
        build(model, data=write_images(tmp_path / str(shade), [shade]), width=16, batch=2, steps=4)
        for shade in (0, 255)
    )
    assert output_of(dark).shape == (4, 4, 8, 16)
    assert not torch.allclose(output_of(dark), output_of(light))
    assert "give other images as --calibration" in dark.calibration().warnings[0]


def test_input_images_have_captions_and_are_kept_apart_from_calibration(tmp_path):
    pipeline = stable_diffusion("StableDiffusionImg2ImgPipeline")
    data, copied = (str(write_images(tmp_path / name, [9])) for name in ("data", "copy"))

    def sample(calibrating=False, **flags):
        settings = qplug.Settings(steps=2, data=data, **flags)
        return qplug.sample_pipeline(pipeline, pipeline.unet, settings, calibration=calibrating).images

    built_in, told = sample(), sample(prompt="a café")
    (tmp_path / "data" / "0.txt").write_text("a café\n", "utf-8-sig")
    assert torch.equal(sample(), told) and not torch.equal(built_in, told)
    with pytest.raises(qplug.UsageError, match="repeats 1 of the images"):
        sample(True, calibration=copied)


def test_quantize_asks_for_an_image_only_to_calibrate(tmp_path):
    project = Project(tmp_path)
    saved(tmp_path / "float", stable_diffusion("StableDiffusionImg2ImgPipeline"))
    assert project.call("quantize --model float --backend dense:smooth=false --out plain").returncode == 0
    done = project.call("quantize --model float --backend dense --out smoothed")
    assert done.returncode == 2 and "give a folder of images as --data" in done.stderr
    write_images(tmp_path / "images", [40])
    done = project.call(
        "quantize --model float --backend dense --calibration images --steps 2 --out smoothed"
    )
    assert done.returncode == 0 and "calibrated on the pipeline's own" in done.stdout
