"""Checks that a layer behaves as a module should: in its parents, in moves and copies, and under autograd."""

from __future__ import annotations

import copy
import io
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from qplug.compress.quantize import quantize
from qplug.testing.harness import FEATURES, Harness, linear, measure_map, require

_THREADS = 4


def readable_weight(harness: Harness) -> None:
    for case in harness.cases():
        weight = getattr(case.layer, "weight", None)
        # The core keeps a layer that has no such weight away from the parents known to read it.
        if isinstance(weight, Tensor) and weight.is_floating_point() and weight.element_size() > 1:
            require(weight.device == case.sample.device, f".weight is on {weight.device}")
            case.original[0].get_parameter("weight").copy_(weight)
            matrix, _ = measure_map(case.original, case.sample)
            error = (matrix - case.matrix).norm()
            require(error <= harness.tolerance * matrix.norm(), ".weight is not the weight that is applied")


def attention_parent(harness: Harness) -> None:
    model = nn.TransformerEncoderLayer(FEATURES, 4, FEATURES, batch_first=True)
    input = torch.randn(8, 40, FEATURES).to(harness.device)
    _, twin = harness.quantize_with_twin(model, [input])
    harness.expect_close(model(input), twin(input), "nn.TransformerEncoderLayer")


class _Doubled(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return 2 * super().forward(input)


def ties_and_hooks(harness: Harness) -> None:
    shared, tied, other, hooked = (linear(FEATURES, FEATURES) for _ in range(4))
    other.weight = tied.weight
    hooked.register_forward_hook(lambda module, input, output: -output)
    model = nn.Sequential(shared, tied, shared, other, _Doubled(FEATURES, FEATURES), hooked)
    model.to(harness.device).eval()
    input = torch.randn(300, FEATURES).to(harness.device)
    summary = harness.quantize(model, [input])
    require(summary.quantized == ["0", "5"], f"the layers {summary.quantized} were converted, not 0 and 5")
    require(model[0] is model[2], "a layer used in two places became two")
    require(model[1].weight is model[3].weight, "tied weights came apart")
    require(torch.equal(model[5](input), -model[5].forward(input)), "a forward hook was dropped")


def moves(harness: Harness) -> None:
    for case in harness.cases():
        input = case.random(6)
        before = case.model(input)
        case.expect(input.cpu(), "after a move to the CPU", case.model.to("cpu"))
        require(torch.equal(case.model.to(harness.device)(input), before), "a move and back changed it")
        for dtype in (torch.float16, torch.bfloat16):
            case.expect(input.to(dtype), f"after .to({dtype})", copy.deepcopy(case.model).to(dtype))
        case.expect(input, "channels last", case.model.to(memory_format=torch.channels_last))  # type: ignore[call-overload]


def copies(harness: Harness) -> None:
    for case in harness.cases():
        input = case.random(6)
        before = case.model(input)
        twins = {"deepcopy": copy.deepcopy(case.model), "pickling": pickle.loads(pickle.dumps(case.model))}
        # A copy that still leans on the original shows once that is gone.
        for tensor in case.model.state_dict().values():
            tensor.zero_()
        for what, twin in twins.items():
            require(torch.equal(twin(input), before), f"{what} changed the output")


def state_dict(harness: Harness) -> None:
    for case in harness.cases():
        # The negated layer has other values, but tensors of the same sizes even where those depend on data.
        negated = copy.deepcopy(case.original[0])
        assert isinstance(negated, nn.Linear | nn.Conv2d)
        for parameter in negated.parameters():
            parameter.mul_(-2)
        other = harness.case(negated)
        state = case.model.state_dict()
        if {name: tensor.shape for name, tensor in other.model.state_dict().items()} != {
            name: tensor.shape for name, tensor in state.items()
        }:
            other.model = copy.deepcopy(case.model)
        other.model.load_state_dict(state)
        input = case.random(6)
        require(torch.equal(other.model(input), case.model(input)), "load_state_dict left old values in use")


def cpu_offload(harness: Harness) -> None:
    import accelerate

    for offload_buffers in (False, True):
        for case in harness.cases():
            accelerate.cpu_offload(case.model, harness.device, offload_buffers=offload_buffers)
            for call in ("first", "second"):
                case.expect(case.random(6), f"the {call} call with offload_buffers={offload_buffers}")


def quantizing_twice(harness: Harness) -> None:
    for case in harness.cases():
        layer = case.layer
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the model is already quantized")
            summary = quantize(case.model, harness.variant)
        require(not summary.quantized and case.layer is layer, "a second pass changed the model")


def backward(harness: Harness) -> None:
    for case in harness.cases():
        input = case.random(6).requires_grad_()
        with torch.enable_grad():
            try:
                output = case.model(input)
                upstream = torch.randn(output.shape).to(output)
                # The second term keeps the graph alive, as a residual connection would.
                ((output * upstream).sum() + 0 * input.sum()).backward()
            except RuntimeError:
                continue
        expected = upstream.flatten(1) @ case.matrix.T
        assert input.grad is not None
        error = (input.grad.flatten(1) - expected).norm()
        require(error <= harness.tolerance * expected.norm(), "the input's gradient is wrong or was cut")


def first_call_in_threads(harness: Harness) -> None:
    start = threading.Barrier(_THREADS)

    @torch.no_grad()
    def call(model: nn.Module, input: Tensor) -> Tensor:
        start.wait()
        output: Tensor = model(input)
        return output

    for case in harness.cases():
        inputs = [case.random(6) for _ in range(_THREADS)]
        unused = copy.deepcopy(case.original)
        harness.quantize(unused, [case.random(300)])
        with ThreadPoolExecutor(_THREADS) as pool:
            outputs = list(pool.map(call, [unused] * _THREADS, inputs))
        for input, output in zip(inputs, outputs, strict=True):
            harness.expect_close(output, unused(input), "a first call beside other threads'")


def torch_export(harness: Harness) -> None:
    """An export may be refused, but a program that is made must stand on its own."""
    for case in harness.cases():
        input, file = case.random(6), io.BytesIO()
        try:
            program = torch.export.export(case.model, (input,))
        except Exception:
            case.expect(input, "after a refused export")
            continue
        torch.export.save(program, file)
        file.seek(0)
        case.expect(input, "an exported program, saved and loaded", torch.export.load(file).module())


CHECKS = (
    readable_weight,
    attention_parent,
    ties_and_hooks,
    moves,
    copies,
    state_dict,
    cpu_offload,
    quantizing_twice,
    backward,
    first_call_in_threads,
    torch_export,
)
