"""Random 4-bit weights, drawn directly as codes and scales."""

import torch

import qplug
from qplug_kernels.weight_only.layout import Tiles
from qplug_kernels.weight_only.reference import ReferenceRunner
from qplug_kernels.weight_only.runner import CudaRunner
from qplug_weight_only.layer import UNPACKINGS
from qplug_weight_only.packed import PackedWeight

INT4 = list(UNPACKINGS.values())


class RandomWeight(Tiles):
    def dequantize(self):
        format = qplug.WeightFormat(range(-8, 8), self.unpacking.group)
        tensors = {"codes": self.codes, "scales": self.scales}
        return PackedWeight(format, tensors, self.out_features, self.in_features).dequantize()


def random_weight(outputs, features, group=128, device="cuda"):
    """The scales have either sign, and keep outputs near 1 for inputs near 1."""
    group = next(size for size in (128, 64, 32) if size == 32 or (size <= group and features % size == 0))
    values = torch.randint(-8, 8, (outputs, features), dtype=torch.int8, device=device)
    scales = torch.randn(outputs, -(-features // group), device=device) / (5 * features**0.5)
    packed = PackedWeight.of(qplug.Codes(values, scales.half(), bits=4, group=group))
    return RandomWeight(*packed.tensors.values(), outputs, features, UNPACKINGS[packed.format])


def cuda_runner(weight, bias, kernel):
    return CudaRunner(weight, ReferenceRunner(weight.dequantize, bias), kernel)
