"""Follows a kernel's walk through one layout into another.

A walk is a `Layout` whose axes are the kernel's: outer, tokens, heads and pairs. Its strides say how far
each step moves within some buffer.
"""

from __future__ import annotations

from qplug_fusion.traced.graph import Layout


def follow(walk: Layout, within: Layout, target: Layout) -> Layout | None:
    """The walk that meets the same indices in `target` as this one does in `within`, of the same shape.

    `None` if it leaves `within`, or if no strides describe it.
    """
    axes = _merged_axes(within, target)
    start = _index(walk.offset - within.offset, axes)
    steps = [
        _index(stride if size > 1 else 0, axes) for size, stride in zip(walk.shape, walk.strides, strict=True)
    ]
    if start is None or None in steps:
        return None
    moves = [step for step in steps if step is not None]
    for axis, (size, _, _) in enumerate(axes):
        if (
            start[axis] + sum((count - 1) * move[axis] for count, move in zip(walk.shape, moves, strict=True))
            >= size
        ):
            return None

    def distance(index: list[int]) -> int:
        return sum(position * stride for position, (_, _, stride) in zip(index, axes, strict=True))

    return Layout(walk.shape, tuple(map(distance, moves)), target.offset + distance(start))


def _merged_axes(within: Layout, target: Layout) -> list[tuple[int, int, int]]:
    """The size and both strides of each, the widest first. Axes that run on in both become one."""
    axes = zip(within.shape, within.strides, target.strides, strict=True)
    merged: list[tuple[int, int, int]] = []
    for size, own, other in sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: -axis[1]):
        count = merged.pop()[0] if merged and merged[-1][1:] == (size * own, size * other) else 1
        merged.append((count * size, own, other))
    return merged


def _index(distance: int, axes: list[tuple[int, int, int]]) -> list[int] | None:
    if distance < 0:
        return None
    index = []
    for _, stride, _ in axes:
        position, distance = divmod(distance, stride)
        index.append(position)
    return None if distance else index
