"""`qplug.is_intercepted` sees whatever must see a module's calls, and nothing else."""

import pytest
import torch
from torch import nn

import qplug


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda _, hook: nn.modules.module.register_module_forward_pre_hook(hook),
    ],
)
def test_a_hook_counts_until_it_is_removed(register):
    module = nn.ReLU()
    with register(module, lambda *_: None):
        assert qplug.is_intercepted(module)
    assert not qplug.is_intercepted(module)


def test_a_diffusers_hook_counts_until_it_is_removed():
    from diffusers.hooks import HookRegistry, ModelHook

    module = nn.ReLU()
    registry = HookRegistry.check_if_exists_or_initialize(module)
    registry.register_hook(ModelHook(), "any")
    assert qplug.is_intercepted(module)
    registry.remove_hook("any")
    assert "forward" in vars(module)
    assert not qplug.is_intercepted(module)


def test_the_hooks_of_transformers_count_only_while_they_collect():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, tokens, seen = LlamaModel(LlamaConfig(vocab_size=8, **sizes)), torch.tensor([[1, 2]]), []
    model.norm.register_forward_hook(lambda *_: seen.append(qplug.is_intercepted(model.layers[0])))
    for asked in (True, False, True):
        model(tokens, output_hidden_states=asked)
    assert seen == [True, False, True]
    assert model.layers[0]._forward_hooks
    assert not qplug.is_intercepted(model.layers[0])
