"""Compresses a model whose weights arrive one at a time, so that the float model is never whole."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection

from torch import Tensor, nn

from qplug.compress.coverage import measure_coverage
from qplug.compress.filters import LayerFilter
from qplug.compress.holders import holders, opened
from qplug.compress.planning import VariantLike, plan_work, read_variant, takes_embeddings
from qplug.compress.quantize import finish, refuse_nonfinite
from qplug.compress.replace import compress_layer
from qplug.compress.summary import Summary, layer_notes
from qplug.compress.walk import Site, find_layers
from qplug.errors import UsageError
from qplug.layers.experts import stack_of
from qplug.records import Context, Skip


class StreamingQuantizer:
    """Takes a model on the meta device. `tied` names the tensors that its library will tie after loading.

    Embedding tables wait for that, and are compressed last.
    """

    def __init__(
        self, model: nn.Module, variant: VariantLike, context: Context, tied: Collection[str] = ()
    ) -> None:
        self._model, self._variant, self._context = model, read_variant(variant), context
        self.summary = summary = Summary(_model=weakref.ref(model))
        with opened(model, tables=takes_embeddings(self._variant), skipped=summary.skipped):
            sites = find_layers(model)
            work = plan_work(LayerFilter(model, sites, loading=True), self._variant, context, summary)
            self._takes_tables = any(sites[name].is_table for name in work)
            work = {name: planned for name, planned in work.items() if not sites[name].is_table}
            summary.skipped.update({name: "tied weights" for name in work if f"{name}.weight" in tied})
            self._work = {name: planned for name, planned in work.items() if name not in summary.skipped}
            stacks, reasons_by_layer = dict(holders(model)), dict(summary.skipped)
        if not (self._work or self._takes_tables):
            reasons = ", ".join(summary.counts().skipped) or "the model has no nn.Linear or nn.Conv2d"
            raise UsageError(
                f"{variant} can compress no layer while loading ({reasons}); "
                "choose another variant, or load the float model and call qplug.quantize"
            )
        if any(planned.resolved.core.recover for planned in self._work.values()):
            raise UsageError(
                f"{variant}: recover= needs the whole float model; load that and call qplug.quantize"
            )
        # The layers by the module that their weights arrive in: the layer itself, or a stack of experts.
        self._waiting: dict[str, list[str]] = {}
        for name in self._work:
            self._waiting.setdefault(stack_of(name) if stack_of(name) in stacks else name, []).append(name)
        # Experts that will be separate keep their own reasons.
        for name, reason in reasons_by_layer.items():
            if stack_of(name) in self._waiting:
                summary.skipped.pop(stack_of(name), None)
                summary.skipped[name] = reason
        self._sites = {name: sites[name] for name in self._waiting if name in sites}

    def wants(self, key: str) -> bool:
        """Whether this tensor of the `state_dict()` must go to `receive`."""
        return key.rpartition(".")[0] in self._waiting

    def receive(self, key: str, tensor: Tensor) -> None:
        """Once a module has all of its tensors, its layers are compressed and given to `place`."""
        owner, _, role = key.rpartition(".")
        module = self._model.get_submodule(owner)
        expected = module.get_parameter(role).shape
        if tensor.shape != expected:
            raise UsageError(f"{key} has the shape {list(tensor.shape)}, but must have {list(expected)}")
        module.register_parameter(role, nn.Parameter(tensor))
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            return
        with opened(module, tables=False):
            for name in self._waiting.pop(owner):
                parent, _, attribute = name.rpartition(".")
                expert = Site(self._model, [name], [(self._model.get_submodule(parent), attribute)])
                if (layer := self._compress(site := self._sites.get(name, expert))) is not None:
                    self.place(site, layer)

    def place(self, site: Site, layer: nn.Module) -> None:
        site.put(layer)

    def finish(self) -> None:
        """Call it when the modules are in their places."""
        summary = self.summary
        summary.skipped.update(dict.fromkeys(sorted(self._waiting), "its weights are not in the checkpoint"))
        if self._takes_tables:
            self._compress_tables()
        finish(self._model, [self._work[name] for name in summary.quantized])
        summary.notes += layer_notes(self._model, summary.quantized)
        coverage = measure_coverage(self._model, summary.skipped)
        summary.coverage, summary.left_bytes = coverage.share, coverage.left
        if not summary.quantized:
            summary.warnings += (f"no layer was quantized: {', '.join(summary.counts().skipped)}",)
        for warning in summary.warnings:
            warnings.warn(warning, stacklevel=2)

    def _compress(self, site: Site) -> nn.Module | None:
        refuse_nonfinite([site])
        result = compress_layer(site, self._work[site.name], None)
        if isinstance(result, Skip):
            self.summary.skipped[site.name] = result.reason
            return None
        self.summary.quantized.append(site.name)
        return result

    def _compress_tables(self) -> None:
        skipped, planning = self.summary.skipped, Summary()
        with opened(self._model, tables=True, skipped=skipped):
            sites = find_layers(self._model)
            work = plan_work(LayerFilter(self._model, sites), self._variant, self._context, planning)
            for site in (site for site in sites.values() if site.is_table):
                if site.name not in work:
                    skipped[site.name] = planning.skipped[site.name]
                    continue
                self._work[site.name] = work[site.name]
                for name in site.names:
                    skipped.pop(name, None)
                if (layer := self._compress(site)) is not None:
                    site.put(layer)
        if any(
            isinstance(each, nn.Embedding) and hasattr(each, "_hf_hook") for each in self._model.modules()
        ):
            self.summary.warnings += ("embedding tables stay float under a device map with several devices",)
