"""Small models of many families with their inputs, and a way to run their fused blocks on a CPU."""

import diffusers
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from qplug.layers.base import QuantizedLayer
from qplug_fusion.traced import block, steps
from qplug_kernels.formulas.reference import ReferenceKernel
from qplug_kernels.int8.packing import load_rows
from qplug_kernels.steps import Steps

ENCODER = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
DENOISER = {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2}


def flux(batch=2):
    sizes = {"joint_attention_dim": 24, "pooled_projection_dim": 16, "axes_dims_rope": (8, 12, 12)}
    return diffusers.FluxTransformer2DModel(in_channels=8, num_single_layers=2, **sizes, **DENOISER), {
        "hidden_states": torch.randn(batch, 21, 8),
        "encoder_hidden_states": torch.randn(batch, 5, 24),
        "pooled_projections": torch.randn(batch, 16),
        "timestep": torch.rand(batch),
        "img_ids": torch.randint(9, (21, 3)).float(),
        "txt_ids": torch.zeros(5, 3),
    }


def sd3():
    sizes = {"joint_attention_dim": 24, "caption_projection_dim": 64, "pooled_projection_dim": 16}
    model = diffusers.SD3Transformer2DModel(
        sample_size=8, qk_norm="rms_norm", dual_attention_layers=(0,), **sizes, **DENOISER
    )
    return model, {
        "hidden_states": torch.randn(2, 16, 8, 6),
        "encoder_hidden_states": torch.randn(2, 5, 24),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.tensor([10.0, 700.0]),
    }


def wan():
    return diffusers.WanTransformer3DModel(text_dim=24, ffn_dim=136, **DENOISER), {
        "hidden_states": torch.randn(2, 16, 2, 6, 4),
        "encoder_hidden_states": torch.randn(2, 5, 24),
        "timestep": torch.tensor([10.0, 700.0]),
    }


def dit():
    model = diffusers.DiTTransformer2DModel(sample_size=8, num_embeds_ada_norm=10, **DENOISER)
    conditions = {"timestep": torch.tensor([10, 700]), "class_labels": torch.tensor([1, 2])}
    return model, {"hidden_states": torch.randn(2, 4, 8, 8), **conditions}


def pixart():
    sizes = {"sample_size": 8, "cross_attention_dim": 64, "caption_channels": 24}
    return diffusers.PixArtTransformer2DModel(**sizes, **DENOISER), {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "encoder_hidden_states": torch.randn(2, 5, 24),
        "encoder_attention_mask": torch.arange(5) < torch.tensor([[5], [3]]),
        "timestep": torch.tensor([10, 700]),
    }


def qwen_image():
    sizes = {"joint_attention_dim": 24, "axes_dims_rope": (8, 12, 12)}
    return diffusers.QwenImageTransformer2DModel(**sizes, **DENOISER), {
        "hidden_states": torch.randn(2, 12, 64),
        "encoder_hidden_states": torch.randn(2, 5, 24),
        "timestep": torch.rand(2),
        "img_shapes": [[(1, 4, 3)]] * 2,
    }


def _transformer(name, call, **config):
    kind = getattr(transformers, name)
    return lambda: (kind(kind.config_class(**config)), call())


def _images():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def _padded_text():
    mask = torch.arange(9) < torch.tensor([[9], [6]])
    return {"input_ids": torch.randint(2, 50, (2, 9)), "attention_mask": mask.long()}


def resnet(memory_format=torch.channels_last):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64, 128], depths=[2, 1])
    images = _images()["pixel_values"].contiguous(memory_format=memory_format)
    return transformers.ResNetModel(config).to(memory_format=memory_format), {"pixel_values": images}


SEEING = {"image_size": 32, "patch_size": 8, "initializer_range": 0.08, **ENCODER}
FAMILIES = {
    "flux": flux,
    "flux, one image": lambda: flux(batch=1),
    "sd3": sd3,
    "wan": wan,
    "dit": dit,
    "pixart": pixart,
    "qwen-image": qwen_image,
    "vit": _transformer("ViTModel", _images, **SEEING),
    "dinov2": _transformer("Dinov2Model", _images, use_swiglu_ffn=True, **SEEING),
    "clip": _transformer("CLIPVisionModel", _images, **SEEING),
    "bert": _transformer("BertModel", _padded_text, vocab_size=50, initializer_range=0.08, **ENCODER),
    "t5": _transformer(
        "T5EncoderModel",
        _padded_text,
        vocab_size=50,
        d_model=64,
        d_ff=128,
        num_layers=2,
        num_heads=2,
        feed_forward_proj="gated-gelu",
    ),
    "resnet": resnet,
    "resnet, planar": lambda: resnet(torch.contiguous_format),
}


def build(family, device="cpu", dtype=torch.float32):
    """Fresh norms and biases are all alike, which would hide a mix-up of them."""
    model, call = FAMILIES[family]()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor += 0.2 * torch.randn_like(tensor).clamp(-2, 2) * (-1 if "running_mean" in name else 1)
    call = tree_map_only(torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), call)
    return nn.Module.to(model, device, dtype).eval(), call


