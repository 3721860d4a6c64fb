import pytest
import torch
from torch.nn import functional

import qplug
from qplug.measure.environment import describe_device
from qplug.measure.long_attention import long_attention_widths
from qplug.run.default_variants import torch_variants
from qplug.run.jobs import Facts
from qplug.run.tasks import _with_makeup
from qplug.workers.events import decode, encode
from qplug_models.transformer_hooks import qplug_build_model


@pytest.mark.parametrize(
    ("device", "workload", "embedding_share", "variants"),
    [
        ("NVIDIA H100", {"task": "causal-lm", "dtype": "bfloat16"}, 0.1, "int4,dense"),
        ("cpu (Xeon)", {"task": "causal-lm", "dtype": "float32", "checkpoint_bytes": 5}, 0.1, "int4,dense"),
        ("cpu (Xeon)", {"task": "vision", "dtype": "float32"}, 0, "float:dtype=bfloat16,dense,int4"),
        (
            "NVIDIA H100",
            {"task": "encoder", "dtype": "float16"},
            0.5,
            "dense:embeddings=true,int4:embeddings=true",
        ),
        (
            "cpu",
            {"dtype": "float32"},
            0.5,
            "float:dtype=bfloat16:embeddings=same,dense:embeddings=true,int4:embeddings=true",
        ),
        ("NVIDIA H100", {"task": "diffusion", "dtype": "float16"}, 0, "dense,fp8,sparse"),
        ("cpu (Xeon)", {"task": "diffusion", "dtype": "float16"}, 0, "dense,int4"),
    ],
)
def test_the_task_and_the_device_choose_the_variants(device, workload, embedding_share, variants):
    assert torch_variants(
        Facts({"device": device}, workload, embedding_share=embedding_share)
    ) == variants.split(",")


def test_int4_is_left_out_where_convolutions_are_much_of_the_model():
    assert torch_variants(Facts({"device": "cpu"}, {"task": "vision"}, convolution_share=0.6)) == ["dense"]


@pytest.mark.parametrize(
    ("capability", "widths", "is_tried"),
    [("9.0", (40, 128), True), ("9.0", (72,), False), ("9.0", (), False), ("8.9", (128,), False)],
)
def test_8_bit_attention_is_tried_where_its_kernel_would_run(capability, widths, is_tried):
    facts = Facts(
        {"device": "NVIDIA", "capability": capability}, {"task": "diffusion"}, long_attention=widths
    )
    assert ("dense:attention=int8" in torch_variants(facts)) is is_tried


def test_only_long_attention_without_a_mask_counts():
    class Attends(torch.nn.Module):
        def forward(self, x):
            attend = functional.scaled_dot_product_attention
            attend(query=x, key=x, value=x, scale=0.1)
            attend(*[x[..., :4]] * 3, is_causal=True)
            attend(*[x[..., :5]] * 3, x[..., 0, :1] > 0)
            attend(x[..., :6], *[x[..., :77, :6]] * 2)

    assert long_attention_widths(qplug.Workload(Attends(), args=(torch.randn(1, 1, 2048, 8),))) == (8,)


@pytest.mark.parametrize(
    ("task", "capability", "calls"), [("diffusion", "9.0", 1), ("diffusion", "8.9", 0), ("vision", "9.0", 0)]
)
def test_a_model_is_called_only_if_its_attention_bears_on_the_choice(task, capability, calls):
    model, seen = torch.nn.Linear(2, 2), []
    model.register_forward_hook(lambda *_: seen.append(True))
    _with_makeup(Facts({"capability": capability}, {"task": task}), qplug.Workload(model, (torch.ones(2),)))
    assert len(seen) == calls


@pytest.mark.hopper
def test_a_worker_reports_a_denoisers_long_attention():
    device = torch.device("cuda", 0)
    workload = qplug_build_model("flux:layers=1", device, torch.bfloat16, seed=0, settings=qplug.Settings())
    facts = decode(encode(_with_makeup(Facts(describe_device(device), {"task": "diffusion"}), workload)))
    assert torch_variants(facts) == ["dense", "dense:attention=int8", "fp8", "sparse"]
