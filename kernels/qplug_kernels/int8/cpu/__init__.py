"""INT8 layers on the CPU kernels that come with torch."""

from qplug_kernels.int8.cpu.choice import obstacle
from qplug_kernels.int8.cpu.runners import ConvRunner, LinearRunner

__all__ = ["ConvRunner", "LinearRunner", "obstacle"]
