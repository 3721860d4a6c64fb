"""diffusers' blocks, with forwards made of fused steps.

Each checks on every call that it is still exactly what its forward assumes, and otherwise runs diffusers'
own, which for a transformer block is then fused from its record.

The classes keep their parents' names, by which accelerate and others recognize blocks.

The quantize pass takes on GroupNorm with SiLU, and LayerNorm. The GEMM takes on the time embedding, GEGLU and
the residuals. Q, K and V are one product if they have the same sparsity, smoothing and rotation.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from diffusers.hooks._helpers import TransformerBlockRegistry
from diffusers.models import activations, attention, attention_processor, resnet
from diffusers.models.transformers import transformer_2d
from torch import Tensor, nn
from torch.nn import functional

from qplug import is_intercepted
from qplug_fusion.conditions import can_fuse
from qplug_fusion.steps import channels_last, convolve, normalize, project, project_all
from qplug_fusion.traced.block import run_block

_STOCK_MODULES = {
    *(nn.GroupNorm, nn.LayerNorm, nn.SiLU, nn.Dropout, nn.ModuleList),
    *(activations.GEGLU, attention.FeedForward, attention_processor.Attention),
}


def _are_stock(modules: Iterable[nn.Module | None]) -> bool:
    """Whether these and all within them can be bypassed: no hook, adapter, patch or active dropout."""
    for module in modules:
        if module is None:
            continue
        if is_intercepted(module):
            return False
        # Steps call any layer that cannot fuse.
        if isinstance(module, nn.Linear | nn.Conv2d):
            continue
        if type(module) not in _STOCK_MODULES or not _are_stock(module._modules.values()):
            return False
        if isinstance(module, nn.Dropout) and module.training and module.p > 0:
            return False
    return True


class ResnetBlock2D(resnet.ResnetBlock2D):  # type: ignore[misc]
    def forward(self, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        if (
            args
            or kwargs
            or not (can_fuse(input_tensor) and input_tensor.ndim == 4 and self._is_expected(temb))
        ):
            return super().forward(input_tensor, temb, *args, **kwargs)
        x = channels_last(input_tensor)
        if temb is not None:
            temb = self.time_emb_proj(temb if self.skip_time_act else functional.silu(temb))
        hidden = convolve(self.conv1, x, self.norm1, silu=True, addend=temb)
        shortcut = self.conv_shortcut
        output = convolve(
            self.conv2, hidden, self.norm2, silu=True, addend=x if shortcut is None else shortcut(x)
        )
        return output if self.output_scale_factor == 1 else output / self.output_scale_factor

    def _is_expected(self, temb: Tensor | None) -> bool:
        return (
            self.time_embedding_norm == "default"
            and self.upsample is None
            and self.downsample is None
            and (self.time_emb_proj is None) == (temb is None)
            and (temb is None or temb.ndim == 2)
            and type(self.nonlinearity) is nn.SiLU
            and type(self.norm1) is type(self.norm2) is nn.GroupNorm
            and _are_stock(self._modules.values())
        )


class BasicTransformerBlock(attention.BasicTransformerBlock):  # type: ignore[misc]
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # With plain layer norms the block ignores the timestep and the class labels.
        extras = [value for name, value in kwargs.items() if name not in ("timestep", "class_labels")]
        plain_call = not args and all(
            extra is None or (isinstance(extra, dict) and not extra) for extra in extras
        )
        x, context = hidden_states, encoder_hidden_states
        if not (
            plain_call
            and attention_mask is None
            and can_fuse(x)
            and x.ndim == 3
            and self._is_expected(x, context)
        ):
            return run_block(self, super().forward, (x, attention_mask, context, *args), kwargs)
        x = _attend(self.attn1, self.norm1, x, context if self.only_cross_attention else None)
        if self.attn2 is not None:
            x = _attend(self.attn2, self.norm2, x, context)
        gated, _, output = self.ff.net[:3]
        return project(output, project(gated.proj, x, self.norm3, geglu=True), addend=x)

    def _is_expected(self, x: Tensor, context: Tensor | None) -> bool:
        return (
            self.norm_type == "layer_norm"
            and self.pos_embed is None
            and self._chunk_size is None
            and (context is None or (context.dtype == x.dtype and context.ndim == 3 and context.numel() > 0))
            and _are_stock(self._modules.values())
            and _is_plain_attention(self.attn1, self.norm1)
            and (self.attn2 is None or _is_plain_attention(self.attn2, self.norm2))
            and type(self.norm3) is nn.LayerNorm
            and _is_plain_geglu(list(self.ff.net))
        )


# diffusers' layer skipping and caches look a block up by its exact class. Of these three they know only this.
TransformerBlockRegistry.register(
    BasicTransformerBlock, copy.copy(TransformerBlockRegistry.get(attention.BasicTransformerBlock))
)


def _is_plain_geglu(parts: list[nn.Module]) -> bool:
    kinds = [type(part) for part in parts]
    return kinds[:2] == [activations.GEGLU, nn.Dropout] and kinds[3:] in ([], [nn.Dropout])


def _is_plain_attention(module: Any, norm: nn.Module) -> bool:
    extras = (module.spatial_norm, module.group_norm, module.norm_cross, module.norm_q, module.norm_k)
    return (
        type(norm) is nn.LayerNorm
        and type(module.processor) is attention_processor.AttnProcessor2_0
        and all(extra is None for extra in extras)
        and not module.residual_connection
        and module.rescale_output_factor == 1
    )


def _attend(module: Any, norm: nn.LayerNorm, x: Tensor, context: Tensor | None) -> Tensor:
    """`x + attention(norm(x))` for [batch, tokens, features], over `context` if there is one."""
    if context is None:
        projections = project_all([module.to_q, module.to_k, module.to_v], x, norm)
    else:
        projections = [project(module.to_q, x, norm), *project_all([module.to_k, module.to_v], context)]
    query, key, value = (part.unflatten(-1, (module.heads, -1)).transpose(1, 2) for part in projections)
    mixed = functional.scaled_dot_product_attention(query, key, value)
    return project(module.to_out[0], mixed.transpose(1, 2).flatten(2), addend=x)


class Transformer2DModel(transformer_2d.Transformer2DModel):  # type: ignore[misc]
    """Channels-last images already are rows of tokens, so neither way needs a transpose."""

    def _operate_on_continuous_inputs(self, hidden_states: Tensor) -> Any:
        x = hidden_states
        if not (can_fuse(x) and type(self.norm) is nn.GroupNorm and _are_stock((self.norm, self.proj_in))):
            return super()._operate_on_continuous_inputs(x)
        if self.use_linear_projection:
            return self.proj_in(_as_tokens(normalize(self.norm, x))), x.shape[1]
        tokens = _as_tokens(convolve(self.proj_in, x, self.norm))
        return tokens, tokens.shape[-1]

    def _get_output_for_continuous_inputs(
        self,
        hidden_states: Tensor,
        residual: Tensor,
        batch_size: int,
        height: int,
        width: int,
        inner_dim: int,
    ) -> Any:
        if not (can_fuse(hidden_states) and _are_stock((self.proj_out,))):
            return super()._get_output_for_continuous_inputs(
                hidden_states, residual, batch_size, height, width, inner_dim
            )
        if self.use_linear_projection:
            return _as_image(project(self.proj_out, hidden_states, addend=_as_tokens(residual)), height)
        return convolve(self.proj_out, _as_image(hidden_states, height), addend=residual)


def _as_tokens(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).flatten(1, 2)


def _as_image(tokens: Tensor, height: int) -> Tensor:
    return torch.unflatten(tokens, 1, (height, -1)).permute(0, 3, 1, 2)


FUSED_CLASSES: dict[type, type[nn.Module]] = {
    fused.__base__: fused
    for fused in (ResnetBlock2D, BasicTransformerBlock, Transformer2DModel)
    if fused.__base__
}
