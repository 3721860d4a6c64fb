// The weights are the A operand of the tensor cores and the tokens are B, so that a few tokens waste little. A warp
// takes a band of 16 channels at a time. Row g + 8h of A stands for channel 2g + h, which leaves each lane with the
// sums of two neighbouring channels.
//
// Macros: ELEMENT, the type of the tokens; ROW_SCALES if the sums of each channel have an FP32 factor.
#pragma once
#include "types.cuh"

using Element = ELEMENT;

constexpr int BAND = 16;
