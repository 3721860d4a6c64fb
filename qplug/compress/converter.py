"""Turns a batch of layers and their statistics into compressed layers, and leaves the model as it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from qplug.compress.calibration.closers import closer_for
from qplug.compress.journal import Journal, Lack, Outcome
from qplug.compress.replace import PlannedVariant, compress_layers
from qplug.compress.summary import QuantizeError
from qplug.compress.walk import Site
from qplug.errors import one_line
from qplug.methods.shrinkage import has_too_few_samples, trusted
from qplug.records import Statistics

Gathered = Mapping[str, Statistics | None]
Outcomes = Iterable[tuple[str, Outcome]]


@dataclass(frozen=True)
class Converter:
    """`device` is where the work is done, if not in place. What `journal` has finished is restored."""

    sites: Mapping[str, Site]
    work: Mapping[str, PlannedVariant]
    device: torch.device | None
    journal: Journal | None = None

    def outcomes(self, gathered: Gathered) -> Outcomes:
        statistics = {}
        for name, own in gathered.items():
            if self.journal is not None and name in self.journal.finished:
                yield name, self.journal.restore(self.sites[name])
            else:
                statistics[name] = own and trusted(own)
        for names in self._treated_alike(statistics):
            planned, others = self.work[names[0]], f" or one of {len(names) - 1} like it" if names[1:] else ""
            sites, own_statistics = [self.sites[name] for name in names], [statistics[name] for name in names]
            with blamed_on(f"{planned.resolved.variant.text} on the layer {names[0]!r}{others}"):
                results = compress_layers(sites, planned, own_statistics, self.device)
            for name, result in zip(names, results, strict=True):
                yield name, Outcome(result, self.lack(name, gathered[name]))

    def lack(self, name: str, gathered: Statistics | None) -> Lack | None:
        """What the layer asked for in vain. A tied head and an expert's first layer never get a drift."""
        site, wanted = self.sites[name], self.work[name].plan.statistics
        if gathered is None or has_too_few_samples(gathered):
            return ("samples" if gathered else "inputs") if wanted else None
        has_none = "drift" in wanted and gathered.drift is None and not site.is_table
        return "drift" if has_none and closer_for(site.model, name) is not None else None

    def _treated_alike(self, statistics: Gathered) -> Iterable[list[str]]:
        """Divide a batch into the layers that one call of a backend can take."""
        groups: dict[object, list[str]] = {}
        for name, own in statistics.items():
            planned = self.work[name]
            groups.setdefault((id(planned), own is None) if planned.takes_batches else name, []).append(name)
        return groups.values()


# Gives the outcomes of each batch, in the batches' order.
Schedule = Callable[[Converter, Iterable[Gathered]], Iterable[Outcomes]]


def one_by_one(converter: Converter, batches: Iterable[Gathered]) -> Iterable[Outcomes]:
    """A `Schedule` that lets go of each batch's statistics before the next are gathered."""
    return map(converter.outcomes, batches)


@contextmanager
def blamed_on(step: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise QuantizeError(f"{step} failed: {one_line(error)}") from error
