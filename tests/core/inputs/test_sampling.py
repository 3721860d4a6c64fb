import pytest
import torch
from diffusers import DDIMPipeline, DDPMScheduler
from diffusion_models import stable_diffusion
from pretrained_folders import tiny_pipeline

import qplug


def sample(pipeline, calibrating=False, **flags):
    settings = qplug.Settings(**{"steps": 4} | flags)
    return qplug.sample_pipeline(pipeline, pipeline.unet, settings, calibration=calibrating)


@pytest.fixture(scope="module")
def text_to_image():
    return stable_diffusion()


def test_a_noisy_sampler_gives_way_to_ddim():
    pipeline = tiny_pipeline()
    samples = sample(pipeline, samples=2, seed=3)
    ddim = DDIMPipeline(pipeline.unet, pipeline.scheduler)
    expected = ddim(2, torch.Generator().manual_seed(3), num_inference_steps=4, output_type="np").images
    assert torch.equal(samples.images, torch.from_numpy(expected))
    assert [int(timestep) for _, timestep in samples.calls] == [750, 500, 250, 0]
    assert type(pipeline.scheduler) is DDPMScheduler


def test_calibration_starts_from_other_noise():
    pipeline = tiny_pipeline()
    assert not torch.equal(sample(pipeline).calls[0][0], sample(pipeline, calibrating=True).calls[0][0])


def test_prompts_reach_the_denoiser(text_to_image, tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat\n\na dog\n")
    from_file = sample(text_to_image, data=str(tmp_path / "prompts.txt"))
    from_flag = sample(text_to_image, prompt="a dog", samples=2)
    assert from_file.images.shape == (2, 8, 8, 3)
    torch.testing.assert_close(from_file.images[1], from_flag.images[1])
    assert not torch.allclose(from_file.images[0], from_flag.images[0])
    assert text_to_image.unet(**from_file.calls[-1])[0].shape == (4, 4, 8, 8)


def test_evaluation_prompts_are_refused_for_calibration(text_to_image, tmp_path):
    (tmp_path / "a.txt").write_text("a cat\na dog\n")
    (tmp_path / "b.jsonl").write_text('{"prompt": "a dog"}')
    with pytest.raises(qplug.UsageError, match="repeats the data"):
        sample(text_to_image, True, data=str(tmp_path / "a.txt"), calibration=str(tmp_path / "b.jsonl"))


def test_prompts_come_from_a_table(text_to_image, tmp_path):
    (tmp_path / "a.csv").write_text("caption;style\na cat, asleep;in oil\n")
    flags = {"data": str(tmp_path / "a.csv"), "samples": 1}
    plain, picked = sample(text_to_image, **flags), sample(text_to_image, column="style", **flags)
    assert torch.equal(plain.images, sample(text_to_image, prompt="a cat, asleep", samples=1).images)
    assert torch.equal(picked.images, sample(text_to_image, prompt="in oil", samples=1).images)
    assert "'style' was left out" in plain.warnings[0]
    assert not picked.warnings


def test_a_prompt_for_an_unconditional_pipeline_is_refused():
    with pytest.raises(qplug.UsageError, match="takes no prompts"):
        sample(tiny_pipeline(), prompt="a cat")
