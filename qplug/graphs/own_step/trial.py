"""Compares the steps that are to be replayed with the model's own, block by block.

In a deep model, rounding alone moves the logits by far, above all where it changes a pick of experts. So each
block is given the input that it had in the model's own step, and only its own error counts.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from qplug.graphs.own_step.twin import own_modules
from qplug.layers.snapshot import Snapshot
from qplug.measure.capture import CaptureError

TRIAL_STEPS = 4
# These are relative, by the bytes of the dtype. Rounding gives a tenth of them.
_MAX_ERRORS = {2: 0.1, 4: 0.02, 8: 0.02}
# A block may miss in this many steps, since two experts can be nearly tied.
_MAX_MISSES = 2

Step = Callable[[int], object]


def compare_steps(reference: Any, own_step: Step, twin: Any, twin_step: Step, count: int) -> None:
    """Raise a `CaptureError` unless two twins of a model agree. The functions run their step of a number."""
    expected: list[Tensor] = []
    found: list[tuple[str, Tensor]] = []
    misses: Counter[str] = Counter()
    limit = _MAX_ERRORS[twin.dtype.itemsize]

    def note(name: str, output: Tensor) -> Tensor:
        expected.append(output.clone())
        return output

    def replace(name: str, output: Tensor) -> Tensor:
        # Arithmetic that is done here would run on the fused kernels, which are on trial themselves.
        found.append((name, output))
        return expected[len(found) - 1].clone()

    for number in range(count):
        with _watching(reference, note):
            own_step(number)
        with _watching(twin, replace):
            settings = Snapshot(vars(module) for _, module in own_modules(twin))
            twin_step(number)
            # A first step may set things up.
            if number and not settings.holds():
                raise CaptureError("it keeps state outside its cache, which a replay would not update")
        for (name, output), right in zip(found, expected, strict=True):
            error, size = (output.float() - right.float()).norm(), right.float().norm()
            # Where the model itself overflows, there is nothing to agree with.
            misses[name] += bool(size.isfinite() and not error <= limit * size)
        found.clear()
        expected.clear()
    if wrong := [name for name, times in misses.items() if times > min(_MAX_MISSES, count - 1)]:
        raise CaptureError(f"{wrong[0]} gives another result over a cache of fixed size")


@contextlib.contextmanager
def _watching(model: Any, replace: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Pass the hidden states that each block gives, and the head's logits, through `replace`."""

    def hook(name: str, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, tuple | list):
            return type(output)([hook(name, module, args, output[0]), *output[1:]])
        return replace(name, output) if isinstance(output, Tensor) else output

    blocks = {model.get_output_embeddings(), *_blocks(model)}
    with contextlib.ExitStack() as hooks:
        for name, module in own_modules(model):
            if module in blocks:
                hooks.enter_context(module.register_forward_hook(functools.partial(hook, name)))
        yield


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the outermost lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _blocks(child)
