"""Times `dense`, fused and unfused, on transformers and a ResNet with random BF16 weights.

python benchmarks/fused_models.py flux sd3.5-large wan-1.3b --compiled      # on a GPU
python benchmarks/fused_models.py flux wan-14b:layers=3 --compiled --variant dense:attention=int8
python benchmarks/fused_models.py vit-large bert-base resnet-50
"""

import argparse
import copy
import functools
import statistics
import time

import diffusers
import torch
import transformers

import qplug
from qplug.measure.clocks import Effort, time_device, time_eager
from qplug_models.random_weights import with_random_weights
from qplug_models.transformer_hooks import qplug_build_model

DEVICE, DTYPE = torch.device("cuda", 0), torch.bfloat16
EFFORT = Effort(repeats=5, seconds=0)


def noise(*shape):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def filled(build):
    return with_random_weights(build, DEVICE, DTYPE, seed=0)


def built_in(ref):
    workload = qplug_build_model(ref=ref, device=DEVICE, dtype=DTYPE, seed=0, settings=qplug.Settings())
    return workload.model, workload.kwargs, workload.calibration


def sd35():
    """1024 by 1024 pixels, with and without the prompt."""
    sizes = {"num_layers": 38, "num_attention_heads": 38, "caption_projection_dim": 2432}
    model = filled(lambda: diffusers.SD3Transformer2DModel(qk_norm="rms_norm", **sizes))
    text = {"encoder_hidden_states": noise(2, 333, 4096), "pooled_projections": noise(2, 2048)}
    return model, {"hidden_states": noise(2, 16, 128, 128), "timestep": 500 + noise(2), **text}, None


def wan(frames):
    """480 by 832 pixels."""
    model = filled(
        lambda: diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
    )
    latent, text = noise(1, 16, frames // 4 + 1, 60, 104), noise(1, 512, 4096)
    return model, {"hidden_states": latent, "timestep": 500 + noise(1), "encoder_hidden_states": text}, None


def pixart():
    """1024 by 1024 pixels, with and without the prompt."""
    model = filled(lambda: diffusers.PixArtTransformer2DModel(caption_channels=4096))
    text = {"encoder_hidden_states": noise(2, 120, 4096), "encoder_attention_mask": noise(2, 120).gt(0)}
    sizes = {"resolution": 1024 + noise(2, 2), "aspect_ratio": 1 + 0 * noise(2, 1)}
    conditions = {"timestep": 500 + noise(2), "added_cond_kwargs": sizes}
    return model, {"hidden_states": noise(2, 4, 128, 128), **conditions, **text}, None


def bert():
    model = transformers.BertModel(transformers.BertConfig()).to(DEVICE, DTYPE).eval()
    return model, {"input_ids": torch.randint(30000, (64, 256), device=DEVICE)}, None


def resnet():
    model = transformers.ResNetModel(transformers.ResNetConfig()).eval()
    images = noise(64, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return model.to(DEVICE, DTYPE, memory_format=torch.channels_last), {"pixel_values": images}, None


MODELS = {
    "sd3.5-large": sd35,
    "wan-1.3b": functools.partial(wan, 17),
    "wan-1.3b-81-frames": functools.partial(wan, 81),
    "pixart-alpha": pixart,
    "bert-base": bert,
    "resnet-50": resnet,
}


def unfused(model, **call):
    # A global hook keeps every block unfused.
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        return model(**call)


@torch.no_grad()
def prepare(name, variant, compiled):
    """The calls to time, by name."""
    model, call, calibration = MODELS.get(name, functools.partial(built_in, name))()
    dense = copy.deepcopy(model)
    start = time.perf_counter()
    qplug.quantize(dense, variant, calibration or [call], random_weights=True)
    dense(**call)
    torch.cuda.synchronize()
    print(f"{name}: {time.perf_counter() - start:.1f} s to quantize and make the first call", flush=True)
    models = {"float": model, "unfused": functools.partial(unfused, dense), "fused": dense}
    if compiled:
        models["compiled"] = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        for blocks in models["compiled"].children():
            for block in blocks if isinstance(blocks, torch.nn.ModuleList) else ():
                block.compile(dynamic=False)
    calls = {key: functools.partial(each, **call) for key, each in models.items()}
    outputs = {key: each()[0].float() for key, each in calls.items()}
    errors = {
        key: (each - outputs["float"]).norm() / outputs["float"].norm() for key, each in outputs.items()
    }
    print(f"{name}: error {errors['fused']:.4f} fused, {errors['unfused']:.4f} unfused", flush=True)
    return calls


@torch.no_grad()
def measure(name, calls):
    eager = list(map(statistics.median, time_eager(list(calls.values()), DEVICE, EFFORT)))
    device = map(
        statistics.median, time_device([[call] for call in calls.values()], DEVICE, EFFORT, eager[0])
    )
    for key, wall, own in zip(calls, eager, device, strict=True):
        print(f"{name}, {key}: {wall:.2f} ms eager, {own:.2f} ms on the device", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help=f"flux, wan-14b, vit-large, or one of {', '.join(MODELS)}")
    parser.add_argument(
        "--compiled", action="store_true", help="also time the float model with compiled blocks"
    )
    parser.add_argument("--variant", default="dense")
    arguments = parser.parse_args()
    for name in arguments.models:
        measure(name, prepare(name, arguments.variant, arguments.compiled))
