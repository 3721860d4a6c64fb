import json

import diffusers
import httpx
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError
from PIL import Image
from pretrained_folders import (
    build,
    character_tokenizer,
    output_of,
    saved,
    tiny_pipeline,
    tiny_transformer,
    write_images,
)

import qplug
from qplug_models.source import find_source


@pytest.mark.parametrize(
    ("kind", "task"),
    [("gpt2", "causal-lm"), ("bert", "encoder"), ("t5", "encoder-decoder"), ("vit", "vision")],
)
def test_a_folder_with_a_model_alone(tmp_path, kind, task):
    model = tiny_transformer(kind)
    workload = build(saved(tmp_path, model), dtype=torch.bfloat16, batch=2)
    assert (workload.task, type(workload.model), workload.companions) == (task, type(model), {})
    assert "the inputs are random" in workload.warnings[0]
    assert output_of(workload).dtype == torch.bfloat16 and len(output_of(workload)) == 2


def test_speech(tmp_path):
    saved(tmp_path, tiny_transformer("wav2vec2"), transformers.Wav2Vec2FeatureExtractor())
    workload = build(tmp_path)
    assert workload.task == "speech" and output_of(workload).isfinite().all()


def test_a_speech_model_that_lacks_its_mask_for_training_is_built_the_same_each_time(tmp_path):
    model = tiny_transformer("wav2vec2")
    del model.wav2vec2.masked_spec_embed
    workload = build(saved(tmp_path, model, transformers.Wav2Vec2FeatureExtractor()))
    assert workload.warnings == () and not workload.model.wav2vec2.masked_spec_embed.any()


def test_folders_of_images(tmp_path):
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    model = saved(tmp_path / "model", tiny_transformer("vit"), processor)
    data = write_images(tmp_path / "data", [0, 255])
    workload = build(model, data=data, calibration=write_images(tmp_path / "other", [10, 20, 30]))
    assert [batch["pixel_values"].mean() for batch in workload.evaluation] == [-1, 1]
    assert len(workload.calibration().batches) == 3
    with pytest.raises(qplug.UsageError, match="repeats 1 of the images"):
        build(model, data=data, calibration=write_images(tmp_path / "copy", [255, 7], "bmp"))
    with pytest.raises(qplug.UsageError, match="has 2 images, but 5 are needed"):
        build(model, data=data, samples=5)


def test_images_as_cameras_and_scanners_save_them(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (20, 12)).save(tmp_path / "a.JPG", exif=turned)
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "b.png")
    (tmp_path / "._a.JPG").write_bytes(b"resource fork")
    settings = qplug.Settings(data=str(tmp_path))
    photograph, scan = (each.image for each in qplug.read_images(settings))
    assert photograph.size == (12, 20) and scan.getpixel((0, 0)) == (128, 128, 128)
    (tmp_path / "c.png").write_bytes(b"no image")
    with pytest.raises(qplug.UsageError, match=r"cannot read the image .*c\.png"):
        qplug.read_images(settings)


def test_a_pipeline_gives_its_denoiser_on_real_inputs(tmp_path):
    workload = build(saved(tmp_path / "model", tiny_pipeline()), steps=5)
    assert workload.model is workload.companions["pipeline"].unet
    assert workload.args[1] == 500 and output_of(workload).shape == (4, 3, 8, 8)
    calibration = workload.calibration().batches
    assert [int(timestep) for _, timestep in calibration] == [800, 600, 400, 200, 0]
    assert not torch.equal(calibration[0][0], workload.evaluation[0][0])

    batches = (
        build(tmp_path / "model", calibration=write_images(tmp_path / "white", [255])).calibration().batches
    )
    assert (batches[0][1][0], batches[-1][1][-1]) == (0, 999)
    assert batches[0][0][0].mean() == pytest.approx(1, abs=0.01)


def test_a_diffusers_model_alone_calibrates_on_noise_with_a_warning(tmp_path):
    workload = build(saved(tmp_path, tiny_pipeline().unet), dtype=torch.bfloat16)
    assert output_of(workload).shape == (1, 3, 8, 8) and workload.model.dtype == torch.bfloat16
    assert "calibrated on noise" in workload.calibration().warnings[0]


@pytest.mark.parametrize("kind", ["llama", "pipeline"])
def test_a_folder_that_qplug_saved(tmp_path, kind):
    parts = [tiny_pipeline()] if kind == "pipeline" else [tiny_transformer(kind), character_tokenizer()]
    original = build(saved(tmp_path / "float", *parts))
    qplug.quantize(original.model, "dense")
    qplug.save(original.model, tmp_path / "saved", companions=original.companions)
    loaded = build(tmp_path / "saved")
    assert loaded.companions.keys() == original.companions.keys()
    with torch.no_grad():
        assert torch.equal(loaded.model(*original.args, **original.kwargs)[0], output_of(original))


def test_a_saved_pipeline_keeps_the_buffers_that_were_saved_in_fp32(tmp_path):
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=1, attention_head_dim=16, out_channels=8, num_layers=1, sample_size=4
    )
    autoencoder = diffusers.AutoencoderKL(block_out_channels=(32,))
    pipeline = diffusers.DiTPipeline(transformer, autoencoder, diffusers.DDIMScheduler())
    original = build(saved(tmp_path / "float", pipeline), dtype=torch.bfloat16)
    qplug.save(original.model, tmp_path / "saved", companions=original.companions)
    loaded = build(tmp_path / "saved", dtype=torch.bfloat16)
    assert loaded.model.pos_embed.pos_embed.dtype == torch.float32
    assert torch.equal(output_of(loaded), output_of(original))


