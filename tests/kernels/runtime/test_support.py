"""What runs on cards, drivers and compilers that are faked."""

import contextlib
import ctypes
import types

import pytest
import torch
from torch._subclasses import FakeTensorMode

from qplug_fusion.conditions import can_fuse
from qplug_kernels import runtime
from qplug_kernels.bsr import dispatch as bsr
from qplug_kernels.fp8 import reference as fp8
from qplug_kernels.fp8 import scaled_mm
from qplug_kernels.int8 import dispatch as int8
from qplug_kernels.runtime import compiler, driver, launch, support
from qplug_kernels.runtime.compiler import CompilerInfo
from qplug_kernels.spqr import reference as spqr

CUDA = torch.device("cuda", 0)


def nvrtc(version, *architectures):
    return CompilerInfo(version, frozenset(divmod(each, 10) for each in architectures))


NVRTC_12_6 = nvrtc((12, 6), 75, 80, 86, 87, 89, 90)
NVRTC_12_8 = nvrtc((12, 8), 75, 80, 86, 87, 89, 90, 100, 101, 120)


@pytest.fixture
def machine(monkeypatch):
    def fake(capability=(9, 0), hip=None, nvrtc=NVRTC_12_8, driver_version=(12, 2)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", None if hip else "12.8")
        monkeypatch.setattr(support, "compiler_info", lambda: nvrtc)
        monkeypatch.setattr(driver, "version", lambda: driver_version)

    return fake


def fuses():
    with FakeTensorMode(), torch.no_grad():
        return can_fuse(torch.empty(2, 8, dtype=torch.float16, device=CUDA))


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"capability": (7, 5)}, "compute capability 7.5 is below 8."),
        ({"hip": "6.4"}, "not an NVIDIA GPU"),
        ({"nvrtc": None}, "no NVRTC: pip install"),
        ({"nvrtc": nvrtc((11, 8), 80, 90)}, "NVRTC 11.8 is older than 12.0"),
        ({"nvrtc": nvrtc((12, 0), 80)}, "NVRTC 12.0 does not know compute capability 9.0"),
        ({"nvrtc": nvrtc((13, 0), 80, 90)}, "the driver is for CUDA 12.2, and NVRTC for 13"),
    ],
)
def test_where_the_kernels_cannot_run_nothing_chooses_them_and_the_name_says_why(machine, facts, reason):
    machine(**facts)
    assert not fuses() and not scaled_mm.runs_kernels(CUDA)
    assert int8.choose_kernel("auto", CUDA) == "reference"
    assert all(runtime.kernel_obstacle(kernel, CUDA) for kernel in ("sm80", "sm90"))
    assert "use kernel=sparse" in bsr.obstacle("sm80", CUDA, torch.float16)
    held = types.SimpleNamespace(device=CUDA, values=types.SimpleNamespace(device=CUDA))
    for runner in (fp8.ReferenceRunner(held), spqr.ReferenceRunner(held, None)):
        assert runner.implementation.startswith(f"reference ({reason}")


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 3), (11, 0), (12, 1), (13, 0)])
def test_every_card_from_ampere_on_is_served(machine, capability):
    machine(capability)
    assert fuses() and runtime.kernel_obstacle("sm80", CUDA) is None
    assert runtime.fallback_name(CUDA) == "reference"


@pytest.mark.parametrize(
    ("info", "capability", "architecture"),
    [
        (NVRTC_12_8, (8, 6), "sm_86"),
        (NVRTC_12_8, (9, 0), "sm_90a"),
        (NVRTC_12_8, (10, 3), "sm_100"),
        (NVRTC_12_8, (12, 1), "sm_120"),
        (NVRTC_12_8, (11, 0), "compute_100"),
        (NVRTC_12_6, (12, 0), "compute_90"),
    ],
)
def test_a_card_that_nvrtc_does_not_know_gets_its_familys_code_or_ptx(info, capability, architecture):
    assert info.architecture_for(capability) == architecture


def test_the_installed_nvrtc_is_described_and_gives_ptx(tmp_path, monkeypatch):
    monkeypatch.setenv("QPLUG_CACHE", str(tmp_path))
    assert {(8, 0), (9, 0)} <= compiler.compiler_info().capabilities
    fresh, cached = (runtime.compile_kernel(scaled_mm.kernel_spec(torch.half), "compute_90") for _ in "12")
    assert fresh == cached and b".target sm_90" in fresh.cubin and fresh.cubin.endswith(b"\0")


def test_a_driver_without_parameter_sizes_still_launches(monkeypatch):
    class Params(ctypes.Structure):
        _fields_ = (("value", ctypes.c_int),)

    seen = []
    names = ("cuModuleLoadData", "cuModuleGetFunction", "cuFuncGetAttribute", "cuFuncSetAttribute")
    library = types.SimpleNamespace(**dict.fromkeys(names, lambda *_: 0))
    library.cuLaunchKernelEx = lambda config, function, at, _: seen.append(Params.from_address(at[0]).value)
    monkeypatch.setattr(driver, "library", lambda: library)
    monkeypatch.setattr(driver, "context_of", contextlib.nullcontext)
    monkeypatch.setattr(driver, "bind_thread", lambda _: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    device = runtime.DeviceInfo(0, (8, 9), 128, 99 * 1024)
    kernel = launch._load_kernel.__wrapped__(scaled_mm.kernel_spec(torch.half), device, False)
    prepared = runtime.Launch(kernel, Params, grid=1, block=32)
    prepared.params.value = 7
    prepared()
    assert seen == [7]
