"""INT8 layers on NVIDIA tensor cores, dense and 2:4: "sm90" for Hopper, "sm80" for Ampere and later."""

from qplug_kernels.int8.cuda.conv import ConvRunner, group_norm
from qplug_kernels.int8.cuda.linear import LinearRunner
from qplug_kernels.int8.cuda.norms import Norm

__all__ = ["ConvRunner", "LinearRunner", "Norm", "group_norm"]
