"""Writes C++ wrappers for `wgmma`, whose inline PTX must list every accumulator register by number."""

from __future__ import annotations

from typing import Literal


def wgmma_function(
    name: str,
    columns: int,
    operand: Literal["s8", "u8", "f16", "bf16"],
    sparse: bool = False,
    a_in_registers: bool = False,
    overwrites: bool = False,
) -> str:
    """The source of `name(sums, a, b, accumulate[, positions])`, for a kernel's `generated.cuh`.

    It multiplies 64 rows of A by `columns` rows of B, both K-major in shared memory and given by descriptor,
    over 32 bytes of A's rows. `sums` is `[columns / 2]`, of `int` for 8 bits. With `sparse`, A is 2:4
    compressed and B's rows are 64 bytes long. With `a_in_registers`, `a` is a thread's `u32[4]` as for `mma`.
    A function that `overwrites` takes no `accumulate`. The compiler then knows that it reads no sums, so they
    need no first values.
    """
    integer = operand in ("s8", "u8")
    count = columns // 2
    depth = (32 if integer else 16) * (2 if sparse else 1)
    sum_type, ptx_type, constraint = ("int", "s32", "r") if integer else ("float", "f32", "f")
    access, accumulate = ("=", '"n"(0)') if overwrites else ("+", '"r"(int(accumulate))')
    registers = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"{access}{constraint}"(sums[{index}])' for index in range(count))
    a_parameter, a_inputs = "u64 a", ['"l"(a)']
    if a_in_registers:
        a_parameter, a_inputs = "const u32 (&a)[4]", [f'"r"(a[{index}])' for index in range(4)]
    inputs = [*a_inputs, '"l"(b)', accumulate, *(['"r"(positions)'] if sparse else [])]
    b = count + len(a_inputs)
    a = ", ".join(f"%{index}" for index in range(count, b))
    instruction = (
        f"wgmma.mma_async{'.sp' if sparse else ''}.sync.aligned.m64n{columns}k{depth}"
        f".{ptx_type}.{operand}.{operand} {{{registers}}}, "
        f"{f'{{{a}}}' if a_in_registers else a}, %{b}, "
        + (f"%{b + 2}, 0, " if sparse else "")
        # Floating-point forms also take the operands' signs, and whether each in memory is transposed.
        + ("p" if integer else "p, 1, 1, 0" if a_in_registers else "p, 1, 1, 0, 0")
    )
    last_parameters = ("" if overwrites else ", bool accumulate") + (", u32 positions" if sparse else "")
    return f"""
DEVICE void {name}({sum_type} (&sums)[{count}], {a_parameter}, u64 b{last_parameters}) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{b + 1}, 0; {instruction};}}"
               : {outputs}
               : {", ".join(inputs)});
}}
"""
