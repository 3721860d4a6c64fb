import pytest
import torch
from pretrained_folders import build
from torch import nn

import qplug


def test_unet_has_the_shape_of_stable_diffusion_2():
    workload = build("unet", device="meta", dtype=torch.float16)
    linears = [part for part in workload.model.modules() if isinstance(part, nn.Linear)]
    assert [sum(each.in_features >= k for each in linears) for k in (0, 640, 1024)] == [216, 170, 125]
    assert sum(isinstance(part, nn.Conv2d) for part in workload.model.modules()) == 66
    assert workload.model.num_parameters() == 865_910_724
    shapes = {name: tuple(tensor.shape) for name, tensor in workload.kwargs.items()}
    assert shapes == {"sample": (6, 4, 64, 64), "timestep": (6,), "encoder_hidden_states": (6, 77, 1024)}


def test_unet_xl_has_the_shape_of_sdxl():
    workload = build("unet-xl:size=96", device="meta", batch=1)
    assert workload.model.num_parameters() == 2_567_463_684
    assert workload.kwargs["sample"].shape == (1, 4, 96, 96)
    assert workload.kwargs["added_cond_kwargs"]["text_embeds"].shape == (1, 1280)


def test_the_seed_alone_decides_weights_and_inputs():
    first, again, other = (build("unet-small:size=4", seed=seed) for seed in (0, 0, 1))
    with torch.no_grad():
        outputs = [each.model(**each.kwargs).sample for each in (first, again)]
    assert torch.equal(*outputs) and outputs[0].isfinite().all()
    assert not torch.equal(first.model.conv_in.weight, other.model.conv_in.weight)
    assert first.random_weights and first.kwargs["timestep"].tolist() == [500, 500]
    assert [int(batch["timestep"]) for batch in first.calibration().batches] == [125, 375, 625, 875]


@pytest.mark.parametrize(
    ("ref", "message"),
    [
        ("unet:size=0", "unet:size=96"),
        ("unet:batch=2", "unet:size=96"),
        ("unet_smal", "did you mean 'unet-small'"),
    ],
)
def test_wrong_names(ref, message):
    with pytest.raises(qplug.UsageError, match=message):
        build(ref)


@pytest.mark.gpu
def test_the_call_can_be_captured():
    workload = build("unet-small", device="cuda", dtype=torch.float16)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = workload.model(**workload.kwargs).sample
        with torch.cuda.graph(graph):
            output = workload.model(**workload.kwargs).sample
    graph.replay()
    torch.testing.assert_close(output, expected)
