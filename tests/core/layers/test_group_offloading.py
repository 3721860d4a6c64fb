"""With a stream, diffusers gives a layer's tensors new memory before each call, and frees the old."""

import copy

import pytest
import torch
from block_models import output
from diffusers import FluxTransformer2DModel
from tiny_models import relative_error

import qplug

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*no smaller")]
STREAMED = {
    "leaves": {"offload_type": "leaf_level"},
    "leaves, no waiting": {"offload_type": "leaf_level", "record_stream": True},
    "blocks": {"offload_type": "block_level", "num_blocks_per_group": 1},
}


def denoising_call(tokens):
    shapes = {
        "hidden_states": (1, tokens, 64),
        "encoder_hidden_states": (1, 16, 128),
        "pooled_projections": (1, 128),
        "timestep": (1,),
        "img_ids": (tokens, 3),
        "txt_ids": (16, 3),
    }
    return {name: torch.randn(shape, device="cuda").bfloat16() for name, shape in shapes.items()}


def spoil_freed_memory():
    """A runner that still pointed at a freed tensor would otherwise find the right values there."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return [torch.full((1 << 16,), -1, device="cuda") for _ in range(64)]


@pytest.mark.parametrize("variant", ["dense", "sparse", "fp8", "int4", "bnb", "spqr"])
def test_streamed_offloading_gives_the_outputs_of_plain_offloading(variant):
    if variant == "bnb":
        pytest.importorskip("bitsandbytes")
    widths = {"num_attention_heads": 2, "joint_attention_dim": 128, "pooled_projection_dim": 128}
    model = FluxTransformer2DModel(num_layers=2, num_single_layers=2, **widths).bfloat16().cuda().eval()
    calls = [denoising_call(tokens) for tokens in (64, 64, 64, 8, 64)]
    qplug.quantize(model, variant, calibration=calls[:1])
    for name, settings in STREAMED.items():
        plain, streamed = (copy.deepcopy(model) for _ in range(2))
        for each, use_stream in ((plain, False), (streamed, True)):
            # Its runners are built for tensors that will be gone.
            output(each, calls[0])
            own = settings | {"record_stream": use_stream and "record_stream" in settings}
            each.cpu().enable_group_offload(torch.device("cuda"), use_stream=use_stream, **own)
        for number, call in enumerate(calls):
            spoiled = spoil_freed_memory()
            found = output(streamed, call)
            del spoiled
            assert torch.equal(found, output(plain, call)), (name, number)
            # A model that stays on the GPU may fuse other steps, which round less often.
            assert relative_error(found, output(model, call)) < 0.05, (name, number)
