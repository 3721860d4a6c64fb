"""Reads the parts of a transformers model that the decoder needs, and says where it could not do the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import qplug
from qplug_kernels.decoder.terms import Heads, RmsNorm

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma3")
_GATES = {"SiLUActivation": "silu", "SiLU": "silu", "GELUTanh": "gelu_tanh", "GELUActivation": "gelu"}
_STOCK_MODULES = (nn.Embedding, nn.ModuleList, nn.Dropout)


@dataclass(frozen=True)
class Branch:
    """`x + after(output(mix(inputs(norm(x)))))`, where attention or a gate does the mixing.

    inputs: Q, K and V, or the gates and the values; or one layer that has them side by side.
    """

    norm: RmsNorm
    inputs: list[nn.Linear]
    output: nn.Linear
    after: RmsNorm | None


@dataclass(frozen=True)
class DecoderLayer:
    """`rotary` is what the model's rotary embedding takes beside the positions."""

    attention: Branch
    heads: Heads
    rotary: tuple[str, ...]
    feed_forward: Branch
    gate: str


@dataclass(frozen=True)
class LanguageModel:
    """`restarts_long` is for Phi-3, which fills its cache anew when it turns to its long frequencies."""

    embedding: nn.Embedding
    rotary: nn.Module
    layers: list[DecoderLayer]
    norm: RmsNorm
    head: nn.Linear
    logit_cap: float | None
    restarts_long: bool

    @property
    def like(self) -> Tensor:
        """Empty, with the activations' dtype and device. Using a compressed `weight` would decode it."""
        weight = self.embedding.weight
        return torch.empty(0, dtype=weight.dtype, device=weight.device)


def read_model(model: Any) -> LanguageModel | qplug.Skip | None:
    """`None` for another family. A subclass counts as one, since it may compute anything."""
    kind = type(model)
    family = next((name for name in _FAMILIES if kind.__module__ == _module_of(name)), None)
    if family is None or not kind.__name__.endswith(("ForCausalLM", "ForConditionalGeneration")):
        return None
    body = getattr(model.model, "language_model", model.model)
    if reason := next(_obstacles(model, body, family), None):
        return qplug.Skip(reason)
    return LanguageModel(
        body.embed_tokens,
        body.rotary_emb,
        [_read_layer(layer, family) for layer in body.layers[: body.config.num_hidden_layers]],
        _read_norm(body.norm, family),
        model.lm_head,
        getattr(model.config, "final_logit_softcapping", None) if family == "gemma3" else None,
        restarts_long=family == "phi3",
    )


def _module_of(family: str) -> str:
    return f"transformers.models.{family}.modeling_{family}"


def _obstacles(model: Any, body: Any, family: str) -> Iterator[str]:
    """The decoder calls the linear layers and the embeddings, and goes around every other module."""
    used = {model, model.model, *model.lm_head.modules(), *body.modules()}
    for name, module in model.named_modules():
        if module not in used:
            continue
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        # transformers leaves its own in place once hidden states have been asked for.
        if any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks):
            yield f"{name or 'the model'} has a hook"
        if name and "forward" in vars(module):
            yield f"{name} has a patched forward"
        if hasattr(type(module), "adapter_layer_names"):
            yield f"{name} has an adapter; merge it before quantizing"
        share = module.p if isinstance(module, nn.Dropout) else getattr(module, "attention_dropout", 0)
        if module.training and share:
            yield "dropout is on; call model.eval()"
    for name, module in _outside_linears(body, "model"):
        # A compressed table has a subclass of the class that it had.
        kind = getattr(type(module), "own_class", type(module))
        is_stock = kind.__module__ == _module_of(family) or kind in _STOCK_MODULES
        if not (is_stock or type(module).__name__ in _GATES):
            yield f"{name} is a {type(module).__name__}"
    if not isinstance(model.lm_head, nn.Linear):
        yield f"the head is a {type(model.lm_head).__name__}"
    if not all(layer.self_attn.is_causal for layer in body.layers):
        yield "its attention is not causal"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        yield "every module has a hook"


def _outside_linears(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if not isinstance(module, nn.Linear):
        yield name, module
        for attribute, child in module.named_children():
            yield from _outside_linears(child, f"{name}.{attribute}")


def _read_norm(norm: Any, family: str) -> RmsNorm:
    if family == "gemma3":
        return RmsNorm(norm.weight.detach(), norm.eps, offset=1)
    return RmsNorm(norm.weight.detach(), norm.variance_epsilon)


def _read_layer(layer: Any, family: str) -> DecoderLayer:
    attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
    names = ["input_layernorm", None, "post_attention_layernorm", None]
    if family == "gemma3":
        names[1:] = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
    norms: list[Any] = [name and _read_norm(getattr(layer, name), family) for name in names]
    if family == "phi3":
        projections, gated, activation = [attention.qkv_proj], [mlp.gate_up_proj], mlp.activation_fn
    else:
        projections = [attention.q_proj, attention.k_proj, attention.v_proj]
        gated, activation = [mlp.gate_proj, mlp.up_proj], mlp.act_fn

    windowed = config if family in ("mistral", "phi3") else attention
    head_norms = None
    if hasattr(attention, "q_norm"):
        head_norms = (_read_norm(attention.q_norm, family), _read_norm(attention.k_norm, family))
    heads = Heads(
        config.num_attention_heads,
        config.num_key_value_heads,
        attention.head_dim,
        attention.scaling,
        getattr(windowed, "sliding_window", None),
        head_norms,
    )
    return DecoderLayer(
        Branch(norms[0], projections, attention.o_proj, norms[1]),
        heads,
        (attention.layer_type,) if family == "gemma3" else (),
        Branch(norms[2], gated, mlp.down_proj, norms[3]),
        _GATES[type(activation).__name__],
    )
