import json
import random

import pytest
import transformers
from command_line import MODEL, Project, rows
from diffusion_models import tiny
from pretrained_folders import (
    build,
    character_tokenizer,
    saved,
    tiny_pipeline,
    tiny_transformer,
    write_images,
)

import qplug
from qplug.run.flag_use import check_flags

VALUES = dict.fromkeys(qplug.Settings.MODEL_FLAGS, 2) | dict.fromkeys(("data", "calibration", "prompt"), "a")
TEXT = "batch seq_len data calibration calibration_samples"
# What each kind of model has a use for, when it is the only flag.
USED = {
    "llama": f"{TEXT} prompt",
    "t5": f"{TEXT} prompt",
    "bert": TEXT,
    "vit": "batch data calibration calibration_samples",
    "wav2vec2": "batch data calibration calibration_samples",
    "unet-small": "batch seq_len calibration_samples height width",
    "UNet2DModel": "batch calibration_samples height width",
    "WanTransformer3DModel": "batch seq_len calibration_samples height width frames",
    "file": "calibration_samples",
}


def workload_of(kind, folder, **flags):
    if kind == "file":
        return build(f"{Project(folder).folder}/{MODEL}")
    if kind == "unet-small":
        return build(kind)
    if kind in ("pipeline", "UNet2DModel"):
        parts = [tiny_pipeline() if kind == "pipeline" else tiny_pipeline().unet]
    elif kind == "WanTransformer3DModel":
        parts = [tiny(kind)]
    else:
        companions = {
            "vit": transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}),
            "wav2vec2": transformers.Wav2Vec2FeatureExtractor(),
        }
        parts = [tiny_transformer(kind), companions.get(kind) or character_tokenizer()]
    return build(saved(folder / "model", *parts), **flags)


def accepted(workload, **others):
    def is_accepted(name):
        try:
            check_flags(workload, qplug.Settings(**{name: VALUES[name]} | others), ())
        except qplug.UsageError as error:
            assert f"--{name.replace('_', '-')}," in str(error)
            return False
        return True

    return set(filter(is_accepted, VALUES))


@pytest.mark.parametrize("kind", USED)
def test_each_kind_of_model_refuses_the_flags_that_it_would_ignore(tmp_path, kind):
    assert accepted(workload_of(kind, tmp_path)) == set(USED[kind].split())


def test_a_pipeline_refuses_a_length_and_a_column_that_it_lacks(tmp_path):
    assert VALUES.keys() - accepted(workload_of("pipeline", tmp_path)) == {"seq_len", "column"}


def test_samples_and_columns_need_data_that_has_them(tmp_path):
    (text := tmp_path / "text.jsonl").write_text(json.dumps({"text": "Some words. " * 99}))
    assert {"samples", "column"} <= accepted(workload_of("bert", tmp_path, data=text, seq_len=8))
    plain = text.rename(tmp_path / "text.txt")
    assert "column" not in accepted(workload_of("bert", tmp_path, data=plain, seq_len=8))
    images = accepted(workload_of("vit", tmp_path / "other", data=write_images(tmp_path / "images", [1])))
    assert "samples" in images and "column" not in images


@pytest.mark.parametrize("kind", ["llama", "bert", "vit"])
def test_quantize_refuses_what_only_measures(tmp_path, kind):
    workload = workload_of(kind, tmp_path)
    assert accepted(workload, timed=False) - {"seq_len"} == {"calibration", "calibration_samples"}
    with pytest.raises(qplug.UsageError, match="goes in --calibration"):
        check_flags(workload, qplug.Settings(data="data", timed=False), ())


def test_a_flag_is_a_wrong_call_unless_another_packages_metric_may_read_it(tmp_path):
    project, line = Project(tmp_path), f"run --model {MODEL} --backends float --repeats 1 --steps 3"
    done = project.call(line)
    assert done.returncode == 2 and "leave out --steps, which would be ignored" in done.stderr
    metric = """
        import qplug

        @qplug.hookimpl
        def qplug_measure(settings):
            return qplug.Metric("n", settings.steps)
    """
    project.install("metrics", "steps", metric)
    report = json.loads(project.call(f"{line} --format json").stdout)
    assert report["results"][1]["metrics"]["n"]["value"] == 3
    assert report["warnings"][0].startswith("--steps reaches only metric plugins")


def test_a_count_of_questions_needs_tasks(tmp_path):
    done = Project(tmp_path).call(f"run --model {MODEL} --task-samples 3")
    assert done.returncode == 2 and "--task-samples" in done.stderr


@pytest.fixture
def with_texts(tmp_path):
    project = Project(tmp_path)
    saved(tmp_path / "bert", tiny_transformer("bert"), character_tokenizer())
    for name in ("data", "calibration"):
        project.write(f"{name}.csv", "id,body\n1," + "".join(random.Random(name).choices("abcdefgh", k=200)))
    return project


@pytest.mark.parametrize("command", ["run --backends float,dense:smooth=false", "quantize --backend float"])
def test_calibration_that_no_variant_uses_is_a_wrong_call(with_texts, command):
    done = with_texts.call(f"{command} --model bert --calibration calibration.csv --out out")
    assert done.returncode == 2 and "leave out --calibration, which would be ignored" in done.stderr


def test_a_rows_command_has_calibration_only_if_the_row_used_it(with_texts):
    flags = "--data data.csv --calibration calibration.csv --column body --seq-len 16 --repeats 1 --no-reload"
    done = with_texts.call(f"run --model bert --backends dense,dense:smooth=false {flags} --format json")
    commands = [rows(done.stdout)[name]["command"] for name in ("dense", "dense:smooth=false")]
    assert ["--calibration" in command for command in commands] == [True, False]
    assert with_texts.call(commands[1].removeprefix("qplug")).returncode == 0
