"""Says which rows a run has: each variant in each runtime. Importing this imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from qplug.results import BASELINE
from qplug.run.default_variants import torch_variants
from qplug.run.inspection import Candidate, with_references
from qplug.run.jobs import Facts
from qplug.runtime import TORCH, Runtime

# The key in a report's workload for the variants that qplug chose itself.
CHOSEN = "chosen_variants"


@dataclass(frozen=True)
class Lineup:
    """Holds what the user asked to compare.

    variants: `None` leaves the choice to the model, the device and the runtime.
    in_torch: whether torch is among the runtimes. `runtimes` has the others that can run, by name.
    unusable: for each of those that cannot, a candidate with the reason.
    against: other people's models, as the user typed them.
    """

    variants: Sequence[Candidate] | None
    in_torch: bool = True
    runtimes: Mapping[str, Runtime] = field(default_factory=dict)
    unusable: Sequence[Candidate] = ()
    against: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """These are the runtimes that can run."""
        return (*[TORCH] * self.in_torch, *self.runtimes)

    def rows(self, facts: Facts | None, inspect: Callable[[str], Candidate]) -> list[Candidate]:
        """List every row but torch's baseline. Without `facts`, leave out those that the model decides."""
        rows: list[Candidate] = []
        for name in self.names:
            variants = self.variants
            if variants is None:
                variants = [inspect(each) for each in self._defaults(name, facts)] if facts else []
            own = (
                with_references(variants)
                if name == TORCH
                else [Candidate(BASELINE), *map(_exported, variants)]
            )
            given = [ref for ref, able in (facts.against if facts else {}).items() if name in able]
            own += [Candidate(ref, is_given=True) for ref in given]
            rows += [replace(candidate, runtime=name) for candidate in own]
        names = [BASELINE, *(each.name for each in self.variants or ())]
        return rows + [replace(refusal, name=name) for refusal in self.unusable for name in names]

    def _defaults(self, runtime: str, facts: Facts) -> Sequence[str]:
        return torch_variants(facts) if runtime == TORCH else self.runtimes[runtime].variants


def _exported(candidate: Candidate) -> Candidate:
    if candidate.exports:
        return Candidate(
            candidate.name, "skipped", "it writes a format of its own, which has its own runtime"
        )
    return candidate
