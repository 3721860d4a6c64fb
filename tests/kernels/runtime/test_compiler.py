import ctypes

import pytest
import torch

from qplug_kernels.runtime import KernelError, KernelSpec, Launch, compile_kernel, compiler, load_kernel

SOURCE = """
#include "types.cuh"
#include "local.cuh"
struct Params { int* target; };
extern "C" __global__ void fill(const __grid_constant__ Params params) {
  params.target[threadIdx.x] = VALUE + EXTRA;
}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("QPLUG_CACHE", str(tmp_path / "cache"))
    (tmp_path / "local.cuh").write_text("constexpr int EXTRA = 1;")
    (tmp_path / "fill.cu").write_text(SOURCE)
    return tmp_path / "fill.cu"


def cubin(source, value=1, architecture="sm_80"):
    return compile_kernel(KernelSpec.of(source, "fill", VALUE=value), architecture).cubin


def test_a_second_compilation_comes_from_the_cache(source, monkeypatch):
    first = cubin(source)
    monkeypatch.delattr(compiler, "_run_nvrtc")
    assert cubin(source) == first


def test_macros_architecture_and_headers_are_part_of_the_key(source):
    found = {cubin(source), cubin(source, value=5), cubin(source, architecture="sm_90a")}
    source.with_name("local.cuh").write_text("constexpr int EXTRA = 100;")
    assert len(found | {cubin(source)}) == 4


def test_a_damaged_entry_is_compiled_again(source):
    first = cubin(source)
    (entry,) = compiler.cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-10])
    assert cubin(source) == first


def test_an_unwritable_cache_warns_and_still_compiles(source, monkeypatch):
    monkeypatch.setenv("QPLUG_CACHE", str(source / "below-a-file"))
    with pytest.warns(UserWarning, match="set QPLUG_CACHE"):
        assert cubin(source).startswith(b"\x7fELF")


def test_a_compiler_error_carries_the_log(source):
    with pytest.raises(KernelError, match='"nonsense" is undefined'):
        cubin(source, value="nonsense")


@pytest.mark.gpu
def test_launch_and_its_errors(source):
    class Params(ctypes.Structure):
        _fields_ = (("target", ctypes.c_void_p),)

    kernel = load_kernel(KernelSpec.of(source, "fill", VALUE=6), torch.device("cuda"))
    target = torch.zeros(3, dtype=torch.int32, device="cuda")
    launch = Launch(kernel, Params, grid=1, block=2)
    launch.params.target = target.data_ptr()
    launch()
    assert target.tolist() == [7, 7, 0]
    with pytest.raises(KernelError, match="cuLaunchKernelEx failed"):
        Launch(kernel, Params, grid=1, block=5000)()
    with pytest.raises(KernelError, match="takes 8 bytes of parameters, not 16"):
        Launch(kernel, Params * 2, grid=1, block=1)
