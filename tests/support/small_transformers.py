"""Builds a small model of any type that transformers has, by shrinking the type's default configuration."""

import contextlib
import copy
import inspect
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

MAX_PARAMETERS = 12_000_000
TOKENS = torch.arange(4, 20)[None]
# The first of these that has a type gives its class.
_HEADS = (
    "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM",
    "IMAGE_CLASSIFICATION", "CTC",
)  # fmt: skip
# Each value is a limit for the settings of these names, where a configuration has them.
_LIMITS = {
    1: "first_k_dense_replace n_group topk_group num_dense_layers n_shared_experts n_groups",
    2: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "attention_heads num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "linear_num_key_heads linear_num_value_heads index_n_heads num_hidden_layers n_layer n_layers num_layers "
    "encoder_layers decoder_layers num_decoder_layers num_encoder_layers depth",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    16: "qk_rope_head_dim qk_nope_head_dim state_size mamba_d_state ssm_state_size",
    32: "head_dim d_kv d_head v_head_dim qk_head_dim kv_lora_rank q_lora_rank linear_key_head_dim rotary_dim "
    "linear_value_head_dim global_head_dim index_head_dim kv_channels hidden_size_per_layer_input "
    "mamba_head_dim",
    64: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim projection_dim out_hidden_size "
    "word_embed_proj_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
    128: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner d_inner hidden_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mlp_dim mamba_d_ssm",
    512: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
    2048: "max_position_embeddings",
}
_LIMIT_OF = {name: limit for limit, names in _LIMITS.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "depth")


# A configuration works these out again.
_DERIVED = (
    "out_features",
    "out_indices",
    "stage_names",
    "per_layer_config",
    "_name_or_path",
    "output_attentions",
)
# These are set whatever the default is.
_FIXED = {"num_kv_shared_layers": 0, "mamba_d_head": 32, "vocabulary_map": {}}


class TooOddError(Exception):
    """The type cannot be built small, or needs a library that is not installed."""


def model_types(head=None):
    """All types, or those with a head such as "CAUSAL_LM"."""
    tables = [_classes(head)] if head else [modeling_auto.MODEL_MAPPING_NAMES, *map(_classes, _HEADS)]
    return sorted({name for table in tables for name in table})


def small_model(model_type, head=None):
    """A seeded model in evaluation mode, with that head or the most specific. Raises `TooOddError`."""
    tables = [_classes(head)] if head else [*map(_classes, _HEADS), modeling_auto.MODEL_MAPPING_NAMES]
    name = next(table[model_type] for table in tables if model_type in table)
    try:
        with warnings.catch_warnings(action="ignore"):
            kind = getattr(transformers, name if isinstance(name, str) else name[0])
            config = kind.config_class.from_dict(_shrunk(kind.config_class().to_dict()))
            with torch.device("meta"):
                size = sum(each.numel() for each in kind(copy.deepcopy(config)).parameters())
            if size > MAX_PARAMETERS:
                raise ValueError(f"it still has {size} parameters")
            torch.manual_seed(0)
            return kind(config).eval()
    except Exception as error:
        raise TooOddError(f"{model_type}: {type(error).__name__}: {error}") from error


def inputs_for(model):
    """Keyword arguments that the model runs on, or `None` if none of the usual ones will do."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    size = getattr(getattr(config, "vision_config", config), "image_size", 64)
    size = (size, size) if isinstance(size, int) else size
    bins, frames = getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 16)
    makers = {
        "input_ids": lambda: TOKENS,
        "pixel_values": lambda: _wave(1, 3, *size),
        "input_values": lambda: _wave(1, 4000),
        "input_features": lambda: _wave(1, bins, frames),
    }
    decoder = (
        {"decoder_input_ids": TOKENS} if config.is_encoder_decoder and "decoder_input_ids" in takes else {}
    )
    for names in ([model.main_input_name], [name for name in makers if name in takes]):
        with contextlib.suppress(Exception):
            inputs = {name: makers[name]() for name in names} | decoder
            if output_of(model, inputs).isfinite().all():
                return inputs
    return None


@torch.no_grad()
def output_of(model, inputs):
    """The first float tensor that the model gives. Some models draw random numbers, so it is seeded."""
    torch.manual_seed(0)
    outputs = torch.utils._pytree.tree_leaves(model(**inputs))
    return next(each for each in outputs if torch.is_tensor(each) and each.is_floating_point())


def _classes(head):
    return getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")


def _wave(*shape):
    return torch.arange(torch.Size(shape).numel()).mul(0.3).sin().view(shape)


def _shrunk(fields):
    depth = next((fields[name] for name in _DEPTHS if type(fields.get(name)) is int), 0)
    small = {}
    for name, value in fields.items():
        if name in _DERIVED:
            continue
        if name in _FIXED:
            value = _FIXED[name]
        elif value is None and name in (
            "vocab_size",
            "n_routed_experts",
            "n_shared_experts",
            "num_experts_per_tok",
        ):
            value = _LIMIT_OF[name]
        elif isinstance(value, dict) and name not in ("id2label", "label2id"):
            value = _shrunk(value)
        elif type(value) is int and name in _LIMIT_OF:
            value = min(value, _LIMIT_OF[name])
        elif type(value) is int and str(name).endswith(("_token_id", "_token_index")) and value >= 512:
            value = 256 + value % 256
        elif name == "num_heads" and isinstance(value, list):
            value = [2] * len(value)
        elif name == "depths" and value:
            value = [1] * len(value)
        elif isinstance(value, list) and len(value) == depth > 2:
            # A setting for each layer. Two that differ keep both kinds of a hybrid.
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif name == "mrope_section" and value:
            value = [4, 6, 6]
        small[name] = value
    return small
