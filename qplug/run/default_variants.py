"""Chooses the few variants that could win in torch, for a user who names none. This imports no torch."""

from __future__ import annotations

from qplug.run.jobs import Facts

# Few rows pass through a language model's layers at a time, so its speed is that of reading its weights.
_FOR_DECODING = ("int4", "dense")
# Elsewhere arithmetic decides the speed, and int4 is there for its size.
_FOR_ARITHMETIC = ("dense", "int4")
# Only a GPU's kernels gain from these two.
_FOR_DIFFUSION_ON_GPU = ("dense", "fp8", "sparse")
# Its kernel is for Hopper, and for these widths of a head.
_ROUNDED_ATTENTION, _HOPPER, _ROUNDED_HEADS = "dense:attention=int8", "9.0", {64, 128}
# It has FP32's range, so no model overflows in it.
_SIXTEEN_BITS = "float:dtype=bfloat16"
_MUCH_IN_EMBEDDINGS = 0.2
_MUCH_IN_CONVOLUTIONS = 0.3


def may_round_attention(facts: Facts) -> bool:
    """Whether the model's long attention bears on the choice. It takes a call of the model to find that."""
    return facts.workload.get("task") == "diffusion" and facts.environment.get("capability") == _HOPPER


def torch_variants(facts: Facts) -> list[str]:
    task = facts.workload.get("task")
    variants = list(_FOR_DECODING if task == "causal-lm" else _FOR_ARITHMETIC)
    if task == "diffusion" and not str(facts.environment.get("device")).startswith("cpu"):
        variants = list(_FOR_DIFFUSION_ON_GPU)
        if may_round_attention(facts) and _ROUNDED_HEADS & set(facts.long_attention):
            variants.insert(1, _ROUNDED_ATTENTION)
    # It leaves convolutions as they are, so `dense` would be the smaller.
    if facts.convolution_share > _MUCH_IN_CONVOLUTIONS:
        variants = [each for each in variants if each != "int4"]
    # A checkpoint's size is stated only if it was cast, and then 16 bits are what the user has already.
    is_wide = facts.workload.get("dtype") == "float32" and "checkpoint_bytes" not in facts.workload
    floats = [_SIXTEEN_BITS] * is_wide
    if facts.embedding_share > _MUCH_IN_EMBEDDINGS:
        return [f"{each}:embeddings=same" for each in floats] + [
            f"{each}:embeddings=true" for each in variants
        ]
    return floats + variants
