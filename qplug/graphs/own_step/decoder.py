"""The `Decoder` that reads the prompt with the model as it is, and replays the model's own step."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from qplug.errors import one_line
from qplug.graphs.capacity import first_capacity, next_capacity
from qplug.graphs.decoder import Capture
from qplug.graphs.own_step.cache import FixedCache, branch
from qplug.graphs.own_step.carried import Attribute, Place, places_of, tensor_attributes
from qplug.graphs.own_step.trial import TRIAL_STEPS, compare_steps
from qplug.graphs.own_step.twin import StepFunctions, frequency_limit, step_twin, twin_of
from qplug.graphs.own_tensors import OwnTensors
from qplug.graphs.prompt import cache_names, filled_cache, prompt_cache
from qplug.layers.experts import NOT_CAPTURED, uncapturable_experts
from qplug.layers.interception import has_active_dropout, is_intercepted
from qplug.measure.capture import CaptureError
from qplug.records import Skip

# Attention reads the empty slots too, so a call does not take over a cache with more of them than this.
_MAX_SPARE_ROOM = 2048


def own_step_decoder(model: Any, capture: Capture) -> OwnStepDecoder | Skip:
    reason = _wrong_place(model) or next(_obstacles(model), None)
    return Skip(reason) if reason else OwnStepDecoder(model, capture)


def _obstacles(model: Any) -> Iterator[str]:
    if uncapturable_experts(model):
        yield NOT_CAPTURED
    if model.config.is_encoder_decoder:
        yield "it has an encoder"
    parameters = inspect.signature(model.forward).parameters
    if not parameters.keys() & cache_names():
        yield "it takes no cache that the loop knows"
    if (kind := model.config.get_text_config(decoder=True)._attn_implementation) not in ("sdpa", "eager"):
        yield f'its attention is {kind}; load it with attn_implementation="sdpa"'
    for name, module in model.named_modules():
        if is_intercepted(module):
            yield f"{name} has a hook or a patched forward"
        if has_active_dropout(module):
            yield "dropout is on; call model.eval()"


def _wrong_place(model: Any) -> str | None:
    return None if model.device.type == "cuda" else "the model is not on an NVIDIA GPU"


class OwnStepDecoder:
    """A `qplug.Decoder` that keeps its last cache and graph. Any `CaptureError` precedes the first token.

    unfused_because: why the quick form of the step was given up for the plain one, or `None`.
    fixed_frequencies: the length beyond which the model changes its rotary frequencies, or `None`.
    """

    _cache: FixedCache
    _inputs: dict[str, Any]
    _slot: Tensor

    def __init__(self, model: Any, capture: Capture) -> None:
        self.unfused_because: str | None = None
        self.fixed_frequencies = frequency_limit(model)
        self._model, self._capture = model, capture
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = next(name for name in cache_names() if name in self._parameters)
        learned = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        self._known_positions: int = self.fixed_frequencies or learned or sys.maxsize
        self._twin: Any = None
        self._replay: Callable[[], Tensor] | None = None
        # The batch size for which the twin has passed a whole trial.
        self._tried_size: int | None = None
        # Those in which the model's modules keep state, once a step has shown them.
        self._attributes: list[Attribute] | None = None

    @property
    def is_recurrent(self) -> bool:
        return bool(self._cache.states)

    @property
    def model_places(self) -> list[Place]:
        """Where the model's own modules keep state, which each prompt sets anew."""
        return places_of(self._model, self._attributes or ())

    def prefill(self, tokens: Tensor, padding: Tensor, positions: Tensor, max_length: int) -> Tensor:
        # If the step fails its first trial, transformers' loop reads the prompt again.
        before = OwnTensors(self._model, parameters=False) if self._tried_size is None else None
        try:
            with _as_capture_error():
                cache = prompt_cache(self._model)
                output = self._model(
                    **self._own_inputs(cache, tokens, padding, positions, is_first_iteration=True)
                )
            self.resume(filled_cache(cache, output), tokens, padding, positions, max_length)
        except CaptureError:
            if before is not None:
                before.restore()
            raise
        logits: Tensor = output.logits[:, -1]
        return logits

    def resume(self, cache: Any, tokens: Tensor, padding: Tensor, positions: Tensor, max_length: int) -> None:
        size, length = tokens.shape
        self._padding, self._max_length = padding, max_length
        self._first_position = positions[:, -1:] + 1 - length
        capacity = first_capacity(length, max(max_length, length + TRIAL_STEPS))
        is_kept = self._replay is not None and self._tried_size == size
        if not (is_kept and 0 <= self._cache.capacity - capacity <= _MAX_SPARE_ROOM):
            try:
                self._prepare(cache, tokens, positions, capacity)
            except CaptureError as error:
                if self.unfused_because is not None:
                    raise
                self.unfused_because, self._twin, self._tried_size = str(error), None, None
            if self._twin is None:
                self._prepare(cache, tokens, positions, capacity)
        self._cache.load(cache, self.model_places, length)
        self._set_mask()

    def step(self, tokens: Tensor) -> Tensor:
        slot = tokens.shape[1] - 1
        if slot == self._cache.capacity and self._cache.has_attention:
            self._replay = None
            self._cache.grow(next_capacity(slot, self._max_length))
            self._new_mask()
            self._set_inputs(tokens)
            self._record()
        self._set_inputs(tokens)
        assert self._replay is not None
        return self._replay()

    def copy_cache(self, length: int) -> Any:
        """Give the cache with which the model can go on after the first tokens."""
        return self._cache.copy(prompt_cache(self._model), self.model_places, length)

    def _prepare(self, cache: Any, tokens: Tensor, positions: Tensor, capacity: int) -> None:
        """Make the cache, and try and record the step on it."""
        size, length = tokens.shape
        is_quick = self.unfused_because is None
        # The old ones are freed first.
        self._replay = None
        vars(self).pop("_cache", None)
        with _as_capture_error():
            has_steps = self._max_length - length > 1
            if self._twin is None:
                self._twin = step_twin(self._model, cache, is_quick)
            if self._attributes is None and has_steps:
                self._attributes = self._find_attributes(cache, tokens, positions)
            kept = places_of(self._twin, self._attributes or ())
            for (table, name), (own, _) in zip(kept, self.model_places, strict=True):
                table[name] = own[name]
            self._slot = tokens.new_zeros(1)
            self._cache = FixedCache(cache, self._slot, capacity, is_quick, kept)
            self._inputs = {name: tokens.new_zeros(size, 1) for name in ("input_ids", "position_ids")}
            self._new_mask()
            if not has_steps:
                return
            # A trial must not pass the end of a table of positions, unless the call does.
            count = min(TRIAL_STEPS, max(self._max_length - 1, self._known_positions) - length)
            self._cache.load(cache, self.model_places, length)
            tokens = torch.cat([tokens, tokens[:, torch.arange(-count, 0) % length]], 1)
            # Unless transformers vouches for a model over a static cache, its code may go by the capacity.
            if self._tried_size != size or not self._model._can_compile_fullgraph:
                self._try(branch(cache), tokens, positions, count)
                self._tried_size = size if count == TRIAL_STEPS else None
            self._set_inputs(tokens[:, : length + 1])
            self._record()

    def _find_attributes(self, cache: Any, tokens: Tensor, positions: Tensor) -> list[Attribute]:
        """Run a step of the model's own, and list the attributes to which it gives a new tensor."""
        reference, own = twin_of(self._model), OwnTensors(self._model, parameters=False)
        before = tensor_attributes(reference)
        self._own_step(reference, branch(cache), torch.cat([tokens, tokens[:, -1:]], 1), positions)
        if own.updated():
            own.restore()
            raise CaptureError("its step writes into a tensor of the model, which a trial would do too")
        after = tensor_attributes(reference)
        return [attribute for attribute, tensor in before.items() if after.get(attribute) is not tensor]

    def _own_step(self, reference: Any, cache: Any, tokens: Tensor, positions: Tensor) -> None:
        """Run the last token through a twin of the model, as `generate` does after these positions."""
        later = self._first_position + torch.arange(positions.shape[1], tokens.shape[1], device=tokens.device)
        positions = torch.cat([positions, later], 1)
        inputs = self._own_inputs(cache, tokens, self._padding, positions, next_sequence_length=1)
        given = inputs.get("position_ids")
        if given is not None and not (given == later[:, -1:]).all():
            raise CaptureError("it numbers its positions in a way of its own")
        reference(**inputs)

    def _try(self, cache: Any, tokens: Tensor, positions: Tensor, count: int) -> None:
        """Run the last `count` tokens through the model and through the twin."""
        reference, length = twin_of(self._model), positions.shape[1]

        def own_step(number: int) -> None:
            self._own_step(reference, cache, tokens[:, : length + number + 1], positions)

        def twin_step(number: int) -> None:
            self._set_inputs(tokens[:, : length + number + 1])
            self._logits()

        compare_steps(reference, own_step, self._twin, twin_step, count)

    def _record(self) -> None:
        """Recording runs the step, which must not count for a recurrent layer."""
        with self._cache.keeping_states():
            self._replay = self._capture(self._logits)

    def _logits(self) -> Tensor:
        inputs = {**self._inputs, self._cache_name: self._cache.argument, "logits_to_keep": 1}
        self._cache.begin_step()
        with StepFunctions(self.unfused_because is None, self._slot, self._cache.capacity):
            logits: Tensor = self._twin(**self._accepted(inputs), use_cache=True, return_dict=True).logits
        self._cache.carried.end_step()
        return logits[:, -1]

    def _set_inputs(self, tokens: Tensor) -> None:
        self._slot.fill_(tokens.shape[1] - 1)
        self._inputs["input_ids"].copy_(tokens[:, -1:])
        torch.add(self._first_position, self._slot, out=self._inputs["position_ids"])

    def _new_mask(self) -> None:
        if self._cache.has_attention:
            self._inputs["attention_mask"] = _mask(self._padding, self._cache.capacity)

    def _set_mask(self) -> None:
        if self._cache.has_attention:
            self._inputs["attention_mask"].copy_(_mask(self._padding, self._cache.capacity))

    def _own_inputs(
        self, cache: Any, tokens: Tensor, padding: Tensor, positions: Tensor, **stage: Any
    ) -> dict[str, Any]:
        """Give the arguments with which `generate` would call the model."""
        given = {"attention_mask": _mask(padding, tokens.shape[1]), "position_ids": positions}
        given = self._accepted(given | {"logits_to_keep": 1, self._cache_name: cache})
        inputs = self._model.prepare_inputs_for_generation(tokens, use_cache=True, **given, **stage)
        return {**inputs, "return_dict": True}

    def _accepted(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in inputs.items() if name in self._parameters}


@contextlib.contextmanager
def _as_capture_error() -> Iterator[None]:
    """A model's code may fail in any way on the unexpected, and transformers' loop then takes over."""
    try:
        yield
    except (CaptureError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CaptureError(f"its step fails over a cache of fixed size: {one_line(error)}") from error


def _mask(padding: Tensor, length: int) -> Tensor:
    """Give int64 [batch, length], with zeros for the padding. The causal mask hides the slots to come."""
    return (torch.arange(length, device=padding.device) >= padding[:, None]).long()