@torch.no_grad()
def output(model, call):
    return model(**call)[0].float()


def programs(model):
    """Of all blocks, with `None` for a call that runs unfused."""
    held = (vars(module).get("_qplug_programs") for module in model.modules())
    return [program for each in held if each for program in each.by_call.values()]


def described(program):
    """A line for each step: its layers with what they take on, or the name of what it runs."""

    def line(step):
        if isinstance(step, steps.CallStep):
            name = step._call.name or type(step._call.function).__name__
            return "attention" if "attention" in name else name
        if isinstance(step, steps.GroupNormStep):
            return "GroupNorm" + " silu" * step._maker.silu
        if not isinstance(step, steps.ProductStep):
            return "copy" if isinstance(step, steps.CopyStep) else "formula"
        first = step._products[0]
        is_convolution = isinstance(first.layer, nn.Conv2d)
        is_shifted = is_convolution and first.addend and len(first.addend.layout.shape) == 2
        parts = [
            step._rounder and "formula",
            not (step._rounder or step._is_laid_out) and "copy",
            first.norm and type(first.norm).__name__,
            first.silu and "silu",
            *["conv" if is_convolution else "linear"] * len(step._products),
            first.geglu and "geglu",
            first.addend and ("shift" if is_shifted else "add"),
        ]
        return " ".join(filter(None, parts))

    return list(map(line, program.steps))


def is_channels_last(x):
    return x.is_contiguous(memory_format=torch.channels_last)


class Imitation:
    """What the INT8 runners' `fuse` gives, in plain torch. It takes and gives the strides that they do."""

    def __init__(self, layers, dtype, **wanted):
        self.layers, self.dtype, self.steps = layers, dtype, Steps(**wanted)
        weights = layers[0].int8_weights()
        self.input_scale, self.rotated = weights.input_scale, weights.rotated

    def __call__(self, x, *rest):
        steps, is_convolution = self.steps, isinstance(self.layers[0], nn.Conv2d)
        scales, addend, gain = (*([] if steps.codes else [None]), *rest, None, None)[:3]
        assert x.is_contiguous() or (is_convolution and is_channels_last(x))
        x = x if steps.norm is None else steps.norm(x)
        x = functional.silu(x) if steps.activation else x
        outputs = [self._product(layer, x, scales) for layer in self.layers]
        if len(outputs) > 1:
            return outputs
        y = outputs[0] if steps.batch_norm is None else steps.batch_norm(outputs[0])
        y = y.chunk(2, -1)[0] * functional.gelu(y.chunk(2, -1)[1]) if steps.gate else y
        y = y if gain is None else (y.reshape(len(gain), -1, y.shape[-1]) * gain[:, None]).view(y.shape)
        if is_convolution and (steps.norm or addend is not None):
            y = y.contiguous(memory_format=torch.channels_last)
        if addend is not None:
            is_image = is_convolution and addend.ndim == 4
            assert is_channels_last(addend) if is_image else addend.is_contiguous()
            assert addend.shape == (y.shape[:2] if addend.ndim < y.ndim and is_convolution else y.shape)
            y = y + (addend[:, :, None, None] if addend.ndim < y.ndim else addend)
        return y.relu() if steps.relu else y

    def _product(self, layer, x, scales):
        if not self.steps.codes:
            return layer(x)
        weights = layer.int8_weights()
        sums = x[..., : weights.code_features].double() @ load_rows(weights, slice(None)).double().T
        y = sums.float() * scales[..., None] * weights.scale
        return (y if layer.bias is None else y + layer.bias).to(self.dtype)


def imitate_group_norm(x, norm):
    assert is_channels_last(x)
    y = functional.group_norm(x, norm.groups, norm.weight, norm.bias, norm.epsilon)
    return (functional.silu(y) if norm.silu else y).contiguous(memory_format=torch.channels_last)


def fuse_on_the_cpu(monkeypatch):
    group_norm = nn.GroupNorm.forward

    def fused_runner(layer, like, others=(), **wanted):
        layers = [layer, *others]
        wanted = {name: step for name, step in wanted.items() if step}
        if not all(hasattr(each, "int8_weights") for each in layers):
            return None
        smoothings = {str(each.int8_weights().input_scale) for each in layers}
        return Imitation(layers, like.dtype, **wanted) if len(smoothings) == 1 else None

    monkeypatch.setattr(block, "can_fuse", lambda x: not torch.is_grad_enabled())
    monkeypatch.setattr(steps, "FormulaKernel", ReferenceKernel)
    monkeypatch.setattr(QuantizedLayer, "fused_runner", fused_runner)
    monkeypatch.setattr(steps, "group_norm", imitate_group_norm)
    monkeypatch.setattr("qplug_kernels.int8.cuda.norms.is_vector_of", lambda tensor, *_: tensor is not None)
    # On CUDA, torch's GroupNorm gives planar images whatever it takes.
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda norm, x: group_norm(norm, x.contiguous()))
