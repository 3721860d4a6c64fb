"""Compresses a model whose weights arrive one at a time, so that the float model is never whole."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection

from torch import Tensor, nn

from qplug.compress.coverage import measure_coverage
from qplug.compress.filters import LayerFilter
from qplug.compress.planning import VariantLike, plan_work
from qplug.compress.quantize import finish, refuse_nonfinite
from qplug.compress.replace import compress_layer
from qplug.compress.summary import Summary
from qplug.compress.walk import Site, find_layers
from qplug.errors import UsageError
from qplug.records import Context, Skip


class StreamingQuantizer:
    """Takes a model on the meta device. `tied` names the tensors that its library will tie after loading."""

    def __init__(
        self, model: nn.Module, variant: VariantLike, context: Context, tied: Collection[str] = ()
    ) -> None:
        self._model = model
        self._sites = find_layers(model)
        self.summary = Summary(_model=weakref.ref(model))
        work = plan_work(LayerFilter(model, self._sites, loading=True), variant, context, self.summary)
        self.summary.skipped.update({name: "tied weights" for name in work if f"{name}.weight" in tied})
        self._work = {name: planned for name, planned in work.items() if name not in self.summary.skipped}
        if not self._work:
            reasons = ", ".join(self.summary.counts().skipped) or "the model has no nn.Linear or nn.Conv2d"
            raise UsageError(
                f"{variant} can compress no layer while loading ({reasons}); "
                "choose another variant, or load the float model and call qplug.quantize"
            )
        if any(planned.resolved.core.recover for planned in self._work.values()):
            raise UsageError(
                f"{variant}: recover= needs the whole float model; load that and call qplug.quantize"
            )
        self._waiting = set(self._work)

    def wants(self, key: str) -> bool:
        """Whether this tensor of the `state_dict()` must go to `receive`."""
        return key.rpartition(".")[0] in self._waiting

    def receive(self, key: str, tensor: Tensor) -> tuple[Site, nn.Module] | None:
        """Once a layer has its weight and its bias, its site and the module to put there."""
        name, _, role = key.rpartition(".")
        site = self._sites[name]
        expected = site.module.get_parameter(role).shape
        if tensor.shape != expected:
            raise UsageError(f"{key} has the shape {list(tensor.shape)}, but must have {list(expected)}")
        site.module.register_parameter(role, nn.Parameter(tensor))
        if any(parameter.is_meta for parameter in site.module.parameters()):
            return None
        self._waiting.remove(name)
        refuse_nonfinite([site])
        result = compress_layer(site, self._work[name], None)
        if isinstance(result, Skip):
            self.summary.skipped[name] = result.reason
            return None
        self.summary.quantized.append(name)
        return site, result

    def finish(self) -> None:
        """Call it when the modules are in their places."""
        summary = self.summary
        summary.skipped.update(dict.fromkeys(sorted(self._waiting), "its weights are not in the checkpoint"))
        finish(self._model, [self._work[name] for name in summary.quantized])
        coverage = measure_coverage(self._model, summary.skipped)
        summary.coverage, summary.left_bytes = coverage.share, coverage.left
        if not summary.quantized:
            summary.warnings += (f"no layer was quantized: {', '.join(summary.counts().skipped)}",)
        for warning in summary.warnings:
            warnings.warn(warning, stacklevel=2)
