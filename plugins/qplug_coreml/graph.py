"""Captures a call with torch.export, and reduces the graph to operations that coremltools can convert."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
from torch import fx
from torch._decomp import get_decompositions
from torch.export import ExportedProgram

import qplug
from qplug_coreml.call import FlatCall
from qplug_coreml.precision import half_copy, keep_in_fp32, norm_nodes, upcast_nodes

_WRONGLY_CONVERTED = {
    # coremltools multiplies its epsilon by the square of each row's peak, and divides a row of zeros by zero.
    torch.ops.aten.rms_norm.default,
    # It ignores the running statistics of the first, and expects some in the second, which has none.
    torch.ops.aten.instance_norm.default,
    torch.ops.aten._native_batch_norm_legit.no_stats,
}


@dataclass(frozen=True)
class Capture:
    """`parameters` names those that can be swapped: no other constant was computed from their old values."""

    program: ExportedProgram
    parameters: list[str]
    warnings: list[str]

    @property
    def output_names(self) -> list[str]:
        return list(self.program.call_spec.out_spec.context)


def capture(call: FlatCall) -> Capture:
    with torch.no_grad():
        program = _trace(call)
        constants = _evaluate_constants(program)
        wide, warnings = _fp32_nodes(call, program.graph)
    keep_in_fp32(wide)
    reads_old_values = wide | constants.keys()
    targets = program.graph_signature.inputs_to_parameters
    parameters = [
        targets[node.name]
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in targets and (len(node.users) == 1 or reads_old_values.isdisjoint(node.users))
    ]
    _fold(program.graph_module, constants)
    if lacking := _lacking_operations(program):
        names = ", ".join(sorted(str(operation) for operation in lacking))
        raise qplug.QplugError(f"Core ML has no operation for {names}; rewrite that part of the model")
    return Capture(program, parameters, warnings)


def _trace(call: FlatCall) -> ExportedProgram:
    program = _decompose(torch.export.export(call, tuple(call.inputs.values())))
    _drop_bookkeeping(program.graph)
    return program


def _fp32_nodes(call: FlatCall, graph: fx.Graph) -> tuple[set[fx.Node], list[str]]:
    """The nodes that are to stay in FP32, and a warning if some may be missing."""
    try:
        half_graph = _trace(half_copy(call)).graph
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        return norm_nodes(graph), [
            f"the model fails in FP16 ({cause}), so the package keeps only its norms in FP32; "
            "make it run after .half() to keep its own casts too"
        ]
    return norm_nodes(graph) | upcast_nodes(graph, half_graph), []


def _lacking_operations(program: ExportedProgram) -> set[Any]:
    operations: set[Any] = {node.target for node in program.graph.nodes if node.op == "call_function"}
    unknown = {operation for operation in operations if not _TORCH_OPS_REGISTRY.get_func(_kind(operation))}
    return unknown | (operations & _WRONGLY_CONVERTED)


def _kind(operation: Any) -> str:
    return str(operation.name() if isinstance(operation, torch._ops.OpOverload) else operation.__name__)


def _decompose(program: ExportedProgram) -> ExportedProgram:
    """Break up only what Core ML lacks: whole linear layers and attention are what it runs fastest."""
    known = {**get_decompositions(list(_WRONGLY_CONVERTED)), **torch.export.default_decompositions()}
    known[torch.ops.aten.var_mean.correction] = _var_mean
    table: dict[Any, Any] = {}
    while True:
        table |= {operation: known[operation] for operation in _lacking_operations(program) & known.keys()}
        # Even with an empty table this is needed, to remove in-place operations.
        program = program.run_decompositions(dict(table))
        if _lacking_operations(program) & known.keys() <= table.keys():
            return program


def _var_mean(
    x: torch.Tensor, dim: list[int] | None = None, *, correction: int = 1, keepdim: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """torch's own decomposition leads to operations that Core ML lacks too."""
    return x.var(dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


def _drop_bookkeeping(graph: fx.Graph) -> None:
    """Assertions and aliases compute nothing, and coremltools does not know all of them."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.alias.default):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    for node in list(graph.nodes):
        if node.op == "call_function" and _kind(node.target).startswith("aten::_assert"):
            graph.erase_node(node)


def _evaluate_constants(program: ExportedProgram) -> dict[fx.Node, Any]:
    """The value of each node that depends on no input, such as a mask or a resized position embedding."""
    signature = program.graph_signature
    stored = {**program.state_dict, **program.constants}
    for mutated in signature.buffers_to_mutate.values():
        del stored[mutated]
    targets = {spec.arg.name: spec.target for spec in signature.input_specs}
    values: dict[fx.Node, Any] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder" and targets[node.name] in stored:
            values[node] = stored[targets[node.name]]
        elif _is_foldable(node) and all(source in values for source in node.all_input_nodes):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
    return values


def _is_foldable(node: fx.Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    # The program's signature knows an output by its node's name, so that node has to stay.
    is_output = any(user.op == "output" for user in node.users)
    return node.op == "call_function" and not is_random and not is_output


def _fold(module: fx.GraphModule, constants: dict[fx.Node, Any]) -> None:
    """Replace computed constants by their values, so that it does not matter whether Core ML could."""
    for node, value in reversed(constants.items()):
        if node.op == "placeholder":
            continue
        if node.users and torch.is_tensor(value):
            # coremltools looks a constant up by its node's name, so the attribute must bear the same.
            name = f"folded_{node.name}"
            module.register_buffer(name, value.contiguous())
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.get_attr(name), propagate_meta=True)
        if not node.users:
            module.graph.erase_node(node)
