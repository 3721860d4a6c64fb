"""How a convolution's kernel moves over its input."""

from __future__ import annotations

from dataclasses import dataclass

import torch

Pair = tuple[int, int]


@dataclass(frozen=True)
class ConvGeometry:
    """Each pair is (vertical, horizontal). The padding is zeros, and `padding="same"` can make it uneven."""

    kernel_size: Pair
    stride: Pair
    dilation: Pair
    padding_before: Pair
    padding_after: Pair

    @classmethod
    def of(cls, layer: torch.nn.Conv2d) -> ConvGeometry:
        left, right, top, bottom = layer._reversed_padding_repeated_twice
        size, stride, dilation = ((h, w) for h, w in (layer.kernel_size, layer.stride, layer.dilation))
        return cls(size, stride, dilation, (top, left), (bottom, right))

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a linear layer on each pixel."""
        return self.kernel_size == self.stride == (1, 1) and self.padding_after == (0, 0)

    def span(self, axis: int) -> int:
        """How many input pixels the dilated kernel covers along axis 0 or 1."""
        return self.dilation[axis] * (self.kernel_size[axis] - 1) + 1

    def output_size(self, height: int, width: int) -> Pair:
        def along(axis: int, size: int) -> int:
            padded = self.padding_before[axis] + size + self.padding_after[axis]
            return (padded - self.span(axis)) // self.stride[axis] + 1

        return along(0, height), along(1, width)


def is_channels_last(images: torch.Tensor) -> bool:
    """Whether the output for a dense [B, C, H, W] is channels last. If both formats fit, it is not."""
    return not images.is_contiguous()
