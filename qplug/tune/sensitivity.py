"""How much an error in each weight of a layer disturbs the model's output, whatever format makes that error.

To second order, independent errors `e` in a weight cost the sum of `rows[n] * columns[k] * e[n, k]**2`.
A row's factor is its output's squared gradient, under the random projections of `effects.py`, so one backward
pass for each batch serves all layers and all formats. A column's factor is its input's energy, or the part of
that which GPTQ cannot make up for in later columns.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qplug.compress.calibration.gather import gather_statistics
from qplug.compress.calibration.observer import layer_input
from qplug.compress.calibration.placement import block_by_block
from qplug.compress.walk import Site, find_layers, plain_layer
from qplug.inputs.batches import model_device
from qplug.layers.hub_kernels import without_hub_kernels
from qplug.methods.shrinkage import trusted
from qplug.tune.effects import DRAWS, Scale, by_swapping, judged_outputs, projection
from qplug.tune.goal import LimitMetric

Progress = Callable[[int, int], None]

# This is about the damping of the backends' GPTQ, as a share of the mean energy.
_DAMPING = 0.1
# A layer that no gradient reaches is tried with noise of this size, relative to its weights.
_PROBE = 0.03


@dataclass(frozen=True)
class Sensitivity:
    """The FP32 factors of one use of a layer: `rows` [N], and `columns` [K], or `left` [K] under GPTQ."""

    rows: Tensor
    columns: Tensor
    left: Tensor


def find_sensitivities(
    model: nn.Module,
    names: Collection[str],
    batches: Sequence[Any],
    metric: LimitMetric,
    progress: Progress,
    *,
    by_block: bool = False,
    device: torch.device | None = None,
) -> dict[str, list[Sensitivity]]:
    """Give one for each use of each linear layer that the data reaches. A table that is the head too has two.

    They are on the scale of `Limit.additive`, and on the CPU. The model's tables and experts must be open.
    With `by_block` the passes hold one block at a time, on `device` if one is given.
    """
    sites = {name: site for name, site in find_layers(model).items() if name in names}
    gradients, scale = _Gradients(model, sites), Scale(metric)
    with without_hub_kernels(model):
        with block_by_block(model, device, recomputes=by_block):
            for done, batch in enumerate(batches):
                progress(done, 2 * len(batches))
                gradients.add(batch, scale, len(batches))
        multiplied = {name: site.module for name, site in sites.items() if name in gradients.called}
        energies = _energies(model, multiplied, batches, progress, device)

    found: dict[str, list[Sensitivity]] = {}
    for name, (rows, columns) in gradients.of_products.items():
        if name in energies and rows.isfinite().all() and columns.isfinite().all():
            # A sequence's first token can have inputs a thousand times the others', and a gradient to match.
            columns = (columns / rows.sum()).nan_to_num().cpu()
            found[name] = [
                Sensitivity(rows.cpu() / scale.divisor, columns, energies[name][1].minimum(columns))
            ]
    for name, (rows, columns) in gradients.of_tables.items():
        if rows.isfinite().all():
            shares = functional.normalize(columns.cpu(), p=1, dim=0, eps=torch.finfo(columns.dtype).tiny)
            found.setdefault(name, []).append(Sensitivity(rows.cpu() / scale.divisor, shares, shares))
    used = energies.keys() | gradients.read
    missed = {name: site for name, site in sites.items() if name in used and name not in found}
    return found | dict(_by_probing(model, missed, energies, batches, scale))


def _energies(
    model: nn.Module,
    layers: Mapping[str, nn.Module],
    batches: Sequence[Any],
    progress: Progress,
    device: torch.device | None,
) -> dict[str, tuple[Tensor, Tensor]]:
    """Give each input's mean square [K], and the part of it that GPTQ leaves."""
    energies: dict[str, tuple[Tensor, Tensor]] = {}
    hessian = None
    gathered = gather_statistics(model, layers, batches, ["hessian"], device=device)
    with contextlib.closing(gathered):
        for batch in gathered:
            progress(len(layers) + len(energies), 2 * len(layers))
            for name, statistics in batch.items():
                if statistics is None or statistics.hessian is None:
                    continue
                # Layers that read one tensor come in a row.
                if statistics.hessian is not hessian:
                    hessian = statistics.hessian
                    energy, reliable = hessian.diagonal() / 2, trusted(statistics)
                    left = (
                        energy
                        if reliable is None or reliable.hessian is None
                        else _left(reliable.hessian / 2)
                    )
                    both = energy.cpu(), left.minimum(energy).cpu()
                energies[name] = both
    return energies


def _left(products: Tensor) -> Tensor:
    """Give the energy [K] of each input that the weaker ones, which GPTQ rounds later, cannot predict.

    Those are the pivots of the inputs' mean products [K, K], in rising order of energy.
    """
    energy, order = products.diagonal().sort(stable=True)
    damped, damping = products[order][:, order], _DAMPING * energy.mean()
    damped.diagonal().add_(damping)
    factor, failed = torch.linalg.cholesky_ex(damped)
    # The damping stands for no input, and beside a few huge ones it would swamp the others.
    pivots = energy if failed else (factor.diagonal().square() - damping).clamp(min=0)
    return torch.empty_like(energy).scatter_(0, order, pivots)


