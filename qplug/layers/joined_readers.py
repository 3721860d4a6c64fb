"""Has `torch.compile` run the layers that read one input as one operator, so that it is quantized once.

The compiler could not share a quantize pass by itself: each layer holds its own copy of the smoothing, and
only the layers can tell that the copies are equal.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

_MAX_LAYERS = 4


@functools.cache
def join_readers_when_compiling() -> None:
    """Importing Inductor takes seconds, so this waits until a compiler has met a compressed layer."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    pattern = CallFunctionVarArgs(torch.ops.qplug.run_layer.default)
    register_graph_pattern(pattern, pass_dict=pass_patterns[1])(_join)


def _join(match: Any, input: Node, *_: Any) -> None:
    readers = sorted(filter(_is_linear_layer, input.users))[:_MAX_LAYERS]
    if len(readers) < 2 or match.nodes[0] not in readers:
        return
    graph = input.graph
    arguments: list[Any] = [reader.args for reader in readers]
    tensors = [tensor for _, own, *_ in arguments for tensor in own]
    counts, widths = [len(each[1]) for each in arguments], [each[2][-1] for each in arguments]
    with graph.inserting_before(readers[0]):
        joined = graph.call_function(torch.ops.qplug.run_layers.default, (input, tensors, counts, widths))
        joined.meta["val"] = [reader.meta["val"] for reader in readers]
        outputs = [graph.call_function(operator.getitem, (joined, place)) for place in range(len(readers))]
    for reader, output in zip(readers, outputs, strict=True):
        reader.replace_all_uses_with(output, propagate_meta=True)
        graph.erase_node(reader)


def _is_linear_layer(node: Any) -> bool:
    """A convolution's input has four axes. A tensor that the graph computes may not exist early enough."""
    if node.target is not torch.ops.qplug.run_layer.default:
        return False
    return len(node.args[2]) != 4 and all(tensor.op == "placeholder" for tensor in node.args[1])
