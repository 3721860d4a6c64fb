"""The wgmma kernels under the NVRTC of torch's CUDA 12 wheels, which serializes them more readily."""

import ctypes
import importlib.metadata

import pytest
import torch
from compiling import H100, assert_compiles_cleanly
from random_packed import INT4

from qplug_kernels.attention.launch import attention_spec
from qplug_kernels.int8.cuda import tiles as int8
from qplug_kernels.int8.cuda.problem import Problem
from qplug_kernels.runtime import compiler
from qplug_kernels.weight_only import tiles as int4
from qplug_kernels.weight_only.product import Shape
from qplug_weight_only.packed import unpacking_of

SHAPE = Shape(2048, 4096, (4096,), torch.float16)


def strings(texts):
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


@pytest.fixture(autouse=True)
def nvrtc_12(monkeypatch, tmp_path):
    """Through ctypes, since cuda-bindings loads only the library of its own major version."""
    pytest.importorskip("nvidia.cuda_nvrtc")
    files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    ctypes.CDLL(next(file for file in files if file.name.startswith("libnvrtc-builtins.so")).locate())
    library = ctypes.CDLL(next(file for file in files if file.name == "libnvrtc.so.12").locate())

    def read(program, part):
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        getattr(library, f"nvrtcGet{part}")(program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    def run(_, name, source, headers, flags):
        program, included = ctypes.c_void_p(), (len(headers), strings(headers.values()), strings(headers))
        library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), name.encode(), *included)
        status = library.nvrtcCompileProgram(program, len(flags), strings(flags))
        log = read(program, "ProgramLog").rstrip(b"\0").decode()
        assert status == 0, log
        return compiler.CompiledKernel(read(program, "CUBIN"), log)

    monkeypatch.setenv("QPLUG_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_run_nvrtc", run)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("tile", [int8.SM90_TILES[0], int8.SM90_TILES[-1]], ids=repr)
def test_int8(tile, sparse):
    problem = Problem(4096, 1280, 320, sparse, torch.float16, torch.float16)
    assert_compiles_cleanly(tile.spec(problem), "sm_90a")


@pytest.mark.parametrize("tile", [int4.Sm90Tile(1, 16, 4, depth=4), int4.Sm90Tile(2, 128)], ids=repr)
def test_int4(tile):
    assert_compiles_cleanly(tile.spec(SHAPE, unpacking_of(INT4[0]), H100), "sm_90a")


@pytest.mark.parametrize("width", [64, 128])
def test_attention(width):
    assert_compiles_cleanly(attention_spec(width, torch.bfloat16), "sm_90a")
