"""Runs a model's replayed steps on a CPU, under a stand-in for a CUDA graph that is as strict as one."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from qplug.layers.base import QuantizedLayer
from qplug.layers.experts import Experts, NormedExperts
from qplug.measure.capture import CaptureError
from qplug_kernels.chains import reference

HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Tape(TorchDispatchMode):
    """Notes each operator with its very tensors and numbers. A replay runs those again, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        is_indexing = name == "index" and not any(getattr(each, "dtype", 0) == torch.bool for each in args[1])
        if (HOST_READS & set(func.tags) and not is_indexing) or name == "lift_fresh":
            raise CaptureError(f"a step cannot be captured in a CUDA graph: it calls {name}")
        result = func(*args, **kwargs)
        is_launch = not (func.is_view or "empty" in name or name in ("_unsafe_view", "set_"))
        if is_launch and torch.Tag.inplace_view not in func.tags and not any_meta(result):
            self.note(name, lambda: func(*args, **kwargs), result)
        return result

    def note(self, name, call, result):
        self.calls.append((name, call, result))

    def replay(self):
        for _, call, result in self.calls:
            for place, value in zip(pytree.tree_leaves(result), pytree.tree_leaves(call()), strict=True):
                if place is not value and isinstance(place, torch.Tensor):
                    place.copy_(value)


class NoLists(TorchFunctionMode):
    """On a CPU this read of a tensor is no operator."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.tolist:
            raise CaptureError("a step cannot be captured in a CUDA graph: it calls tolist")
        return func(*args, **kwargs or {})


def any_meta(result):
    return any(getattr(leaf, "is_meta", False) for leaf in pytree.tree_leaves(result))


class Replaying:
    """`tapes` has what each capture launched, and `chains` every chain that ran."""

    def __init__(self, monkeypatch, fuse=True):
        self.tapes, self.chains, self._taping = [], set(), None
        monkeypatch.setattr("qplug.graphs.generation.capture_step", self.capture)
        monkeypatch.setattr("qplug.graphs.own_step.decoder._wrong_place", lambda model: None)
        monkeypatch.setattr("qplug_fusion.traced.chains.step.can_fuse", lambda x: fuse)
        monkeypatch.setattr("qplug_fusion.traced.chains.pending.run_chain", self.run_chain)
        for kind in (QuantizedLayer, Experts, NormedExperts):
            monkeypatch.setattr(kind, "forward", self._as_one_launch(kind.forward))
        monkeypatch.setattr(Experts, "is_grouped", lambda experts: True)

    def _as_one_launch(self, forward):
        def launch(*args, **kwargs):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return self.launch("compressed", lambda: forward(*args, **kwargs))

        return launch

    def run_chain(self, chain, inputs, outputs):
        self.chains.add(chain)
        self.launch("chain", lambda: reference.run_chain(chain, inputs, outputs))

    def launch(self, name, call):
        tape, self._taping = self._taping, None
        result, self._taping = call(), tape
        if tape:
            tape.note(name, call, result)
        return result

    def capture(self, step):
        step()
        self._taping = tape = Tape()
        try:
            with tape, NoLists():
                output = step()
        finally:
            self._taping = None
        self.tapes.append(tape)
        return lambda: (tape.replay(), output)[1]


LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 32,
}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPED = ROUTED | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
# None of these has a description. They are settings for `language_models.language_model`.
UNDESCRIBED = {
    "Glm4MoeLite": LATENT | ROUTED | {"num_key_value_heads": 4},
    "DeepseekV3": LATENT | GROUPED | {"num_key_value_heads": 4},
    "Glm4Moe": GROUPED | {"head_dim": 32},
    "Olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "Qwen3Next": HYBRID
    | DELTA
    | {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 32, "linear_num_value_heads": 4}
    | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "Lfm2": {"layer_types": ["conv", "full_attention"]},
    "GraniteMoeHybrid": HYBRID | MAMBA | {"num_local_experts": 4, "shared_intermediate_size": 32},
    "FalconH1": MAMBA | {"mamba_d_ssm": 256},
    "Mamba2": {"num_heads": 8, "head_dim": 32, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "Gemma2": {"head_dim": 32, "sliding_window": 5},
    "NemotronH": ROUTED
    | {"layers_block_type": ["mamba", "moe", "attention"], "head_dim": 32, "n_groups": 1, "chunk_size": 8}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8}
    | {"moe_shared_expert_intermediate_size": 32, "num_hidden_layers": 3},
    "GPT2": {"num_key_value_heads": 4},
    "GPTNeo": {"attention_types": [[["global", "local"], 1]], "window_size": 5, "num_layers": 2},
    "MiniMax": {"num_local_experts": 4, "head_dim": 32, "block_size": 4},
    "RecurrentGemma": {"block_types": ["recurrent", "attention"], "attention_window_size": 5},
    "Rwkv": {"rescale_every": 1},
}
# With few heads, an indexer would give many tokens a score of just zero, and pick among them by chance.
INDEXER = {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 4}
# An attention layer of these keeps more than keys and values.
WITH_MORE_THAN_KEYS = {
    "DeepseekV32": UNDESCRIBED["DeepseekV3"] | INDEXER,
    "DeepseekV4": ROUTED
    | INDEXER
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"], "sliding_window": 5}
    | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}}
    | {"head_dim": 32, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "num_key_value_heads": 1},
    "InklingText": ROUTED
    | {"layer_types": ["hybrid_sliding", "hybrid"], "sliding_window_size": 5, "head_dim": 32}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 32},
    "Qwen4ExpText": UNDESCRIBED["Qwen3Next"]
    | {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 32}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
}
