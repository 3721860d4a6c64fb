import pytest

from qplug.run.default_variants import torch_variants
from qplug.run.jobs import Facts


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
