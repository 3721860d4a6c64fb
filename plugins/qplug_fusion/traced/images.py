"""Keeps images channels-last in a block with a GroupNorm, where torch's own norm would make them planar.

The kernels read and write channels last, and such an image already is rows of tokens. So each planar image
gets a channels-last twin, and one of the two is a copy of the other. A copy that nothing reads never runs.
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qplug_fusion.traced.expressions import is_arithmetic, is_elementwise
from qplug_fusion.traced.graph import Buffer, Call, Graph, GroupNorm, Layout, Pieces, Product, View
from qplug_fusion.traced.indexing import follow
from qplug_fusion.traced.steps import kernel_norm


def keep_channels_last(graph: Graph, like: Tensor, outputs_too: bool) -> None:
    """Rewrite the graph in place. Its outputs keep their recorded strides unless `outputs_too` is set."""
    buffers = list(graph.buffers())
    norms = {buffer: norm for buffer in buffers if (norm := _group_norm(buffer, like))}
    if not norms:
        return
    twins, normalized = _Twins(), {norm.input for norm in norms.values()}
    for buffer in buffers:
        if norm := norms.get(buffer):
            twins.write(buffer, replace(norm, input=_as_channels_last(twins.moved(norm.input))))
        else:
            twins.pass_on(buffer)
        # One copy then serves the norm, the shortcut and the residual.
        if buffer.whole in normalized and buffer.layout.is_contiguous:
            twins.of.setdefault(buffer, _as_channels_last(buffer.whole))
    if outputs_too:
        graph.outputs = pytree.tree_map_only(View, twins.returned, graph.outputs)


class _Twins:
    def __init__(self) -> None:
        self.of: dict[Buffer, View] = {}

    def moved(self, view: View) -> View:
        """Give the same values in the buffer's twin, if it has one and strides can describe them there."""
        twin = self.of.get(view.buffer)
        if twin is None or view.is_whole:
            return twin or view
        layout = follow(view.layout, view.buffer.layout, twin.layout)
        return View(twin.buffer, layout) if layout else view

    def returned(self, view: View) -> View:
        """The caller may write to a result, so an argument and a copy of it must not change places."""
        twin = self.moved(view)
        return twin if view.buffer.maker and twin.buffer.maker else view

    def write(self, buffer: Buffer, maker: Call | Product | GroupNorm) -> None:
        """Have `maker` write this image channels-last."""
        buffer.maker = maker
        if not buffer.layout.is_channels_last:
            twin = Buffer(buffer.dtype, Layout.channels_last(buffer.layout.shape))
            twin.maker = replace(maker, results={0: twin}) if isinstance(maker, Call) else maker
            self.of[buffer], buffer.maker = twin.whole, Pieces(((buffer.layout, twin.whole),))

    def pass_on(self, buffer: Buffer) -> None:
        """Have the buffer's maker read twins, if it takes any strides, and write one where it then would."""
        maker, layout = buffer.maker, buffer.layout
        if isinstance(maker, Product):
            maker = buffer.maker = replace(maker, input=self.moved(maker.input))
        elif isinstance(maker, Call) and (is_arithmetic(buffer) or _convolves(maker)):
            maker.args = pytree.tree_map_only(View, self.moved, maker.args)
        else:
            return
        images = [
            view for view in maker.reads if view.layout.shape == layout.shape and is_elementwise(buffer)
        ]
        images = maker.reads[:1] if _convolves(maker) else images
        if layout.is_channels_last or not images or not all(view.layout.is_channels_last for view in images):
            return
        if isinstance(maker, Call) and maker.name == "clone":
            self.of[buffer] = images[0]
        else:
            self.write(buffer, maker)


def _group_norm(buffer: Buffer, like: Tensor) -> GroupNorm | None:
    """Describe the buffer's maker if it is a GroupNorm of images that the kernels can apply."""
    call = buffer.maker
    if not (isinstance(call, Call) and isinstance(call.function, nn.GroupNorm)):
        return None
    norm = GroupNorm(call.function, call.args[0])
    is_image = len(buffer.layout.shape) == 4 and buffer.layout.size and buffer.dtype == like.dtype
    return norm if is_image and kernel_norm(norm, like) else None


def _convolves(maker: Call | Product) -> bool:
    if isinstance(maker, Product):
        return isinstance(maker.layer, nn.Conv2d)
    return maker.name == "convolution" or isinstance(maker.function, nn.Conv2d)


def _as_channels_last(view: View) -> View:
    if view.layout.is_channels_last and view.layout.is_aligned:
        return view
    layout = Layout.channels_last(view.layout.shape)
    return Buffer(view.buffer.dtype, layout, Pieces(((layout, view),))).whole
