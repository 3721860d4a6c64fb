"""`qplug.graphed(model).generate`: takes a plugin's decoder, the model's own step, or transformers' loop."""

from __future__ import annotations

import functools
import gc
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from qplug.errors import QplugError
from qplug.graphs.decode_loop import decode, unsupported_argument
from qplug.graphs.decoder import Decoder
from qplug.graphs.model_state import ModelState
from qplug.graphs.shallow_twin import shallow_twin
from qplug.layers.interception import is_intercepted
from qplug.layers.mixin import Mixin
from qplug.measure.capture import CaptureError, capture_step
from qplug.records import Skip
from qplug.registry import FUSIONS, load_plugin, plugin_names

DECODE_LOOP = "qplug's decode loop"
REPLAYED_STEPS = "qplug's loop with replayed steps of the model's own"
EAGER_LOOP = "transformers' eager loop"


class GenerationMemoryError(QplugError, torch.OutOfMemoryError):
    """`generate` has run out of GPU memory. Code that catches torch's own error catches this one too."""


class _ExpertsChangedError(Exception):
    """A call must start again with new decoders. No token has been chosen yet."""


class GraphedGenerate:
    """Stands in a model's `generate`.

    implementation: the loop that the last call ran.
    reason: why that was not the decode loop, or `None`.
    """

    def __init__(self, model: nn.Module, own: dict[str, Any]) -> None:
        """`own` has what the model itself held in the attributes that `qplug.graphed` has taken over."""
        self.model, self.own = model, own
        self.implementation: str | None = None
        self.reason: str | None = None
        # By implementation. Each is built when a call first gets as far down as that.
        self._built: dict[str, Decoder | Skip] = {}
        self._state: ModelState | None = None
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphedGenerate, (self.model, self.own)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._eager_handle().generate)

    def release(self) -> None:
        """Free the cache and the graph."""
        self._built, self._state = {}, None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self.implementation, self.reason = EAGER_LOOP, "only greedy and sampled decoding are replayed"
            output = self._generate(args, kwargs)
            if self.reason is not None and self.reason not in self._warned:
                self._warned.add(self.reason)
                warnings.warn(f"qplug.graphed used {self.implementation}: {self.reason}", stacklevel=2)
            return output

    def _generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._eager_handle().generate(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            # The error's frames hold the cache, so it must be gone before another is raised.
            cause = ". ".join(str(error).split(". ")[:2])
        self.release()
        gc.collect()
        torch.cuda.empty_cache()
        raise GenerationMemoryError(
            f"generate() does not fit in the GPU's memory, and has freed its cache; give it fewer sequences, "
            f"a shorter prompt or a smaller max_new_tokens ({cause})"
        )

    def _eager_handle(self) -> Any:
        """Give a twin of the model whose greedy and sampled decoding is sent to `_sample`.

        transformers then prepares every argument as it always does. Its `custom_generate` would drop some.
        """
        outer = shallow_twin(self.model)
        for name in ("forward", "generate", "_apply"):
            vars(outer).pop(name, None)
        vars(outer).update(self.own)
        # peft's wrapper hands the call on to the model within it.
        inner = outer.get_base_model() if hasattr(type(outer), "get_base_model") else outer
        if not hasattr(type(inner), "_sample") or "generate" in {**vars(outer), **vars(inner)}:
            self.reason = f"{type(inner).__name__} has a generate() of its own"
        handle = shallow_twin(inner, _qplug_sample=functools.partial(self._sample, inner))
        _Redirected.mix_into(handle)
        return _replacing(outer, inner, handle)

    def _sample(self, model: Any, handle: Any, tokens: Tensor, **arguments: Any) -> Any:
        """`model` has its own class and `forward`, and `handle` is its twin that `generate` works on."""
        reasons: list[str] = []
        with torch.cuda.device_of(tokens):
            with torch.inference_mode(False), torch.no_grad():
                try:
                    output = self._decode(model, handle, tokens, arguments, reasons)
                except _ExpertsChangedError as error:
                    # Its frames hold the old cache.
                    error.__traceback__ = None
                    self.release()
                    output = self._decode(model, handle, tokens, arguments, reasons := [])
            self.reason = "; ".join(dict.fromkeys(reasons)) or None
            if output is None:
                output = type(model)._sample(handle, tokens, **arguments)
        # A first call builds runners and stacks experts, which must not count as changes.
        if self._built and self._state is None:
            self._state = ModelState(self.model, getattr(self._built.get(REPLAYED_STEPS), "model_places", ()))
        return output

    def _decode(
        self, model: Any, handle: Any, tokens: Tensor, arguments: dict[str, Any], reasons: list[str]
    ) -> Any:
        """Give the output of the first decoder that serves the call, or `None`. Note why others did not."""
        loop = ("logits_processor", "stopping_criteria", "generation_config", "streamer", "tokenizer")
        given = {name: value for name, value in arguments.items() if name not in loop}
        if reason := _unsupported_mode(handle, tokens):
            reasons.append(reason)
            return None
        confirm = functools.cache(self._confirm_experts)
        for implementation, decoder in self._decoders(model):
            if implementation == REPLAYED_STEPS:
                # Here the model itself reads the prompt, and a new hook must not see it twice.
                confirm()
            reason = (
                decoder.reason
                if isinstance(decoder, Skip)
                else unsupported_argument(arguments["generation_config"], given, handle, decoder)
                or _beyond_limit(decoder, given, tokens, arguments["stopping_criteria"].max_length)
            )
            if isinstance(decoder, Skip) or reason:
                reasons.append(str(reason))
                continue
            try:
                output = decode(decoder, handle, tokens, confirm=confirm, **arguments)
            except CaptureError as error:
                # The first capture comes before the first token, and later ones repeat it.
                self._built[implementation] = Skip(str(error))
                reasons.append(str(error))
                continue
            if cause := getattr(decoder, "unfused_because", None):
                reasons.append(f"its steps are not fused, as {cause}")
            self.implementation = implementation
            return output
        return None

    def _confirm_experts(self) -> None:
        if self._state is not None and not self._state.experts.holds():
            raise _ExpertsChangedError

    def _decoders(self, model: Any) -> Iterator[tuple[str, Decoder | Skip]]:
        if self._state is None or not (self._state.same_memory() and self._state.holds()):
            self.release()
        for implementation, build in ((DECODE_LOOP, _build_decoder), (REPLAYED_STEPS, _build_own_steps)):
            if implementation not in self._built:
                self._built[implementation] = build(model)
            yield implementation, self._built[implementation]


def _replacing(module: Any, old: nn.Module, new: nn.Module) -> Any:
    """Give a twin of the module that has `new` in the place of `old`."""
    if module is old or module is None:
        return new if module is old else None
    children = {name: _replacing(child, old, new) for name, child in module._modules.items()}
    return shallow_twin(module, _modules=children)


class _Redirected(Mixin):
    """transformers looks its decoding method up on the model's class, so an attribute would not do."""

    def _sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._qplug_sample(self, *args, **kwargs)


def _unsupported_mode(model: Any, tokens: Tensor) -> str | None:
    if is_intercepted(model):
        return "the model has a hook or a patched forward, as under offloading"
    if "prepare_inputs_for_generation" in vars(model):
        return "the model's inputs are prepared by a patch, as under prompt tuning"
    if tokens.device != model.device:
        return "the tokens are not on the model's device"
    return "autocast is on" if torch.is_autocast_enabled(tokens.device.type) else None


def _beyond_limit(decoder: Decoder, given: dict[str, Any], tokens: Tensor, max_length: int) -> str | None:
    limit, embeddings = getattr(decoder, "fixed_frequencies", None), given.get("inputs_embeds")
    length = max_length + (0 if embeddings is None else embeddings.shape[1] - tokens.shape[1])
    return f"its rotary frequencies change after {limit} tokens" if limit and length > limit else None


def _build_own_steps(model: nn.Module) -> Decoder | Skip:
    # That package imports transformers, which a model without `generate` does not need.
    from qplug.graphs.own_step.decoder import own_step_decoder

    # Its `copy_cache` replaces `keys_and_values`.
    return cast("Decoder | Skip", own_step_decoder(model, capture_step))


def _build_decoder(model: nn.Module) -> Decoder | Skip:
    for name in plugin_names(FUSIONS):
        decoder: Decoder | Skip | None = load_plugin(FUSIONS, name).hook.qplug_build_decoder(
            model=model, capture=_capture_for(model)
        )
        if decoder is not None:
            return decoder
    return Skip(f"no fusion plugin knows {type(model).__name__}")


def _capture_for(model: Any) -> Callable[[Callable[[], Tensor]], Callable[[], Tensor]]:
    """Off the GPU there is no graph to record, and each step runs as it is."""
    return capture_step if model.device.type == "cuda" else lambda step: step
