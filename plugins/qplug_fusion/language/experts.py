"""Routed experts as the feed-forward half of a layer: alone, with a shared one, or beside a dense one."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from qplug_fusion.language.feed_forward import GatedMlp
from qplug_fusion.language.parts import Residual, Unsupported
from qplug_fusion.language.projections import Reading
from qplug_kernels.decoder.terms import Pending, RmsNorm
from qplug_kernels.experts import runner
from qplug_kernels.experts.routing import MAX_PICKS
from qplug_kernels.experts.terms import Matrix, RouterRule, ScoredPicks


def linear_of(router: nn.Module) -> nn.Linear:
    """A linear layer over the `weight` of one of transformers' routers, and over its `bias` if it has one."""
    experts, features = router.get_parameter("weight").shape
    layer = nn.Linear(features, experts, device="meta")
    layer._parameters.update({"bias": None} | router._parameters)
    return layer


class RoutedExperts:
    """`router` gives the logits. `experts` is transformers' module of them, which reads through `norm`.

    With `shared`, every token also goes through that, weighed by the sigmoid of the router's second output.
    """

    def __init__(
        self, router: Reading, rule: RouterRule, norm: RmsNorm, experts: Any, shared: GatedMlp | None = None
    ) -> None:
        if rule.top >= MAX_PICKS:
            raise Unsupported(f"each token picks {MAX_PICKS} experts or more")
        self._router, self._rule, self._norm, self._apart = router, rule, norm, shared
        matrices = _matrices_of(experts)
        try:
            if shared is not None:
                # One that is like the others is just one more pick, and costs no launch.
                with contextlib.suppress(ValueError):
                    joined = [*matrices, list(map(runner.matrix_of, shared.layers))]
                    self._run, self._apart = _runner(joined, experts, norm), None
                    return
            self._run = _runner(matrices, experts, norm)
        except ValueError as error:
            raise Unsupported(str(error)) from error

    def mix(self, residual: Residual, adds: bool) -> tuple[Tensor, Tensor]:
        """Give the whole residual and the experts' output, to which the residual is added if `adds`."""
        x, normalized, outputs = self._router.keeping_norm(residual)
        logits, *gates = (each.flatten(0, 1) for each in outputs)
        addend = x if adds else None
        if self._apart is not None:
            own = self._apart.branch(Residual(x))[1] * gates.pop().sigmoid().view(*x.shape[:2], 1)
            addend = own if addend is None else addend + own
        picks = ScoredPicks(self._rule, logits, *gates)
        addend = None if addend is None else addend.flatten(0, 1)
        if normalized is not None and self._router.norm is self._norm:
            output = self._run(normalized.flatten(0, 1), picks, None, addend)
        else:
            output = self._run(x.flatten(0, 1), picks, self._norm, addend)
        return x, output.view_as(x)

    def __call__(self, residual: Residual) -> Residual:
        return Residual(self.mix(residual, adds=True)[1])


@dataclass(frozen=True)
class ExpertsBesideMlp:
    """Both read the residual. `joining` says how their outputs, which it leaves out, come back into it."""

    mlp: GatedMlp
    experts: RoutedExperts
    joining: Pending

    def __call__(self, residual: Residual) -> Residual:
        x, dense = self.mlp.branch(residual)
        _, routed = self.experts.mix(Residual(x), adds=False)
        return Residual(x, replace(self.joining, addends=(dense, routed)))


def _matrices_of(experts: Any) -> list[list[Matrix | None]]:
    """Each expert's two projections, from its compressed layers or from transformers' stacks."""
    if "down_proj" not in experts._parameters:
        children = (experts.get_submodule(str(index)).children() for index in range(experts.num_experts))
        return [list(map(runner.matrix_of, layers)) for layers in children]

    def of_stack(name: str, index: int) -> Matrix | None:
        weight, bias = experts.get_parameter(name).detach()[index], experts._parameters.get(f"{name}_bias")
        return Matrix.of_floats(
            weight.T if experts.is_transposed else weight, None if bias is None else bias[index]
        )

    return [
        [of_stack("gate_up_proj", index), of_stack("down_proj", index)]
        for index in range(experts.num_experts)
    ]


def _runner(matrices: list[list[Any]], experts: Any, norm: RmsNorm) -> runner.GroupedExperts:
    if not all(map(all, matrices)):
        raise ValueError("the backend of its experts has no grouped kernel")
    widening, narrowing = [own[:-1] for own in matrices], [own[-1] for own in matrices]
    return runner.GroupedExperts(widening, narrowing, experts._apply_gate, norm.weight.dtype)
