"""The stored form of an INT8 layer. Every kernel reads it as it is, so it never has to be held twice.

The arithmetic, the same in every implementation and all in FP32 but the sums. A group is one row of a linear
layer's input, or one image of a convolution's:

    smoothed = input * input_scale                    (if there is one)
    smoothed = rotate(smoothed)                       (if `rotated`; see rotation.py)
    peak     = max(largest |smoothed| in the group, MIN_PEAK)       (NaN if any is NaN)
    codes    = round_half_even(smoothed * (127 / peak))
    sums     = codes . weights                        (exact, INT32)
    output   = (float(sums) * (peak / 127)) * scale + bias

A kernel may fuse the last multiplication with the addition. It may also rotate in TF32, which can move a
code by one.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

# One 2:4 tensor-core instruction spans this many input features.
K_ALIGNMENT = 64
# Keeps 127 / peak finite, so that an all-zero row gives the bias.
MIN_PEAK = 1e-30
MAX_CODE = 127
# The most products in one INT32 sum. It leaves room for oneDNN, which shifts the codes to 0..255.
MAX_FEATURES = 65536


@dataclass(frozen=True)
class Int8Weights:
    """The tensors of one layer, all contiguous and on one device.

    Kp is `in_features` rounded up to K_ALIGNMENT, with zero weights. A convolution has the padded channels
    of each tap side by side, taps in row-major order, so that Kp = taps * (padded channels).

    values: int8, within +-127. Dense: [N, Kp]. 2:4: [N, Kp / 2], the two kept weights of each group of four
        in rising order.
    positions: `None` if dense, else int32 [Kp / 64, N rounded up to even, 2]. Element [b, n, h] describes
        features 64b + 32h onward of output n: bits 4g to 4g + 3 hold `first | second << 2` for its group g,
        with first < second. Padding holds (0, 1). Blocks of features come first so that the positions for a
        tile of outputs are contiguous.
    scale: float32 [N].
    input_scale: float32 [in_features], or `None` without smoothing.
    bias: [N] in FP16, BF16 or FP32, or `None`.
    in_features: the unpadded input features, or input channels.
    rotated: whether the weights are for rotated inputs. They then fill the padding too.
    """

    values: torch.Tensor
    positions: torch.Tensor | None
    scale: torch.Tensor
    input_scale: torch.Tensor | None
    bias: torch.Tensor | None
    in_features: int
    rotated: bool = False

    @property
    def out_features(self) -> int:
        return self.values.shape[0]

    @property
    def sparse(self) -> bool:
        return self.positions is not None

    @property
    def padded_features(self) -> int:
        return self.values.shape[1] * (2 if self.sparse else 1)

    @property
    def code_features(self) -> int:
        """The features of each tap that can hold anything but zeros."""
        return aligned(self.in_features) if self.rotated else self.in_features

    @property
    def taps(self) -> int:
        """The height times the width of a convolution's kernel, and 1 for a linear layer."""
        return self.padded_features // aligned(self.in_features)


def aligned(features: int) -> int:
    return features + -features % K_ALIGNMENT
