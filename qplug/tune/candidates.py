"""Fills a search's menu with the user's variants or with all widths, and refuses a size that none meets."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from qplug.errors import UsageError
from qplug.inputs.batches import forked_rng
from qplug.records import Context
from qplug.results import Result
from qplug.tune.goal import SizeLimit
from qplug.tune.job import Tune
from qplug.tune.menu import Menu
from qplug.tune.solver import solve_for_room
from qplug.tune.strategy import variants_of
from qplug.tune.targets import Target
from qplug.variants.syntax import parse_variant
from qplug.workers.events import Send, Stage, Turn

# No weight format takes a convolution. This variant does, in a little over 8 bits.
_FOR_CONVOLUTIONS = "dense:layers=conv"
_MIN_BITS_FOR_CONVOLUTIONS = 8.25


def make_menu(
    job: Tune, variants: Sequence[str], model: nn.Module, target: Target, context: Context, send: Send
) -> Menu:
    """Raises `UsageError` for a size that cannot be met. This needs no data, so it comes first."""
    limit = job.goal.limit
    bits = limit.value if isinstance(limit, SizeLimit) and limit.is_on_bits else None
    send(Stage("counting each layer's bytes"))
    menu = Menu(model, target, context, by_bits=bits is not None)
    # The calibration data, which may be drawn next, must be what `qplug quantize` would draw.
    with forked_rng(context.device):
        for variant in variants:
            send(Turn(variant))
            if reason := menu.offer(target.settle(variant, is_typed=True)):
                send(Result(variant, "skipped", reason))
        send(Turn())
        if not job.variants:
            _offer_widths(menu, target, with_tables=bits is None or target.counts_tables)
            # Under a lower mean, the other layers would have to pay for the convolutions' bits.
            has_room = bits is None or bits >= _MIN_BITS_FOR_CONVOLUTIONS
            if job.goal.export is None and (has_room or not menu.choices):
                menu.offer(_FOR_CONVOLUTIONS)
        smallest = variants_of(solve_for_room(menu.options({}), 0))
    if bits is not None and not smallest:
        raise UsageError("no layer can be compressed, so --max-bits cannot be met; name other --backends")
    if isinstance(limit, SizeLimit) and (size := menu.size(smallest)) > limit.value:
        raise UsageError(limit.refusal(size))
    return menu


def _offer_widths(menu: Menu, target: Target, *, with_tables: bool) -> None:
    for variant in target.widths():
        if with_tables and "embeddings" not in parse_variant(variant).options:
            menu.offer(variant, for_tables=target.settle(f"{variant}:embeddings=same", is_typed=False))
        else:
            menu.offer(variant)
