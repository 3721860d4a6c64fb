"""The conformance suite, which shows that a backend's layers can stand in for the ones they replace."""

from __future__ import annotations

from collections.abc import Collection

import torch

from qplug.compress.replace import require_layer_backend
from qplug.errors import UsageError, one_line, suggest
from qplug.testing import inputs, libraries, modules, saving, values
from qplug.testing.harness import Check, Declined, Harness
from qplug.variants.resolve import resolve_variant

__all__ = ["CHECK_NAMES", "ConformanceError", "check_backend"]

_CHECKS: dict[str, Check] = {
    check.__name__: check for part in (inputs, values, modules, saving, libraries) for check in part.CHECKS
}
CHECK_NAMES = tuple(_CHECKS)


class ConformanceError(AssertionError):
    """A backend failed. `failures` maps each failed check, as "name on device", to its exception."""

    def __init__(self, variant: str, failures: dict[str, Exception]) -> None:
        lines = [f"  {name}: {one_line(error)}" for name, error in failures.items()]
        super().__init__("\n".join([f"{variant} fails {len(failures)} of the conformance checks:", *lines]))
        self.failures = failures


def check_backend(
    name: str,
    *,
    device: torch.device | str | None = None,
    tolerance: float = 0.06,
    skip: Collection[str] = (),
) -> dict[str, str]:
    """Run every check on an installed layer backend, and raise `ConformanceError` if any fails.

    A layer is held to the weight that it really applies, so pruning and few bits are no fault.

    name: the backend, with options if you like: "mine:bits=4".
    device: by default the CPU, and CUDA as well where there is a GPU.
    tolerance: the relative error allowed on top of the weight's own, which is that of rounding activations.
    skip: names from `CHECK_NAMES` to leave out.

    Returns "passed" or "skipped: REASON" for each "name on device".
    """
    for unknown in set(skip) - _CHECKS.keys():
        raise UsageError(f"there is no check {unknown!r}; {suggest(unknown, _CHECKS)}")
    variant = resolve_variant(name)
    require_layer_backend(variant)
    available = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    outcomes: dict[str, str] = {}
    failures: dict[str, Exception] = {}
    for place in available if device is None else [device]:
        harness = Harness(variant, torch.device(place), tolerance)
        for check_name, check in _CHECKS.items():
            label = f"{check_name} on {place}"
            try:
                if check_name in skip:
                    raise Declined("left out by the caller")
                harness.run(check)
                outcomes[label] = "passed"
            except Declined as reason:
                outcomes[label] = f"skipped: {reason}"
            except Exception as error:
                failures[label] = error
    if not failures and "passed" not in outcomes.values():
        failures["every check"] = AssertionError(f"no layer was compressed ({next(iter(outcomes.values()))})")
    if failures:
        raise ConformanceError(name, failures) from next(iter(failures.values()))
    return outcomes
