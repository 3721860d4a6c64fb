"""Packages are interpreted here with every FP16 result rounded, so that overflow and lost digits show."""

import pytest
import torch
from coreml_framework import export, interpret, reload
from coreml_models import Applied
from coremltools.converters.mil.mil.types import fp32
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaModel

import qplug
from qplug_coreml.call import FlatArguments
from qplug_coreml.weights import NOT_HALF


def convert(model, input, folder, **options):
    """The row, and what its package gives for `input`."""
    workload = qplug.Workload(model.eval().requires_grad_(False), (input,))
    row = export(workload, folder, repeats=0, **options)
    inputs = {name: tensor.numpy() for name, tensor in FlatArguments(workload).inputs.items()}
    (output,) = interpret(row.path, inputs, rounding=True).values()
    return row, torch.tensor(output)


def fp32_operations(row):
    operations = reload(row.path).operations
    return {op.op_type for op in operations if op.outputs[0].dtype is fp32} - {"const", "cast"}


def with_running_statistics(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(1, 4)
    return norm


NORMS = {
    "rms": lambda: nn.RMSNorm(64, eps=1e-4),
    "rms with defaults": lambda: nn.RMSNorm((4, 64), elementwise_affine=False),
    "layer": lambda: nn.LayerNorm(64, eps=1e-12),
    "group": lambda: nn.GroupNorm(2, 4, eps=1e-6),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True),
    "instance, running": lambda: with_running_statistics(nn.InstanceNorm1d(4, track_running_stats=True)),
    "batch, own": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "unit length": lambda: Applied(lambda _, x: functional.normalize(x, dim=-1)),
    "by pow": lambda: Applied(lambda _, x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-8).rsqrt()),
    "by product": lambda: Applied(lambda _, x: x / ((x * x).sum(-1) / 64 + 1e-8).sqrt().unsqueeze(-1)),
    "by variance": lambda: Applied(lambda _, x: x / (x.var(-1, keepdim=True) + 1e-8).sqrt()),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_right_on_spiky_large_tiny_and_zero_rows(name, tmp_path):
    model, input = NORMS[name](), torch.randn(5, 4, 64)
    for parameter in model.parameters():
        parameter.data.uniform_(0.5, 1)
    input[1, :, 7] = 800
    input *= torch.tensor([1, 1, 10_000, 1e-4, 0]).view(5, 1, 1)
    input = input.half().float()
    _, output = convert(model, input, tmp_path)
    torch.testing.assert_close(output, model(input), rtol=3e-3, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_the_model_casts_up_stays_in_fp32_and_nothing_else(dtype, tmp_path):
    def function(self, x):
        gate = (x.float().exp() + 1).log().to(x.dtype)
        return self.layer(gate).tanh()

    model = Applied(function, layer=nn.Linear(64, 64)).to(dtype)
    input = torch.linspace(-2, 14, 64, dtype=dtype)[None]
    row, output = convert(model, input, tmp_path)
    assert fp32_operations(row) == {"exp", "add", "log"}
    torch.testing.assert_close(output, model.float()(input.float()), rtol=0, atol=0.02)


def test_a_timestep_keeps_its_digits_in_a_model_written_for_fp32_alone(tmp_path):
    def function(self, step):
        return self.layer((step[:, None] * torch.linspace(0.1, 1, 64)).sin())

    model, steps = Applied(function, layer=nn.Linear(64, 64)), torch.tensor([999, 4001])
    row, output = convert(model, steps, tmp_path)
    assert row.warnings == ()
    assert "linear" not in fp32_operations(row)
    torch.testing.assert_close(output, model(steps), rtol=0, atol=3e-3)


def test_a_llama_with_large_activations_keeps_its_outputs_and_its_fp16_layers(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaModel(LlamaConfig(vocab_size=50, use_cache=False, **sizes))
    model.embed_tokens.weight.data[:, 3] = 2000
    tokens = torch.arange(8)[None]
    row, output = convert(model, tokens, tmp_path)
    assert row.warnings == ()
    assert fp32_operations(row) == {"pow", "reduce_mean", "add", "rsqrt", "mul"}
    torch.testing.assert_close(output, model(tokens).last_hidden_state, rtol=3e-3, atol=1e-4)


def test_a_weight_that_is_used_in_fp32_is_left_and_counted(tmp_path):
    def function(self, x):
        return functional.linear(self.layer(x).float(), self.router.weight.float())

    model = Applied(function, layer=nn.Linear(64, 64), router=nn.Linear(64, 64))
    row, _ = convert(model, torch.randn(2, 64), tmp_path, nbits=4)
    assert (row.quantized, row.skipped) == (1, {NOT_HALF: 1})


def test_a_model_that_fails_in_fp16_keeps_its_norms_and_the_row_says_so(tmp_path):
    def function(self, x):
        if x.dtype != torch.float32:
            raise TypeError("FP32 only")
        return self.norm(x).tanh()

    row, _ = convert(Applied(function, norm=nn.LayerNorm(8)), torch.randn(2, 8), tmp_path)
    assert fp32_operations(row) == {"layer_norm"}
    (warning,) = row.warnings
    assert "fails in FP16 (FP32 only)" in warning
