"""A checkpoint's block for multi-token prediction goes into the file, where llama.cpp has a place for it."""

import re

import exports
import pytest
import torch
from gguf_models import errors, exported, gguf_model
from llama_cpp_programs import needs_llama_cpp, their_server, widened

import qplug

gguf = pytest.importorskip("gguf")
NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden")


def block_of(model, prefix, *, apart=False):
    """Give the last block's tensors under a checkpoint's names, which may have each expert's layers apart."""
    tensors = {}
    for name, tensor in model.model.layers[-1].state_dict().items():
        if apart and tensor.ndim == 3:
            roles = ("down",) if name.endswith("down_proj") else ("gate", "up")
            for index, expert in enumerate(tensor):
                for role, weight in zip(roles, expert.chunk(len(roles)), strict=True):
                    tensors[f"{prefix}mlp.experts.{index}.{role}_proj.weight"] = weight.clone()
        else:
            tensors[prefix + name] = tensor.clone()
    return tensors


def qwen_draft(family, apart=False):
    """Give a model of one block, and its tensors as those of Qwen3.5's checkpoints."""
    drafter = gguf_model(family, num_hidden_layers=1, layer_types=["full_attention"])
    tensors = block_of(drafter, "mtp.layers.0.", apart=apart)
    tensors |= {f"mtp.{name}.weight": torch.randn(128) / 4 for name in NORMS}
    return drafter, tensors | {
        "mtp.fc.weight": torch.randn(128, 256) / 8,
        "mtp.norm.weight": drafter.model.norm.weight.data,
    }


@needs_llama_cpp
@pytest.mark.extended
@pytest.mark.parametrize(
    ("family", "apart"), [("qwen3_5", False), ("qwen3_5_moe", False), ("qwen3_5_moe", True)]
)
def test_llama_cpp_drafts_with_qwens_block(tmp_path, family, apart):
    model, (drafter, unused) = gguf_model(family), qwen_draft(family, apart)
    path = widened(exported(model, tmp_path, "int4:kernel=reference", unused_tensors=unused))
    assert errors(model, path).max() < 0.005
    prompts = [list(range(start, start + 12)) for start in range(40, 160, 20)]
    with their_server(path, "--spec-type", "draft-mtp", "--spec-draft-n-max", 1, "--verbose") as complete:
        # Of three tokens the first comes from the prompt, and only the second is drafted.
        settings = {"n_predict": 3, "temperature": 0, "return_tokens": True, "grammar": "root ::= [a-z]+"}
        texts = [
            prompt + complete(prompt, cache_prompt=False, **settings)["tokens"][:1] for prompt in prompts
        ]
    log = path.with_name("server.log").read_text(errors="replace")
    drafted = [int(each) for each in re.findall(r"draft candidate +0, pos +0: +(\d+)", log)]
    # Builds of llama.cpp differ in whether the block gets the last hidden state before its norm or after it.
    states, tokens = [], torch.tensor(texts)
    model.model.norm.register_forward_hook(lambda _, inputs, output: states.extend([inputs[0], output]))
    model(tokens[:, :-1])
    assert drafted in [drafts(model, drafter, unused, tokens, each) for each in states]


def drafts(model, drafter, unused, tokens, hidden):
    """The block sees each token beside the state before it, and zeros beside the first."""
    pair = model.model.embed_tokens(tokens), torch.nn.functional.pad(hidden, (0, 0, 1, 0))
    weights = [1 + unused[f"mtp.{name}.weight"] for name in NORMS]
    normed = [torch.rms_norm(each, [128], weight, 1e-6) for each, weight in zip(pair, weights, strict=True)]
    mixed = torch.cat(normed, -1) @ unused["mtp.fc.weight"].T
    return model.lm_head(drafter.model(inputs_embeds=mixed).last_hidden_state)[:, -1].argmax(-1).tolist()


def next_layer(model):
    """As the checkpoints of DeepSeek and GLM have it."""
    shapes = {"eh_proj": (128, 256), "enorm": (128,), "hnorm": (128,), "shared_head.norm": (128,)}
    shapes |= dict.fromkeys(("embed_tokens", "shared_head.head"), (exports.VOCABULARY, 128))
    own = {f"model.layers.2.{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    return block_of(model, "model.layers.2.", apart=True) | own


@needs_llama_cpp
@pytest.mark.extended
def test_glms_block_is_kept(tmp_path):
    model = gguf_model("glm4_moe")
    unused = next_layer(model)
    path = exported(model, tmp_path, "int4", unused_tensors=unused)
    stack = next(each for each in gguf.GGUFReader(path).tensors if each.name == "blk.2.ffn_up_exps.weight")
    assert torch.equal(torch.tensor(stack.data[5]), unused["model.layers.2.mlp.experts.5.up_proj.weight"])
    assert errors(model, path).median() < 0.04


def test_deepseeks_block_is_left_out_and_that_is_said(tmp_path):
    model = gguf_model("deepseek_v3")
    with pytest.warns(UserWarning, match=r"left out \d+ tensors .* such as 'model\.layers\.2\."):
        exported(model, tmp_path, "float", unused_tensors=next_layer(model))


@pytest.mark.parametrize("lost", ["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"])
def test_half_a_block_is_refused_before_the_work(lost):
    unused = qwen_draft("qwen3_5")[1]
    del unused[lost]
    companions = {"tokenizer": exports.tokenizer(exports.LLAMA3_WORDS), "unused_tensors": unused}
    with pytest.raises(qplug.UsageError, match="drafts tokens lacks"):
        exports.planned(gguf_model("qwen3_5"), "int4", "gguf", companions)
