import copy

import numpy as np
import pytest
import torch
from PIL import Image
from pretrained_folders import tiny_pipeline

import qplug
from qplug_metrics import diffusion_hooks


def measure(pipeline, subject, settings):
    workload = qplug.Workload(pipeline.unet, task="diffusion", companions={"pipeline": pipeline})
    with torch.no_grad():
        metrics = diffusion_hooks.qplug_measure(
            subject, workload, pipeline.unet, "mine:include=a/*", settings
        )
    return {metric.name: metric.value for metric in metrics}


def test_an_equal_copy_is_perfect():
    pipeline = tiny_pipeline()
    metrics = measure(pipeline, copy.deepcopy(pipeline.unet), qplug.Settings(steps=3))
    assert metrics == {"trajectory_rel_error": 0, "trajectory_psnr_db": 100, "image_psnr_db": 100}


def test_a_known_error_and_its_images(tmp_path):
    pipeline, settings = tiny_pipeline(), qplug.Settings(steps=3, samples=3, out=str(tmp_path))
    baseline, subject = pipeline.unet, copy.deepcopy(pipeline.unet)
    for tensor in subject.conv_out.parameters():
        tensor.data.mul_(1.25)
    metrics = measure(pipeline, subject, settings)
    assert pipeline.unet is baseline

    theirs, ours = (qplug.sample_pipeline(pipeline, model, settings).images for model in (baseline, subject))
    assert metrics["trajectory_rel_error"] == pytest.approx(0.25, rel=1e-4)
    assert metrics["image_psnr_db"] == pytest.approx(
        -10 * (ours - theirs).square().mean().log10().item(), rel=1e-4
    )
    sheet = np.asarray(Image.open(tmp_path / "images" / "mine%3Ainclude%3Da%2F%2A.png"))
    assert sheet.shape == (18, 28, 3)
    assert np.array_equal(sheet[:8, 10:18], (theirs[1] * 255).round())
    assert np.array_equal(sheet[10:, 20:], (ours[2] * 255).round())
