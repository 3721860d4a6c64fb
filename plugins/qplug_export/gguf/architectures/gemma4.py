"""Gemma 4: dense, with experts, and with per-layer embeddings and shared keys."""

from __future__ import annotations

import re
from typing import Any, ClassVar

import torch
from torch import Tensor

from qplug_export.gguf.architectures.gemma3 import Gemma
from qplug_export.gguf.description import (
    BLOCK,
    Header,
    Places,
    Projector,
    routed,
)
from qplug_export.gguf.places import Place, Reshaped, swapped

# Divided by this, a frequency does not turn.
_STILL = 1e30
_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}


class Gemma4Vision(Projector):
    kind = "gemma4v"
    modules = ("model.vision_tower", "model.embed_vision")
    sizes = Projector.sizes | {"vision.projector.scale_factor": "pooling_kernel_size"}
    factors: ClassVar[dict[str, str]] = {"vision.attention.layer_norm_epsilon": "rms_norm_eps"}
    usual_statistics = (0, 1)

    def places(self) -> Places:
        tower, size, width = "model.vision_tower.", self.config.patch_size, self.config.hidden_size
        block = tower + "encoder.layers.{}."
        linears = {
            **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
            "self_attn.o_proj": "attn_out",
            **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
        }
        others = {f"{own}.linear": name for own, name in linears.items()} | {
            "self_attn.q_norm": "attn_q_norm",
            "self_attn.k_norm": "attn_k_norm",
            "input_layernorm": "ln1",
            "post_attention_layernorm": "attn_post_norm",
            "pre_feedforward_layernorm": "ln2",
            "post_feedforward_layernorm": "ffn_post_norm",
        }
        # A linear layer over each patch's pixels becomes a convolution, whose channels come first.
        kernel = Reshaped((width, -1), (width, 3, size, size))
        return {
            tower + "patch_embedder.input_proj": Place(
                "v.patch_embd", swapped(size**2, 3), 1, (kernel,), is_wide=True
            ),
            tower + "patch_embedder.position_embedding_table": Place("v.position_embd.weight", is_wide=True),
            **{block + own: f"v.blk.{{}}.{name}" for own, name in others.items()},
            **{
                f"{block}{own}.{limit}": Place(f"v.blk.{{}}.{name}.{limit}", steps=(Reshaped((), (1,)),))
                for own, name in linears.items()
                for limit in ("input_min", "input_max", "output_min", "output_max")
            },
            tower + "std_bias": "v.std_bias",
            tower + "std_scale": "v.std_scale",
            "model.embed_vision.embedding_projection": "mm.input_projection",
        }

    def metadata(self) -> dict[str, Any]:
        # llama.cpp needs this key, and takes images of any size.
        return super().metadata() | {"vision.image_size": 224}

    def obstacles(self) -> dict[str, Any]:
        config, heads = self.config, self.config.num_attention_heads
        return {
            f"the activation {config.hidden_activation}": config.hidden_activation != "gelu_pytorch_tanh",
            "these heads over patches": (config.num_key_value_heads, heads * config.head_dim)
            != (heads, config.hidden_size),
            "this rotary embedding of patches": config.rope_parameters["rope_theta"] != 100,
        }

    def remarks(self) -> list[str]:
        fault = "llama.cpp before June 2026 normalizes an image's embedding after its projection"
        return [*super().remarks(), fault]


