"""`qplug.graphed(model).generate`: chooses between the decode loop and transformers' own."""

from __future__ import annotations

import gc
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qplug.errors import QplugError, one_line
from qplug.graphs.decode_loop import cache_name, decode, unsupported_argument
from qplug.graphs.decoder import Decoder
from qplug.graphs.model_state import ModelState
from qplug.graphs.static_steps import ReplayedSteps, static_cache
from qplug.layers.interception import is_intercepted
from qplug.layers.mixin import Mixin
from qplug.measure.capture import CaptureError, on_side_stream, record
from qplug.records import Skip
from qplug.registry import FUSIONS, load_plugin, plugin_names

DECODE_LOOP = "qplug's decode loop"
_REPLAYED, _EAGER = "transformers' loop with replayed steps", "transformers' eager loop"


class GenerationMemoryError(QplugError, torch.OutOfMemoryError):
    """`generate` has run out of GPU memory. Code that catches torch's own error catches this one too."""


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
        self._built: Decoder | Skip | None = None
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
        self._built = self._state = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self.implementation, self.reason = _EAGER, "only greedy and sampled decoding are replayed"
            output = self._generate(args, kwargs)
            if self.reason is not None and self.reason not in self._warned:
                self._warned.add(self.reason)
                warnings.warn(f"qplug.graphed used {self.implementation}: {self.reason}", stacklevel=2)
            return output

    def _generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            output = self._eager_handle().generate(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            # The error's frames hold the cache, so it must be gone before another is raised.
            cause = ". ".join(str(error).split(". ")[:2])
        else:
            # A first call builds runners and stacks experts, which must not count as changes.
            if self._built is not None and self._state is None:
                self._state = ModelState(self.model)
            return output
        self.release()
        gc.collect()
        torch.cuda.empty_cache()
        raise GenerationMemoryError(
            f"generate() does not fit in the GPU's memory, and has freed its cache; give it fewer sequences, "
            f"a shorter prompt or a smaller max_new_tokens ({cause})"
        )

    def _plain_model(self) -> Any:
        """Give a twin of the model whose `forward` and `generate` are its own."""
        plain: Any = object.__new__(type(self.model))
        taken = ("forward", "generate", "_apply")
        vars(plain).update({name: value for name, value in vars(self.model).items() if name not in taken})
        vars(plain).update(self.own)
        return plain

    def _eager_handle(self) -> Any:
        """Give a twin of the model whose greedy and sampled decoding is sent to `_sample`.

        transformers then prepares every argument as it always does. Its `custom_generate` would drop some.
        """
        kind: type = type(self.model)
        if not hasattr(kind, "_sample") or "generate" in self.own:
            self.reason = f"{kind.__name__} has a generate() of its own, as under an adapter"
        handle = self._plain_model()
        vars(handle).update(_qplug_sample=self._sample)
        _Redirected.mix_into(handle)
        return handle

    def _sample(self, handle: Any, tokens: Tensor, **arguments: Any) -> Any:
        config = arguments["generation_config"]
        loop = ("logits_processor", "stopping_criteria", "generation_config", "streamer", "tokenizer")
        given = {name: value for name, value in arguments.items() if name not in loop}
        reason = unsupported_argument(config, given) or _unsupported_mode(handle, tokens)
        decoder = Skip(reason) if reason else self._decoder()
        if not isinstance(decoder, Skip):
            with torch.inference_mode(False), torch.no_grad(), torch.cuda.device_of(tokens):
                try:
                    output = decode(decoder, self.model, tokens, **arguments)
                except CaptureError as error:
                    # The first capture comes before the first token, and later ones repeat it.
                    self._built = decoder = Skip(str(error))
                else:
                    self.implementation, self.reason = DECODE_LOOP, None
                    return output

        self.reason, steps = decoder.reason, ReplayedSteps(handle)
        if (cache := static_cache(handle, tokens, config, given)) is not None:
            arguments[cache_name()] = cache
            vars(handle).update(
                _valid_auto_compile_criteria=lambda *_: True, get_compiled_call=lambda _: steps
            )
        with torch.cuda.device_of(tokens):
            output = type(self.model)._sample(handle, tokens, **arguments)  # type: ignore[attr-defined]
        self.implementation = _REPLAYED if steps.replays else _EAGER
        return output

    def _decoder(self) -> Decoder | Skip:
        if self._state is None or not (self._state.same_memory() and self._state.holds()):
            self.release()
        if self._built is None:
            with torch.inference_mode(False), torch.no_grad():
                self._built = _build_decoder(self._plain_model())
        return self._built


class _Redirected(Mixin):
    """transformers looks its decoding method up on the model's class, so an attribute would not do."""

    def _sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._qplug_sample(self, *args, **kwargs)


def _unsupported_mode(model: Any, tokens: Tensor) -> str | None:
    if is_intercepted(model):
        return "the model has a hook or a patched forward, as under offloading"
    if tokens.device != model.device:
        return "the tokens are not on the model's device"
    return "autocast is on" if torch.is_autocast_enabled(tokens.device.type) else None


def _build_decoder(model: nn.Module) -> Decoder | Skip:
    for name in plugin_names(FUSIONS):
        decoder: Decoder | Skip | None = load_plugin(FUSIONS, name).hook.qplug_build_decoder(
            model=model, capture=_capture
        )
        if decoder is not None:
            return decoder
    return Skip(f"no fusion plugin knows {type(model).__name__}")


def _capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    with on_side_stream():
        # Kernels are compiled and workspaces set up on the first call, which must not be recorded.
        step()
        try:
            graph, output = record([step])
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(f"a step cannot be captured in a CUDA graph: {one_line(error)}") from error

    def replay() -> Tensor:
        graph.replay()
        logits: Tensor = output
        return logits

    return replay
