import pytest
import torch
from random_int8 import random_weights

from qplug_kernels.int8 import cpu
from qplug_kernels.int8.dispatch import choose_kernel, conv_runner, linear_runner
from qplug_kernels.int8.geometry import ConvGeometry

CUDA = torch.device("cuda")


@pytest.fixture
def set_capability(monkeypatch):
    return lambda capability: monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)


@pytest.mark.parametrize(
    ("capability", "kernel"),
    [((7, 5), "reference"), ((8, 0), "sm80"), ((8, 9), "sm80"), ((9, 0), "sm90"), ((12, 0), "sm80")],
)
def test_auto_goes_by_the_gpu(set_capability, capability, kernel):
    set_capability(capability)
    assert choose_kernel("auto", CUDA, prefer_onednn=True) == kernel


def test_an_amd_gpu_gets_the_reference(set_capability, monkeypatch):
    set_capability((9, 0))
    monkeypatch.setattr(torch.version, "hip", "6.0")
    assert choose_kernel("auto", CUDA) == "reference"


def test_a_kernel_that_the_gpu_lacks_is_an_error(set_capability):
    set_capability((8, 6))
    with pytest.raises(RuntimeError, match="kernel=sm90 needs a Hopper GPU; use kernel=auto"):
        choose_kernel("sm90", CUDA)


def test_a_request_holds_on_its_own_type_of_device(set_capability):
    set_capability((9, 0))
    assert [choose_kernel(kernel, CUDA) for kernel in ("sm80", "reference", "cpu")] == [
        "sm80",
        "reference",
        "sm90",
    ]
    assert choose_kernel("sm80", torch.device("cpu")) == "reference"


@pytest.mark.skipif(not cpu.is_available(), reason="needs oneDNN on an x86 CPU with AVX2")
def test_on_a_cpu_only_dense_linear_layers_hold_a_copy_unasked():
    dense, sparse = (
        random_weights(8, 8, sparse=False, device="cpu"),
        random_weights(8, 8, sparse=True, device="cpu"),
    )
    geometry = ConvGeometry((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
    for runner in (
        linear_runner(dense, "auto"),
        linear_runner(sparse, "cpu"),
        conv_runner(dense, geometry, "cpu"),
    ):
        assert runner.implementation.startswith("cpu")
        assert runner.extra_bytes >= 64
    for runner in linear_runner(sparse, "auto"), conv_runner(dense, geometry, "auto"):
        assert (runner.implementation, runner.extra_bytes) == ("reference", 0)
