"""The pass that rounds queries, keys and values also does the arithmetic that comes before it."""

import copy
from dataclasses import replace

import diffusers
import pytest
import torch
from block_models import fuse_on_the_cpu, output, programs
from compiling import assert_compiles_cleanly
from tiny_models import relative_error

import qplug
from qplug_fusion.traced import attention
from qplug_kernels.attention import dispatch, reference, rounding
from qplug_kernels.formulas.formula import Place
from qplug_kernels.formulas.reference import ReferenceKernel

pytestmark = pytest.mark.filterwarnings("error:.*unfused", "ignore:.*no smaller")
SIZES = {"num_layers": 1, "num_attention_heads": 2}


def flux(text, width=128):
    sizes = {"joint_attention_dim": 24, "pooled_projection_dim": 16, "axes_dims_rope": (16, 24, width - 40)}
    model = diffusers.FluxTransformer2DModel(
        in_channels=8, num_single_layers=1, attention_head_dim=width, **sizes, **SIZES
    )
    return model, {
        "hidden_states": torch.randn(2, 150, 8),
        "encoder_hidden_states": torch.randn(2, text, 24),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.rand(2),
        "img_ids": torch.randint(9, (150, 3)).float(),
        "txt_ids": torch.zeros(text, 3),
    }


def wan():
    """It normalizes across all heads, and its second attention has keys of another length."""
    return diffusers.WanTransformer3DModel(text_dim=24, ffn_dim=64, attention_head_dim=64, **SIZES), {
        "hidden_states": torch.randn(1, 16, 2, 20, 14),
        "encoder_hidden_states": torch.randn(1, 70, 24),
        "timestep": torch.tensor([700.0]),
    }


# For each attention, the stretches that are computed of its queries, keys and values. A plain load is none.
CASES = {
    "text that fills a tile": (lambda: flux(128), [(2, 2, 2), (1, 1, 0)]),
    "text that does not": (lambda: flux(20, width=64), [(2, 0, 0), (1, 1, 0)]),
    "wan": (wan, [(0, 0, 0), (0, 0, 0)]),
}


class ReferenceAttention:
    def __init__(self, sources, dtype):
        self.sources, self.dtype = sources, dtype

    def __call__(self, operands, scale):
        return reference.attend(*map(self.computed, self.sources, operands), scale).to(self.dtype)

    @staticmethod
    def computed(stretches, operands):
        parts = []
        for rows, tensors in zip(stretches, operands, strict=True):
            (segment,) = rows.formula.segments
            parts.append(part := torch.empty(rows.outer, rows.tokens, segment.heads, segment.head_width))
            ReferenceKernel(replace(rows, output=Place(0, *part.stride()[:3])))(tensors, part, None)
        return torch.cat(parts, 1).transpose(1, 2)


def run(case, device, dtype, monkeypatch):
    """Give the outputs with and without this fusion, and the steps that have it."""
    monkeypatch.setattr(dispatch, "MIN_TOKENS", 64)
    if device == "cpu":
        fuse_on_the_cpu(monkeypatch)
        monkeypatch.setattr(attention, "_KERNEL", "reference")
        monkeypatch.setattr(attention, "AttentionKernel", ReferenceAttention)
    model, call = CASES[case][0]()
    for name, weight in model.state_dict().items():
        if "norm_" in name and weight.ndim == 1:
            weight += 0.3 * torch.randn_like(weight)
    model, call = model.eval().to(device, dtype), {name: x.to(device, dtype) for name, x in call.items()}
    qplug.quantize(model, "dense:attention=int8" + ":kernel=reference" * (device == "cpu"))
    apart = copy.deepcopy(model)
    fused = output(model, call)
    assert torch.equal(output(model, call), fused)
    monkeypatch.setattr(attention, "_KERNEL", None)
    steps = [step for each in programs(model) for step in each.steps if type(step) is attention.AttentionStep]
    return fused, output(apart, call), steps


def computed_stretches(launches):
    is_load = len(launches) == 1 and len(launches[0].rows.formula.segments[0].terms) == 2
    return 0 if is_load else len(launches)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.hopper)],
)
def test_it_computes_what_one_head_and_whole_tiles_allow(case, device, dtype, monkeypatch):
    fused, apart, steps = run(case, device, dtype, monkeypatch)
    assert [tuple(map(computed_stretches, step._sources)) for step in steps] == CASES[case][1]
    assert relative_error(fused, apart) < 0.02


@pytest.mark.hopper
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_attends_over_what_the_formulas_give(case, monkeypatch):
    """A model's output hardly depends on its attention, so this compares that alone."""
    errors, own = [], attention.AttentionKernel.__call__

    def compared(kernel, operands, scale):
        result = own(kernel, operands, scale)
        on_cpu = torch.utils._pytree.tree_map(whole_on_cpu, operands)
        tensors = map(ReferenceAttention.computed, kernel._sources, on_cpu)
        expected = torch.nn.functional.scaled_dot_product_attention(*tensors, scale=scale)
        errors.append(relative_error(result.float().cpu(), expected))
        return result

    def whole_on_cpu(tensor):
        storage = tensor.untyped_storage().cpu()
        return torch.empty(0, dtype=tensor.dtype).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    monkeypatch.setattr(attention.AttentionKernel, "__call__", compared)
    run(case, "cuda", torch.bfloat16, monkeypatch)
    assert len(errors) == 4 and max(errors) < 0.025


def test_the_kernels_compile(monkeypatch):
    _, _, (double, _) = run("text that fills a tile", "cpu", torch.bfloat16, monkeypatch)
    formulas = [launches[1].rows.formula for launches in double._sources]
    for entry in ("find_centers", "round_tiles"):
        assert_compiles_cleanly(rounding.rounding_spec(entry, formulas), "sm_90a")
