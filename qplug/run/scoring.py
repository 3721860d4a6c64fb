"""Runs models on a workload's inputs, and has the metric plugins compare them with the original."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from qplug.errors import QplugError, one_line
from qplug.inputs.batches import forked_rng, map_tensors
from qplug.measure.capture import Call
from qplug.measure.clocks import synchronize
from qplug.measure.sessions import NoOutputs
from qplug.records import Settings, Workload
from qplug.registry import Plugin
from qplug.run.row import Row
from qplug.workers.events import Send, Stage


def check_settings(metric_plugins: Sequence[Plugin], workload: Workload, settings: Settings) -> None:
    for plugin in metric_plugins:
        plugin.hook.qplug_check_settings(workload=workload, settings=settings)


class Scorer:
    """Holds the original's output for the workload's call. No method changes its weights or inputs."""

    @torch.no_grad()
    def __init__(
        self,
        workload: Workload,
        settings: Settings,
        device: torch.device,
        metric_plugins: Sequence[Plugin],
        send: Send,
    ) -> None:
        self._workload = workload
        self._settings = settings
        self._device = device
        self._metric_plugins = metric_plugins
        self._send = send
        send(Stage("running the baseline"))
        try:
            self._reference = self._output(workload.model)
        except Exception as error:
            raise QplugError(f"the uncompressed model fails on its inputs: {one_line(error)}") from error

    @torch.no_grad()
    def add_plugin_metrics(self, row: Row, subject: nn.Module) -> None:
        """Run one plugin at a time, so that a fault costs only that plugin's metrics."""
        for plugin in self._metric_plugins:
            self._send(Stage(f"running the metric plugin {plugin.name!r}", metric=plugin.name))
            args, kwargs = self._inputs()
            try:
                with self._seeded():
                    metrics = plugin.hook.qplug_measure(
                        subject=subject,
                        workload=replace(self._workload, args=args, kwargs=kwargs),
                        reference=self._reference,
                        baseline=self._workload.model,
                        variant=row.variant,
                        settings=self._settings,
                    )
                    gives_way = any(each.trylast for each in plugin.implementations("qplug_measure"))
                    row.add_foreign(metrics, gives_way=gives_way)
            except NoOutputs as reason:
                row.absent[f"the metrics of the plugin {plugin.name!r}"] = str(reason)
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                row.warnings.append(f"the metric plugin {plugin.name!r} failed: {one_line(error)}")

    def _inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copy the inputs, since a model may write into them."""
        args, kwargs = map_tensors(torch.clone, (self._workload.args, dict(self._workload.kwargs)))
        return args, kwargs

    def _call(self, model: nn.Module) -> Call:
        args, kwargs = self._inputs()
        return lambda: model(*args, **kwargs)

    def _output(self, model: nn.Module) -> Any:
        with self._seeded():
            output = self._call(model)()
        synchronize(self._device)
        return output

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        """A model that draws random numbers gets the same ones whenever outputs are compared."""
        with forked_rng(self._device):
            torch.default_generator.manual_seed(self._settings.seed)
            if self._device.type == "cuda":
                torch.cuda.default_generators[self._device.index].manual_seed(self._settings.seed)
            yield
