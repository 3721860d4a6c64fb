import pytest
import torch
from random_int8 import random_weights

from qplug_kernels.int8.cpu import choice
from qplug_kernels.int8.dispatch import choose_kernel, conv_runner, linear_runner, obstacle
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
    assert choose_kernel("auto", CUDA) == kernel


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
    assert choose_kernel("sm80", torch.device("cpu")) == "cpu"


GEOMETRY = ConvGeometry((1, 1), (2, 2), (1, 1), (0, 0), (0, 0))
needs_onednn = pytest.mark.skipif(choice.obstacle() is not None, reason="needs oneDNN's INT8 kernels")


def implementations(sparse=False, kernel="auto"):
    weights = random_weights(8, 8, sparse=sparse, device="cpu")
    runners = linear_runner(weights, kernel), conv_runner(weights, GEOMETRY, kernel)
    return [runner.implementation for runner in runners]


@needs_onednn
def test_a_cpu_runs_every_layer_on_its_kernels_and_says_that_2_4_is_dense_there():
    assert all(name.startswith("cpu") and "2:4" not in name for name in implementations())
    assert all(name.startswith("cpu (2:4 as dense") for name in implementations(sparse=True))
    assert implementations(kernel="reference") == ["reference", "reference"]


@needs_onednn
def test_a_missing_operator_is_named(monkeypatch):
    monkeypatch.setattr(choice, "_CONV_OPERATORS", ("onednn::qconv_renamed",))
    linear, convolution = implementations()
    assert linear.startswith("cpu") and convolution == "reference (this torch lacks onednn::qconv_renamed)"
    monkeypatch.setattr(choice, "_LINEAR_OPERATORS", ("gone::qlinear",))
    assert "lacks gone::qlinear); use kernel=auto" in obstacle("cpu", torch.device("cpu"))


def refuse(*_):
    raise RuntimeError("could not create a primitive descriptor")


@needs_onednn
@pytest.mark.parametrize(
    ("to_unsigned", "passes"),
    [(None, True), (lambda codes, _: codes.view(torch.uint8), False), (refuse, False)],
)
def test_on_arm_the_operators_run_only_if_they_pass_their_check(monkeypatch, to_unsigned, passes):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"architecture": "arm64"})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    for trial in ("_packed_is_right", "_split_is_right"):
        monkeypatch.setattr(choice, trial, getattr(choice, trial).__wrapped__)
    if to_unsigned:
        monkeypatch.setattr("qplug_kernels.int8.cpu.products._to_unsigned", to_unsigned)
    failed = [f"reference (onednn::{name}_pointwise failed its check)" for name in ("qlinear", "qconv")]
    assert (
        all(name.startswith("cpu") for name in implementations()) if passes else implementations() == failed
    )


def test_x86_without_avx2_gets_the_reference(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"architecture": "x86_64"})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert implementations() == ["reference (no AVX2)"] * 2
