"""Holds what makes a compressed layer a drop-in, whether it is linear or a convolution."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled, is_grad_enabled
from torch.compiler import is_compiling

from qplug.layers import operators
from qplug.layers.freed_buffers import free_buffer, freed_bytes, held_tensors
from qplug.layers.label import label_of
from qplug.layers.pickles import reduce_to_saved_form
from qplug.layers.runner_cache import ALIGNMENT, Decoding, Edits, Runner, RunnerCache, WatchedTensors
from qplug.layers.weight_view import WeightView

RUNNER_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32})


class QuantizedLayer(nn.Module):
    """This is the base that `QuantizedLinear` and `QuantizedConv2d` share."""

    bias: Tensor | None
    # Whether fusion plugins should take on the blocks around this layer, and may ask its runner to fuse.
    fusable = False
    # The buffer that is freed on a CPU while a runner's `restore` can rebuild it. There must be another.
    releasable: str | None = None
    _geometry: tuple[str, ...]

    def __init__(self, layer: nn.Linear | nn.Conv2d, tensors: Mapping[str, Tensor]) -> None:
        """`layer` gives the shape and the dtype, and may be on the meta device.

        `tensors` become contiguous, persistent buffers that keep their dtypes through `.half()` and its
        like. The bias is `tensors["bias"]` if that is there and else the layer's, and it does follow casts.
        """
        # The initializers of nn.Linear and nn.Conv2d would allocate a float weight.
        nn.Module.__init__(self)
        if "weight" in tensors or not tensors.keys() - {"bias"}:
            raise ValueError('give a compressed layer at least one tensor, and none with the name "weight"')
        for attribute in self._geometry:
            setattr(self, attribute, getattr(layer, attribute))
        self.training = layer.training
        self._weight_shape = tuple(layer.weight.shape)
        self._weight_dtype = layer.weight.dtype
        bias = tensors.get("bias", layer.bias)
        if bias is not None and (layer.bias is None or bias.shape != layer.bias.shape):
            raise ValueError(f"a bias of shape {list(bias.shape)} does not fit {layer}")
        if bias is not None and bias.is_meta and not any(tensor.is_meta for tensor in tensors.values()):
            raise ValueError('the tensor "bias" is missing')
        frozen = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", frozen)
        for name, tensor in tensors.items():
            if name != "bias":
                self.register_buffer(name, tensor.detach().contiguous())
        self._watch_tensors()

    def dequantize(self) -> Tensor:
        """Give the FP32 weight that the layer stands for, in the original's shape, with smoothing undone."""
        raise NotImplementedError(f"{type(self).__name__} must implement dequantize()")

    def build_runner(self) -> Runner:
        """Prepare to run on the device where the tensors now are. Called on first use and after a change."""
        raise NotImplementedError(f"{type(self).__name__} must implement build_runner()")

    @property
    def runner(self) -> Runner:
        """The current runner. It is a new object after the tensors have moved or changed."""
        cache = self._cache
        runner: Runner | None = cache.runner
        if runner is None or cache.is_stale():
            # What the runner makes must outlive the modes that the first call happens to be in.
            with cache.lock, torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
                if cache.is_stale():
                    built = self._new_runner()
                    if self.releasable:
                        free_buffer(self._buffers, self.releasable, built, cache)
                    cache.fill(built, self._device(), self.bias, held_tensors(self._buffers.values()))
                runner = cache.runner
        return runner

    def fused_runner(
        self, input: Tensor, others: Sequence[nn.Module] = (), **steps: Any
    ) -> Callable[..., Any] | None:
        """Ask the runner to `fuse` these steps and layers for this input's dtype. `None` means it will not.

        The answer is kept until the request, a layer's tensors or a norm's tensors change.
        """
        layers = [layer for layer in (self, *others) if isinstance(layer, QuantizedLayer) and layer.fusable]
        if len(layers) <= len(others) or not (fuse := getattr(self.runner, "fuse", None)):
            return None
        if input.device != self._cache.device:
            return None
        steps = {name: step for name, step in steps.items() if step}
        if others:
            steps["others"] = [layer.runner for layer in layers[1:]]
        request = (input.dtype, steps, _norm_identity(steps.get("norm") or steps.get("batch_norm")))
        with self._cache.lock:
            if self._cache.fusion[0] != request:
                self._cache.fusion = (request, fuse(input.dtype, **steps))
            fused: Callable[..., Any] | None = self._cache.fusion[1]
        return fused

    def reset_runner(self) -> None:
        """Forget the runner. Needed only after writing into one of the layer's buffers in place."""
        self._cache.clear()

    @property
    def qplug_implementation(self) -> str:
        """Name the runner's implementation, and add "fused" once this layer has led a fused step."""
        return self.runner.implementation + (" fused" if self._cache.fusion[1] else "")

    @property
    def qplug_extra_bytes(self) -> int:
        """The bytes of the run-time copies that the runner holds, less those of a freed buffer."""
        return getattr(self.runner, "extra_bytes", 0) - freed_bytes(self._buffers.values())

    @property
    def weight(self) -> Tensor:
        """The float weight, read-only. Its dtype, device and shape are free, and its values cost a decode."""
        shape, dtype = self._weight_shape, self._weight_dtype
        if is_compiling():
            weight: Tensor = operators.decode_weight(self._stored(), list(shape), dtype)
            return weight
        if self._device().type == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        return WeightView(shape, dtype, self._device(), lambda: self._decode(dtype))

    def forward(self, input: Tensor) -> Tensor:
        # The usual call must cost the host next to nothing, so it touches no registered tensor: each of
        # those goes through nn.Module.__getattr__, which costs as much as several of these checks.
        if is_compiling():
            return self._forward_compiled(input)
        cache = self._cache
        if (
            input.device == cache.device
            and input.dtype in RUNNER_DTYPES
            and not input.is_nested
            and self._is_laid_out(input)
            and not input.data_ptr() % ALIGNMENT
            and not cache.is_stale()
            and not _is_any_autocast_enabled()
            and not (is_grad_enabled() and (input.requires_grad or cache.bias.requires_grad))
            and (runner := cache.runner) is not None
        ):
            output: Tensor = runner(input)
            return output
        if input.is_nested:
            return map_nested(self.forward, input)
        input = _autocast(input)
        if self._needs_gradient(input):
            output = _WithGradient.apply(input, self.bias, self)  # type: ignore[no-untyped-call]
        else:
            output = self._run_checked(input)
        return output

    def _new_runner(self) -> Runner:
        decoding = self._cache.decoding
        if decoding and self._device().type == "cuda":
            return _Decoding(self, decoding)
        runner = self.build_runner()
        wasteful = decoding == "once" and getattr(runner, "decodes_on_every_call", False)
        return _Decoding(self, "once") if wasteful else runner

    def _is_laid_out(self, input: Tensor) -> bool:
        """Return whether a runner can take this shape and these strides as they are."""
        raise NotImplementedError

    def _output_shape(self, shape: Sequence[int]) -> list[int]:
        """Give the output's shape, or raise `RuntimeError`, as torch does, if the input does not fit."""
        raise NotImplementedError

    def _float_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _gradients(self, gradient: Tensor, input_shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Compute the gradients of the input and of the bias, from that of the output."""
        raise NotImplementedError

    def _is_channels_last(self, input: Tensor) -> bool:
        return False

    def _run_aligned(self, input: Tensor) -> Tensor:
        if not self._is_laid_out(input) or input.data_ptr() % ALIGNMENT:
            last = self._is_channels_last(input)
            input = input.clone(memory_format=torch.channels_last if last else torch.contiguous_format)
        return self.runner(input)

    def _run_checked(self, input: Tensor) -> Tensor:
        """Compute the output for any input that the float layer would take, without a gradient."""
        shape = self._output_shape(input.shape)
        if not input.is_floating_point():
            raise RuntimeError(f"{type(self).__name__} needs a floating-point input, but got {input.dtype}")
        if input.device != self._device():
            raise RuntimeError(f"the input is on {input.device}, but the layer is on {self._device()}")
        if input.numel() == 0 or input.is_meta:
            return input.new_empty(shape)
        with torch._C._DisableAutocast():
            if input.dtype in RUNNER_DTYPES:
                return self._run_aligned(input)
            return self._run_aligned(input.float()).to(input.dtype)

    def _forward_compiled(self, input: Tensor) -> Tensor:
        input = _autocast(input)
        shape = self._output_shape(input.shape)
        output: Tensor = operators.run_layer(
            input.detach(), self._stored(), shape, self._is_channels_last(input)
        )
        if self._needs_gradient(input):
            weight = operators.decode_weight(self._stored(), list(self._weight_shape), input.dtype)
            bias = None if self.bias is None else self.bias.to(input.dtype)
            output = operators.borrow_gradient(output, self._float_forward(input, weight, bias))
        return output

    def _slow_forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        # Only torch.jit.trace calls this. It cannot see a kernel launch, and would record an empty tensor.
        raise RuntimeError("torch.jit.trace cannot record a compressed layer; use torch.compile")

    def _needs_gradient(self, input: Tensor) -> bool:
        trains_bias = self.bias is not None and self.bias.requires_grad
        return torch.is_grad_enabled() and (input.requires_grad or trains_bias)

    def _decode(self, dtype: torch.dtype) -> Tensor:
        with torch._C._DisableAutocast():
            return self.dequantize().to(dtype)

    def _stored(self) -> list[Tensor]:
        # A compiler must not meet a buffer that may be freed, and the others name the layer as well.
        tensors = [tensor for name, tensor in self._buffers.items() if name != self.releasable]
        if self.releasable and not any(each is not None and each.is_cpu for each in tensors):
            tensors.append(self._buffers[self.releasable])
        tensors.append(self.bias)
        return [tensor.detach() for tensor in tensors if tensor is not None]

    def _device(self) -> torch.device:
        return next(tensor.device for tensor in self._buffers.values() if tensor is not None)

    def _watch_tensors(self) -> None:
        self._cache = RunnerCache()
        self.__dict__["_buffers"] = WatchedTensors(self._buffers, self._cache)
        self.__dict__["_parameters"] = WatchedTensors(self._parameters, self._cache)
        operators.live_layers.add(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `.to()`, `.half()` and their like: the buffers move, but keep their dtypes and layout."""
        buffers = {id(tensor) for tensor in self._buffers.values()}

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) not in buffers:
                return fn(tensor)
            sample = fn(tensor.new_empty(0))
            return fn(tensor).contiguous() if sample.dtype == tensor.dtype else tensor.to(sample.device)

        dtype = fn(torch.empty(0, dtype=self._weight_dtype, device=self._device())).dtype
        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        self._weight_dtype = dtype
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cache.clear()
        super()._load_from_state_dict(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> Self:
        replica: Self = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        replica._watch_tensors()
        return replica

    def __setattr__(self, name: str, value: Any) -> None:
        Edits.count += 1
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        label = label_of(self)
        # A subclass that restores its state by itself may need the whole of it.
        if label is None or type(self).__setstate__ is not QuantizedLayer.__setstate__:
            return super().__reduce_ex__(protocol)
        return reduce_to_saved_form(self, label) or super().__reduce_ex__(protocol)

    def __copy__(self) -> Self:
        # Copies would otherwise go through `__reduce_ex__`, and have the backend check every tensor.
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_cache"]
        return state | {"_buffers": dict(self._buffers), "_parameters": dict(self._parameters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._watch_tensors()


@contextmanager
def decoded_weights(module: nn.Module, decoding: Decoding) -> Iterator[None]:
    """Has the compressed layers now in `module` multiply by their decoded weights, where that is quicker.

    It is on CUDA, where calibration would spend its time compiling kernels for shapes that never come again.
    "once" holds the weights meanwhile, which also spares a runner that decodes on every call. Experts keep
    their grouped kernels, since a launch for each expert would soon cost more than compiling those.
    """
    caches = [layer._cache for layer in module.modules() if isinstance(layer, QuantizedLayer)]
    before = [cache.decoding for cache in caches]
    try:
        for cache in caches:
            cache.set_decoding(decoding)
        yield
    finally:
        for cache, earlier in zip(caches, before, strict=True):
            cache.set_decoding(earlier)


class _Decoding:
    implementation = "reference (decoded weights)"

    def __init__(self, layer: QuantizedLayer, decoding: Decoding) -> None:
        self._layer = layer
        self._decode = functools.cache(layer._decode) if decoding == "once" else layer._decode

    def __call__(self, input: Tensor) -> Tensor:
        bias = None if self._layer.bias is None else self._layer.bias.to(input.dtype)
        return self._layer._float_forward(input, self._decode(input.dtype), bias)


class _WithGradient(torch.autograd.Function):
    """Runs a layer, and gives the gradients of its decoded weight. Rounding counts as the identity."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor | None, layer: QuantizedLayer) -> Tensor:
        ctx.layer, ctx.input_shape = layer, input.shape
        # Detached, because torch forbids in-place changes to a view that a custom function returns.
        return layer._run_checked(input).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        of_input, of_bias = ctx.layer._gradients(gradient, ctx.input_shape)
        return of_input, of_bias if ctx.needs_input_grad[1] else None, None


def map_nested(forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Run `forward` on each part of a nested tensor, as `nn.TransformerEncoder` makes of a batch."""
    return torch.nested.as_nested_tensor([forward(part) for part in input.unbind()], layout=input.layout)


def _norm_identity(norm: nn.Module | None) -> list[object]:
    if norm is None:
        return []
    # A fused runner holds these tensors' storage, or values that it has computed from them.
    tensors = [each for each in (*norm._parameters.values(), *norm._buffers.values()) if each is not None]
    versions = (tensor._version for tensor in tensors if not tensor.is_inference())
    return [getattr(norm, "eps", None), *map(Tensor.data_ptr, tensors), *versions]


def _autocast(input: Tensor) -> Tensor:
    """Cast the input to the dtype that autocast would give it on its way into a float layer."""
    kind = input.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and input.dtype in RUNNER_DTYPES:
        return input.to(torch.get_autocast_dtype(kind))
    return input
