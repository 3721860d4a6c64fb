import pytest
import torch

from qplug_kernels.runtime import compile_kernel
from qplug_kernels.spqr.geometry import BLOCK_ROWS
from qplug_kernels.spqr.launch import decode_spec, matvec_spec

pytest.importorskip("cuda.bindings.nvrtc")
# The layout and the architecture change separate lines of the sources, so pairing them reaches every line.
targets = pytest.mark.parametrize(("architecture", "layout"), [("sm_90a", "csr"), ("sm_80", "ptcsr")])


@targets
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", BLOCK_ROWS)
def test_the_matvec_compiles_without_spills(architecture, layout, dtype, rows):
    compiled = compile_kernel(matvec_spec(dtype, rows, layout), architecture)
    assert compiled.cubin.startswith(b"\x7fELF")
    assert compiled.spilled_bytes == 0


@targets
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_decoder_compiles(architecture, layout, dtype):
    assert compile_kernel(decode_spec(dtype, layout), architecture).cubin.startswith(b"\x7fELF")