def test_code_in_a_folder_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = saved(tmp_path / "model", tiny_transformer("gpt2"))
    (folder / "own.py").write_text(
        "import pathlib\nfrom transformers import GPT2Config, GPT2LMHeadModel\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(GPT2Config):\n    model_type = 'own'\n"
        "class Own(GPT2LMHeadModel):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Own"], "model_type": "own", "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(qplug.UsageError, match="add --trust-remote-code"):
        build(folder)
    assert not (tmp_path / "ran").exists()
    assert type(build(folder, trust_remote_code=True).model).__name__ == "Own"


def test_missing_things_get_one_line(tmp_path):
    weightless = saved(tmp_path / "weightless", tiny_transformer("gpt2").config)
    for ref, message in [
        (tmp_path / "absent", "there is no folder"),
        (tmp_path, "has neither config.json nor model_index.json"),
        (weightless / "config.json", "is a file"),
        (weightless, "cannot load"),
    ]:
        with pytest.raises(qplug.UsageError, match=message) as caught:
            build(ref)
        assert "\n" not in str(caught.value)


@pytest.mark.hub
def test_a_hub_name():
    workload = build("openai/whisper-tiny", seq_len=4)
    assert workload.task == "speech" and output_of(workload).shape == (1, 4, 51865)


def test_a_dual_encoder_gets_images_and_captions(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes)
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessorPil(), character_tokenizer())
    workload = build(saved(tmp_path, transformers.CLIPModel(config), processor), batch=3)
    assert workload.task == "vision" and output_of(workload).shape == (3, 2)


def test_a_pipeline_around_a_transformer(tmp_path):
    dit = diffusers.DiTTransformer2DModel(
        2, 4, num_layers=2, sample_size=8, out_channels=8, num_embeds_ada_norm=1000
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    saved(tmp_path, diffusers.DiTPipeline(dit, vae, diffusers.DDIMScheduler()))
    workload = build(tmp_path, steps=2)
    summary = qplug.quantize(workload.model, "dense", calibration=workload.calibration())
    assert "transformer_blocks.1.attn1.to_q" in summary.quantized
    assert output_of(workload).shape == (2, 8, 8, 8)
    assert output_of(build(tmp_path / "transformer")).shape == (1, 8, 8, 8)
    assert output_of(build(tmp_path / "vae")).shape == (1, 3, 32, 32)


def test_code_in_a_pipeline_is_refused_too(tmp_path):
    folder = saved(tmp_path / "model", tiny_pipeline())
    (folder / "unet" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"unet": ["own", "Own"]}))
    with pytest.raises(qplug.UsageError, match="add --trust-remote-code"):
        build(folder)
    assert not (tmp_path / "ran").exists()


def test_a_cached_pipeline_outlasts_a_fault_of_the_hub(tmp_path, monkeypatch):
    load = diffusers.DiffusionPipeline.from_pretrained

    def failing_online(ref, local_files_only=False, **options):
        if not local_files_only:
            response = httpx.Response(503, request=httpx.Request("GET", "/"))
            raise HfHubHTTPError("unavailable", response=response)
        return load(ref, **options)

    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", failing_online)
    workload = build(saved(tmp_path, tiny_pipeline()), dtype=torch.bfloat16)
    assert "the cached copy" in workload.warnings[0] and output_of(workload).dtype == torch.bfloat16


def test_a_language_model_that_sees_is_saved_with_its_processor(tmp_path):
    text, vision = (tiny_transformer("llama").config, tiny_transformer("vit").config)
    model = transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=vision, text_config=text)
    )
    tokenizer = character_tokenizer()
    saved(tmp_path / "float", model, tokenizer)
    assert "will have no processor" in build(tmp_path / "float").warnings[0]

    images = transformers.CLIPImageProcessorPil(crop_size=16)
    saved(
        tmp_path / "float",
        transformers.LlavaProcessor(images, tokenizer, patch_size=8, chat_template="with images"),
    )
    for source, out in [("float", "first"), ("first", "second")]:
        workload = build(tmp_path / source)
        assert (workload.task, workload.warnings) == ("causal-lm", ())
        workload.companions["tokenizer"].chat_template = "text alone"
        qplug.save(workload.model, tmp_path / out, companions=workload.companions)
        processor = transformers.AutoProcessor.from_pretrained(tmp_path / out)
        assert (processor.image_processor.crop_size["height"], processor.chat_template) == (16, "with images")


@pytest.mark.parametrize(("classes", "name"), [(10, "TimmWrapperForImageClassification"), (0, None)])
def test_a_timm_configuration_with_classes_names_a_classifier(tmp_path, classes, name):
    config = {"architecture": "resnet18", "num_classes": classes, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert getattr(find_source(str(tmp_path)).model_class(), "__name__", None) == name


@torch.no_grad()
def test_a_timm_classifier_keeps_its_head_and_its_processor(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet").eval()
    timm.models.save_for_hf(model, tmp_path / "float", safe_serialization=True)
    config = json.loads((tmp_path / "float/config.json").read_text())
    config.pop("model_args", None)
    (tmp_path / "float/config.json").write_text(json.dumps(config))
    original = build(tmp_path / "float")
    qplug.save(original.model, tmp_path / "saved", companions=original.companions)
    for workload in (original, build(tmp_path / "saved")):
        assert workload.warnings == ()
        torch.testing.assert_close(output_of(workload), model(original.kwargs["pixel_values"]))


def test_a_head_that_no_class_is_named_for_is_not_dropped_in_silence(tmp_path):
    config = json.loads((saved(tmp_path, tiny_transformer("vit")) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": None}))
    assert "ViTModel leaves out 2 of its tensors, such as classifier.bias" in build(tmp_path).warnings[-1]
