"""Cards to choose kernels for, and what every kernel must pass without a GPU."""

from qplug_kernels.runtime import DeviceInfo, compile_kernel

H100 = DeviceInfo(0, (9, 0), 132, 227 * 1024)
RTX_3060 = DeviceInfo(0, (8, 6), 28, 99 * 1024)


def assert_compiles_cleanly(spec, architecture):
    compiled = compile_kernel(spec, architecture)
    assert compiled.cubin.startswith(b"\x7fELF")
    # ptxas says so where it has to serialize wgmma or to ignore setmaxnreg.
    assert "Potential Performance Loss" not in compiled.log
    # The largest tiles park a few addresses. An array in local memory would be far more.
    assert compiled.spilled_bytes <= 256
