"""`recover=STEPS` in the commands, and in `from_pretrained`."""

import pytest
import torch
from command_line import MODEL, rows
from pretrained_folders import character_tokenizer, tiny_pipeline, tiny_transformer

import qplug


def test_run_recovers_and_says_what_it_kept(project):
    done = project.call(
        f"run --model {MODEL} --backends int4:recover=5:protect=false --repeats 1 --format json"
    )
    assert done.returncode == 0, done.stderr
    (note,) = (
        note for note in rows(done.stdout)["int4:recover=5:protect=false"]["notes"] if "held-out" in note
    )
    assert note.startswith("recovered for 5 steps on 3 calibration batches")


@pytest.mark.extended
def test_run_has_a_pipeline_sample_its_trajectories(project):
    tiny_pipeline().save_pretrained(project.folder / "pipeline")
    done = project.call(
        "run --model pipeline --backends sparse:recover=4 --steps 2 --repeats 1 --format json"
    )
    assert done.returncode == 0, done.stderr
    assert "on the trajectories of 4 images" in str(rows(done.stdout)["sparse:recover=4"]["notes"])


@pytest.mark.extended
def test_quantize_saves_a_recovered_language_model(project):
    for part in (tiny_transformer("llama"), character_tokenizer()):
        part.save_pretrained(project.folder / "llama")
    done = project.call("quantize --model llama --backend sparse:recover=8 --calibration-samples 4 --out out")
    assert done.returncode == 0, done.stderr
    assert "so the trained weights were kept" in " ".join(done.stdout.split())
    assert qplug.load(project.folder / "out")(torch.tensor([[3, 4]])).logits.isfinite().all()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"run --model {MODEL} --backends fp8:recover=5", "fp8 has no trainable layers"),
        (
            f"tune --model {MODEL} --backends int4:recover=5 --objective size --max-error 0.1 --out tuned",
            "tune without recover, and add it to the recipe",
        ),
    ],
)
def test_what_cannot_recover_is_a_wrong_call(project, command, message):
    done = project.call(command)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.extended
def test_loading_refuses_to_recover(tmp_path):
    model = tiny_transformer("llama")
    model.save_pretrained(tmp_path)
    with pytest.raises(qplug.UsageError, match="recover= needs the whole float model"):
        type(model).from_pretrained(tmp_path, quantization_config=qplug.hf.QplugConfig("int4:recover=5"))
