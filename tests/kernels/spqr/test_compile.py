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
def test_the_matvec_compiles_within_its_registers(architecture, layout, dtype, rows):
    compiled = compile_kernel(matvec_spec(dtype, rows, layout), architecture)
    assert compiled.cubin.startswith(b"\x7fELF")
    # With 8 rows, one value that only the end of the kernel needs may wait in local memory.
    assert compiled.spilled_bytes <= (4 if rows == 8 else 0)


@targets
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_decoder_compiles(architecture, layout, dtype):
    assert compile_kernel(decode_spec(dtype, layout), architecture).cubin.startswith(b"\x7fELF")
