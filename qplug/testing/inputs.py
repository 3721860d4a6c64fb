"""Checks that a layer takes every input that the float layer takes, and refuses the others."""

from __future__ import annotations

import torch

from qplug.testing.harness import Case, Harness, convolution, linear, measure_map, require

_SLOPES = (0.7, 1.3)


def resembles_the_original(harness: Harness) -> None:
    for case in harness.cases(linear(512, 512), convolution()):
        expect_resemblance(case)
        case.expect(case.random(16), "a plain batch")


def expect_resemblance(case: Case) -> None:
    """However lossy a backend is, what it keeps of a weight must point the same way and be the same size."""
    original, _ = measure_map(case.original, case.sample)
    error = (case.matrix - original).norm() / original.norm()
    slope = (case.matrix * original).sum() / case.matrix.square().sum()
    require(
        error < 0.995 and _SLOPES[0] < slope < _SLOPES[1],
        f"{case.original[0]} no longer resembles the original: error {error:.3g}, slope {slope:.3g}",
    )


def input_shapes(harness: Harness) -> None:
    for case in harness.cases():
        leading: list[tuple[int, ...]] = [(), (1,), (3,), (0,)]
        if case.sample.ndim == 1:
            leading += [(130,), (2, 5), (2, 3, 4), (2, 1, 3, 2), (2, 0)]
        for shape in leading:
            case.expect(case.random(*shape), f"leading dimensions {shape}")


def input_strides(harness: Harness) -> None:
    for case in harness.cases():
        batch = case.random(6)
        views = {
            "every second sample": batch[::2],
            "every second value": batch.repeat_interleave(2, -1)[..., ::2],
            "a slice of wider samples": torch.cat([batch, batch], -1)[..., : batch.shape[-1]],
            "a transposed view": batch.transpose(0, -1).contiguous().transpose(0, -1),
            "an expanded view": batch[:1].expand_as(batch),
            "a misaligned view": torch.cat([batch.new_zeros(1), batch.flatten()])[1:].view_as(batch),
            "features innermost": batch.movedim(1, -1).contiguous().movedim(-1, 1),
        }
        for what, view in views.items():
            case.expect(view, what)


def layer_sizes(harness: Harness) -> None:
    layers = (
        *(linear(100, 7), linear(33, 130), linear(8, 24), linear(128, 64, bias=False)),
        convolution(kernel_size=1, padding=0, bias=False),
        convolution(kernel_size=(3, 2), stride=2, padding=(1, 0)),
        convolution(dilation=2, padding="same"),
        convolution(groups=2),
        convolution(padding_mode="reflect"),
    )
    for case in harness.cases(*layers):
        if case.matrix.numel() > 1000 and case.matrix.any():
            expect_resemblance(case)
        case.expect(case.random(9), "an unusual layer")


def dtypes(harness: Harness) -> None:
    for dtype in (torch.float16, torch.bfloat16):
        for case in harness.cases(linear().to(dtype), convolution().to(dtype)):
            case.expect(case.random(1), f"one sample in {dtype}")
            case.expect(case.random(20), f"a batch in {dtype}")


def autocast(harness: Harness) -> None:
    for case in harness.cases():
        for dtype in (torch.float16, torch.bfloat16):
            for input in (case.random(5), case.random(5).to(dtype)):
                with torch.autocast(harness.device.type, dtype):
                    output = case.model(input)
                require(output.dtype == dtype, f"under autocast to {dtype} the output is {output.dtype}")
                case.expect_values(input, output, f"under autocast to {dtype}")
        case.expect(case.random(5), "after autocast")


def inference_mode(harness: Harness) -> None:
    for case in harness.cases():
        # A move makes a layer prepare anew, this time under inference mode.
        case.model.to(harness.device)
        with torch.inference_mode():
            input = case.random(5)
            case.expect(input, "under inference mode")
        case.expect(input, "an inference tensor, after inference mode")


def wrong_feature_count(harness: Harness) -> None:
    for case in harness.cases():
        features, *image = case.sample.shape
        for wrong in (features - 1, features + 1, features // 2, 2 * features):
            try:
                case.model(case.sample.new_ones(4, wrong, *image))
            except (RuntimeError, ValueError):
                continue
            require(False, f"{case.original[0]} took an input with {wrong} features")


CHECKS = (
    resembles_the_original,
    input_shapes,
    input_strides,
    layer_sizes,
    dtypes,
    autocast,
    inference_mode,
    wrong_feature_count,
)
