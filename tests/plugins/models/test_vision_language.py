import copy

import pytest
import torch
import transformers
from command_line import Project, rows, values
from pretrained_folders import (
    CHARACTERS,
    build,
    character_tokenizer,
    saved,
    spelled,
    tiny_transformer,
    write_images,
)
from tokenizers import decoders

import qplug
from qplug.registry import METRICS, load_plugin
from qplug.run.inspection import inspect_variant
from qplug.run.measure_model import ModelMeter
from qplug_metrics.likelihood import likelihood_metrics

TEMPLATE = (
    "<s>{% for part in messages[0].content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}="
)
SHORT = {"seq_len": 16, "calibration_samples": 2}


def llava(folder, template=TEMPLATE, patch_size=8):
    text, vision = tiny_transformer("llama").config, tiny_transformer("vit").config
    text.vocab_size, text.max_position_embeddings = len(CHARACTERS) + 1, 128
    vision = transformers.CLIPVisionConfig(**vision.to_diff_dict() | {"model_type": "clip_vision_model"})
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=len(CHARACTERS), vision_feature_layer=-1
    )
    tokenizer = character_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(images, tokenizer, patch_size=patch_size, chat_template=template)
    return saved(folder, transformers.LlavaForConditionalGeneration(config), processor)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return llava(tmp_path_factory.mktemp("llava"))


@pytest.mark.parametrize("template", [TEMPLATE, None, "no image"])
def test_without_images_the_vision_layers_are_timed_and_are_not_calibrated(tmp_path, template):
    workload = build(llava(tmp_path, template), batch=2, **SHORT)
    assert workload.kwargs["pixel_values"].shape == (2, 3, 16, 16)
    summary = qplug.quantize(workload.model, "dense", workload.calibration)
    is_smoothed = {
        name: hasattr(workload.model.get_submodule(name), "input_scale") for name in summary.quantized
    }
    assert {smoothed for name, smoothed in is_smoothed.items() if "vision_tower" in name} == {False}
    assert {smoothed for name, smoothed in is_smoothed.items() if "language_model" in name} == {True}
    assert "give a folder of images as --calibration" in summary.warnings[0]


@torch.no_grad()
def test_only_the_answer_is_scored_and_it_shows_damage_to_the_vision_layers(model, tmp_path):
    data = write_images(tmp_path / "data", [0, 255])
    (data / "0.txt").write_text("<image>a black square, and more")
    workload = build(model, data=data, **SHORT)
    captioned, answered = workload.evaluation
    assert spelled(captioned["labels"][captioned["labels"] >= 0]) == "a black square, "
    assert (answered["labels"] >= 0).sum() == 16 and workload.details["captions"] == 1

    damaged = copy.deepcopy(workload.model)
    damaged.model.vision_tower.apply(lambda part: isinstance(part, torch.nn.Linear) and part.weight.mul_(50))
    perplexity, kl, _ = likelihood_metrics(damaged, workload.model, [captioned])
    assert perplexity.value == pytest.approx(damaged(**captioned).loss.exp().item(), rel=1e-5)
    assert kl.value > 1e-3


def test_text_and_images_can_be_mixed(model, tmp_path):
    (tmp_path / "text.txt").write_text("The tide comes in twice a day. " * 9)
    workload = build(
        model, data=tmp_path / "text.txt", calibration=write_images(tmp_path / "a", [1, 2]), **SHORT
    )
    assert all("pixel_values" not in batch for batch in workload.evaluation) and workload.evaluation
    calibration = workload.calibration()
    assert ["pixel_values" in batch for batch in calibration.batches] == [True, True, False, False]
    assert calibration.warnings == ()
    with pytest.raises(qplug.UsageError, match="repeats 1 of the images"):
        build(model, data=write_images(tmp_path / "b", [2]), calibration=tmp_path / "a")


def test_a_processor_that_fails_is_not_passed_over_in_silence(tmp_path):
    broken = llava(tmp_path / "model", patch_size=None)
    assert "was given text alone" in build(broken).warnings[0]
    with pytest.raises(qplug.UsageError, match="cannot be given images"):
        build(broken, data=write_images(tmp_path / "data", [0]))


@pytest.mark.extended
def test_a_run_on_images(model, tmp_path):
    write_images(tmp_path / "data", [0, 255])
    flags = "--data data --seq-len 16 --calibration-samples 2 --repeats 1 --no-reload --format json"
    done = Project(tmp_path).call(f"run --model {model} --backends dense {flags}")
    figures = values(rows(done.stdout)["dense"])
    assert 0 < figures["kl"] < 0.1 and figures["decode_tokens_per_s"] > 0


@pytest.mark.gpu
def test_a_row_on_a_gpu_decodes_after_an_image_was_timed(model, tmp_path):
    data = write_images(tmp_path / "data", [0, 255])
    workload = build(model, device="cuda", dtype=torch.bfloat16, data=data, **SHORT)
    plugins = [load_plugin(METRICS, "language")]
    meter = ModelMeter(workload, qplug.Settings(), torch.device("cuda", 0), plugins, repeats=3)
    result = meter.variant(inspect_variant("dense"))
    assert result.metrics["kl"].value < 0.1 and "graphed_tokens_per_s" in result.metrics, result