class _Gradients(TorchFunctionMode):
    """Sums the squared gradients of the layers' outputs. As a mode it sees what tables look up.

    of_products: for each layer that multiplies, [N] by output, and [K] with each token's sum times its
        squared inputs.
    of_tables: for each table, [N] by token and [K] by feature.
    called, read: the layers that multiplied something, and the tables that were looked into.
    """

    def __init__(self, model: nn.Module, sites: Mapping[str, Site]) -> None:
        super().__init__()
        self._model, self._sites = model, sites
        self._tables = {id(site.module.weight): name for name, site in sites.items() if site.is_table}
        device = model_device(model)
        self._generator = torch.Generator(device).manual_seed(0)
        # Adding this to each output puts all of them on the path of one gradient.
        self._zero = torch.zeros((), device=device, requires_grad=True)
        self.of_products: dict[str, tuple[Tensor, Tensor]] = {}
        self.of_tables: dict[str, tuple[Tensor, Tensor]] = {}
        self.called: set[str] = set()
        self.read: set[str] = set()
        self._has_backward = True

    def add(self, batch: Any, scale: Scale, batches: int) -> None:
        """Run one of so many batches, and add its outputs to `scale`."""
        try:
            # The hooks stay for the backward pass, which may run each block again.
            with torch.set_grad_enabled(self._has_backward), contextlib.ExitStack() as hooks:
                for name, site in self._sites.items():
                    hook = functools.partial(self._watch_output, name)
                    hooks.enter_context(
                        site.module.register_forward_hook(hook, prepend=True, with_kwargs=True)
                    )
                outputs = self._run(batch, scale.metric, batches)
        except RuntimeError:
            if not self._has_backward:
                raise
            # The model has no backward pass, or no room for one.
            self._has_backward, self.of_products, self.of_tables = False, {}, {}
        else:
            scale.add(outputs)
            return
        self.add(batch, scale, batches)

    def _run(self, batch: Any, metric: LimitMetric, batches: int) -> list[Tensor]:
        with self if self._tables else contextlib.nullcontext():
            outputs = judged_outputs(self._model, batch, metric)
        if reached := [output for output in outputs if output.requires_grad]:
            # Each token or image is a draw of its own, so one projection is mostly enough.
            draws = batches * sum(
                output.numel() // output.shape[-1] if output.ndim else 1 for output in reached
            )
            count = math.ceil(DRAWS / draws)
            for _ in range(count):
                projections = [projection(each, metric, self._generator) / count**0.5 for each in reached]
                torch.autograd.grad(
                    reached, self._zero, projections, retain_graph=count > 1, allow_unused=True
                )
        return [output.detach() for output in outputs]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is not functional.embedding or (name := self._tables.get(id(args[1]))) is None:
            return output
        self.read.add(name)
        return self._watched(output, functools.partial(self._add_to_table, name, args[0].flatten(), args[1]))

    def _watch_output(
        self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
    ) -> Tensor:
        if not output.numel():
            return output
        self.called.add(name)
        return self._watched(
            output, functools.partial(self._add_to_product, name, layer_input(args, kwargs).detach())
        )

    def _watched(self, output: Tensor, add: Callable[[Tensor], None]) -> Tensor:
        output = output + self._zero
        if output.requires_grad:
            output.register_hook(lambda gradient: add(gradient.reshape(-1, gradient.shape[-1]).float()))
        return output

    def _add_to_product(self, name: str, input: Tensor, gradient: Tensor) -> None:
        squares, (rows, columns) = gradient.square(), self.of_products.get(name, (0, 0))
        energies = input.reshape(len(gradient), -1).float().square()
        self.of_products[name] = squares.sum(0) + rows, squares.sum(1) @ energies + columns

    def _add_to_table(self, name: str, tokens: Tensor, weight: Tensor, gradient: Tensor) -> None:
        squares = gradient.square()
        empty = (squares.new_zeros(len(weight)), squares.new_zeros(weight.shape[1]))
        rows, columns = self.of_tables.setdefault(name, empty)
        rows.index_put_((tokens,), squares.sum(1), accumulate=True)
        columns += squares.sum(0)


@torch.no_grad()
def _by_probing(
    model: nn.Module,
    sites: Mapping[str, Site],
    energies: Mapping[str, tuple[Tensor, Tensor]],
    batches: Sequence[Any],
    scale: Scale,
) -> Iterator[tuple[str, list[Sensitivity]]]:
    """Swap a noisy copy of each layer in, and take all of its rows to matter alike."""
    references = [(batch, judged_outputs(model, batch, scale.metric)) for batch in batches if sites]
    generator = torch.Generator().manual_seed(0)
    for name, site in sites.items():
        layer = plain_layer(site.module)
        count, features = layer.weight.shape
        size = _PROBE * float(layer.weight.float().square().mean().sqrt())
        noise = size * torch.randn(count, features, generator=generator)
        # One at a time, since there may have been no room for a backward pass.
        layer.weight = nn.Parameter(layer.weight + noise.to(layer.weight), False)
        effect = sum(by_swapping(site, layer, *each, scale.metric) for each in references) / scale.divisor
        columns, left = energies.get(name, (torch.ones(features),) * 2)
        factor = effect / (float(noise.square().sum(0) @ columns) or 1)
        if math.isfinite(factor):
            yield name, [Sensitivity(torch.full((count,), factor), columns, left)]