class Gemma4(Gemma):
    name = "gemma4"
    scales_feed_forward = True
    classes = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    projector = Gemma4Vision
    unused_modules = ("model.audio_tower", "model.embed_audio")
    visible_tokens = (
        *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
        *("<|tool_response>", "<tool_response|>", '<|"|>'),
    )
    sizes = {key: name for key, name in Gemma.sizes.items() if key != "attention.head_count_kv"} | {
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    }

    @property
    def head_size(self) -> int:
        """That of the full layers, of which the last is one."""
        return int(self._layers()[-1].head_dim)

    def places(self) -> Places:
        return super().places() | {
            BLOCK + "layer_scalar": "blk.{}.layer_output_scale.weight",
            "model.embed_tokens_per_layer": "per_layer_token_embd",
            "model.per_layer_model_projection": "per_layer_model_proj",
            "model.per_layer_projection_norm": "per_layer_proj_norm",
            BLOCK + "per_layer_input_gate": "blk.{}.inp_gate",
            BLOCK + "per_layer_projection": "blk.{}.proj",
            BLOCK + "post_per_layer_input_norm": "blk.{}.post_norm",
            **routed("router.proj", "experts", self.config.moe_intermediate_size or 1),
            BLOCK + "router.scale": "blk.{}.ffn_gate_inp.scale",
            BLOCK + "router.per_expert_scale": "blk.{}.ffn_down_exps.scale",
            BLOCK + "post_feedforward_layernorm_1": "blk.{}.post_ffw_norm_1",
            BLOCK + "pre_feedforward_layernorm_2": "blk.{}.pre_ffw_norm_2",
            BLOCK + "post_feedforward_layernorm_2": "blk.{}.post_ffw_norm_2",
        }

    def metadata(self) -> dict[str, Any]:
        config, layers = self.config, self._layers()
        is_sliding = [kind == "sliding_attention" for kind in config.layer_types]
        narrow = layers[is_sliding.index(True)].head_dim if any(is_sliding) else self.head_size
        own = len(layers) - config.num_kv_shared_layers
        widths = [
            config.intermediate_size * (1 + (config.use_double_wide_mlp and at >= own))
            for at in range(len(layers))
        ]
        return super().metadata() | {
            "feed_forward_length": widths,
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "attention.sliding_window_pattern": is_sliding,
            **dict.fromkeys(
                ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), narrow
            ),
            **{key: getattr(config, name) for key, name in _EXPERTS.items() if config.enable_moe_block},
        }

    def constants(self) -> dict[str, Tensor]:
        turning = int(self.rope.get("partial_rotary_factor", 1) * self.head_size // 2)
        divisors = torch.full([self.head_size // 2], _STILL)
        divisors[:turning] = self.rope.get("factor", 1)
        return {"rope_freqs.weight": divisors}

    def obstacles(self) -> dict[str, Any]:
        config = self.config
        own = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
        has_other_vocabulary = config.vocab_size_per_layer_input != config.vocab_size
        return super().obstacles() | {
            "a partial rotary embedding": False,
            "per-layer embeddings of another vocabulary": config.hidden_size_per_layer_input
            and has_other_vocabulary,
            "shared keys of other layers than the last sliding and full one before them": (
                config.num_kv_shared_layers and own[-2:] != ["sliding_attention", "full_attention"]
            ),
        }

    def leaves_out(self, key: str) -> bool:
        """Checkpoints have keys and values even for the layers that read another's."""
        return super().leaves_out(key) or bool(re.search(r"\.self_attn\.[kv]_(proj|norm)\.weight$", key))

    def holds_rotary_scaling(self) -> bool:
        return bool(self.rope["rope_type"] == "proportional")

    @classmethod
    def reads(cls, name: str, header: Header) -> bool:
        return name == cls.name

    @classmethod
    def settings(cls, header: Header) -> dict[str, Any]:
        metadata, settings = header.metadata, super().settings(header)
        is_sliding = metadata["attention.sliding_window_pattern"]
        widths, heads = (
            torch.tensor(metadata[key]).expand(len(is_sliding)).tolist()
            for key in ("feed_forward_length", "attention.head_count_kv")
        )
        divisors = torch.ones(1) if header.rope_freqs is None else header.rope_freqs
        settings["rope_parameters"]["full_attention"] |= {
            "rope_type": "proportional",
            "partial_rotary_factor": int((divisors < _STILL / 2).sum()) / len(divisors),
            "factor": divisors[0].item(),
        }
        return settings | {
            "layer_types": ["sliding_attention" if each else "full_attention" for each in is_sliding],
            "head_dim": metadata["attention.key_length_swa"],
            "global_head_dim": metadata["attention.key_length"],
            "num_key_value_heads": heads[is_sliding.index(any(is_sliding))],
            "num_global_key_value_heads": heads[-1],
            "attention_k_eq_v": f"blk.{is_sliding.index(False)}.attn_v.weight" not in header.names,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "vocab_size_per_layer_input": settings["vocab_size"],
            "enable_moe_block": bool(metadata.get("expert_count")),
            **{name: metadata[key] for key, name in _EXPERTS.items() if key in metadata},
        }

    def _layers(self) -> list[Any]:
        return [self.config.per_layer_config[index] for index in range(self.config.num_hidden_layers)]
