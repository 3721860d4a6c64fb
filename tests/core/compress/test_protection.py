import diffusers
import peft
import pytest
import tiny_models
import torch
import transformers
from torch import nn

import qplug
from qplug.compress.protection import protected_layers
from qplug.compress.walk import find_layers
from qplug_models.unet_hooks import UNETS


def protected(model):
    skipped = qplug.quantize(model, "dense").skipped
    return {name.removesuffix(".base_layer") for name, reason in skipped.items() if "protected" in reason}


def protected_on_meta(make):
    with torch.device("meta"):
        model = make()
    return set(protected_layers(model, find_layers(model), ()))


def pair():
    return nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8))


class Convolutions(nn.Module):
    """Each subclass runs `convs.1` first and `convs.2` last."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(4))


class Nested(Convolutions):
    def forward(self, x):
        return self.convs[2](self.convs[0](self.convs[3](self.convs[1](x)))).tanh()


class Looping(Convolutions):
    def forward(self, x):
        skips = [self.convs[1](x)]
        for index, conv in enumerate(reversed(self.convs[::3])):
            skips.append(conv(skips[index]))
        return x + self.convs[-2](sum(skips))


def undecorated(method):
    def wrapper(self, *args, **kwargs):
        return method(self, *args, **kwargs)

    return wrapper


class InMethods(Convolutions):
    @undecorated
    def encode(self, x):
        return self.convs[3](self.convs[1](x))

    def forward(self, x, deep=True):
        with torch.no_grad():
            hidden = self.encode(x=x)
        if deep:
            hidden = self.convs[0](hidden)
        return {"sample": self.convs[2](hidden)}


class Inheriting(Nested):
    def forward(self, x):
        return super().forward(2 * x)


@pytest.mark.parametrize("make", [Nested, Looping, InMethods, Inheriting])
def test_the_ends_are_those_that_run_first_and_last(make):
    assert protected(make()) == {"convs.1", "convs.2"}


def test_without_a_forward_to_read_the_ends_are_those_declared_first_and_last():
    unread = type("Unread", (Convolutions,), {"forward": eval("lambda self, x: self.convs[1](x)")})
    assert protected(unread()) == {"convs.0", "convs.3"}


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.write, self.clock, self.modulate = nn.Linear(8, 8), pair(), nn.Linear(8, 8)
        self.blocks, self.read = nn.ModuleList([pair(), pair()]), nn.Linear(8, 8)

    def forward(self, x, t):
        x = self.read(x)
        angles = t.to(x.dtype)[:, None] * torch.arange(x.size(-1), device=x.device)
        shift = self.modulate(self.clock(angles.sin()))
        for block in self.blocks:
            x = x + block(x + shift)
        return self.write(x)


@pytest.mark.parametrize("adapted", [False, True])
def test_the_time_embedding_is_found_whatever_it_is_called(adapted):
    model = Denoiser()
    if adapted:
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["read", "clock.0", "write"]), model)
    assert protected(model) == {"read", "clock.0", "clock.2", "write"}


def test_a_scripted_part_is_passed_over():
    model = Denoiser()
    model.blocks[0] = torch.jit.script(model.blocks[0])
    assert protected(model) == {"read", "clock.0", "clock.2", "write"}


def test_a_perceptron_and_a_decoder_lose_no_layer():
    assert protected(tiny_models.mlp()) == protected(tiny_models.llama().model) == set()
    assert protected(tiny_models.llama()) == {"lm_head"}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (
            lambda: diffusers.SD3Transformer2DModel(num_layers=2),
            "pos_embed.proj context_embedder proj_out time_text_embed.text_embedder.linear_1 "
            "time_text_embed.timestep_embedder.linear_1 time_text_embed.timestep_embedder.linear_2",
        ),
        (diffusers.AutoencoderKL, "encoder.conv_in decoder.conv_out"),
        (
            lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig()),
            "resnet.embedder.embedder.convolution classifier.1",
        ),
        (
            lambda: transformers.CLIPModel(transformers.CLIPConfig()),
            "vision_model.embeddings.patch_embedding visual_projection text_projection",
        ),
    ],
)
def test_library_models(make, expected):
    assert protected_on_meta(make) == set(expected.split())


@pytest.mark.parametrize(("name", "more"), [("unet", ()), ("unet-xl", ["add_embedding.linear_1"])])
def test_the_unets(name, more):
    found = protected_on_meta(lambda: diffusers.UNet2DConditionModel(**UNETS[name][1]))
    assert {each for each in found if "time_emb" not in each} == {"conv_in", "conv_out", *more}
