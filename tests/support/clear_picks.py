"""Makes a tiny model's picks of experts safe from rounding, so that two ways to run it can be compared.

A random router is often nearly tied. Here each token's embedding has a sign for each expert, in features that
no layer writes to. A router reads those, and picks the positive ones. The weights of its picks still depend
on all other features, and the experts that it passes over still have a share in its softmax.
"""

import contextlib
import re

import torch
from language_models import prompts
from torch.nn import functional

# A sign moves a logit by about this much, and the other features by a small part of that.
_SIGNED_LOGIT = 1.5
_OTHERS_GAIN = 1 / 8
_MIN_MARGIN = 0.25
# A difference d between two inputs flips some of their FP8 codes, and leaves one of about sqrt(d / 10). Two
# blocks make 0.08 of a last bit, which would hide a fault. One block has every kind of layer.
LAST_BLOCK = "include=*.layers.1.*"


def _routers(model):
    return [
        module
        for name, module in model.named_modules()
        if re.search(r"\.(gate|router|router\.proj)$", name) and hasattr(module, "weight")
    ]


def _picks_a_token(model):
    return getattr(model.config, "top_k_experts", None) or model.config.num_experts_per_tok


@torch.no_grad()
def with_clear_picks(model):
    """Change a float model in place, unless it has no experts."""
    if not (routers := _routers(model)):
        return model
    count, table = len(routers[0].weight), model.get_input_embeddings().weight
    is_picked = torch.rand(len(table), count).argsort(1) < _picks_a_token(model)
    table[:, :count] = torch.where(is_picked, 1.0, -1.0) * model.config.initializer_range
    for name, tensor in model.named_parameters():
        if re.search(r"\.(o|out|down)_proj", name):
            is_stack = ".experts." in name
            is_transposed = is_stack and model.get_submodule(name.rpartition(".")[0]).is_transposed
            tensor.narrow(-1 if is_transposed else int(is_stack), 0, count).zero_()

    def read_signs(router, args):
        gain = _SIGNED_LOGIT / args[0][..., :count].abs().median().item()
        router.weight.mul_(_OTHERS_GAIN)
        router.weight[:, :count] = gain * torch.eye(count)[torch.randperm(count)]

    with _before_routers(model, read_signs):
        model(**prompts(12, 12, 12, device=table.device))
    return model


@contextlib.contextmanager
def asserting_clear_picks(model):
    """Check that each router's last pick lay far above the next expert, and that its picks differed."""
    logits = {}

    def note(router, args):
        own = functional.linear(args[0], router.weight, getattr(router, "bias", None))
        logits.setdefault(router, []).append(own.flatten(0, -2).float())

    with _before_routers(model, note):
        yield
    assert len(logits) == len(_routers(model))
    for own in logits.values():
        values, experts = torch.cat(own).topk(_picks_a_token(model) + 1)
        assert (values[:, -2] - values[:, -1]).min() > _MIN_MARGIN
        assert len(experts[:, :-1].sort().values.unique(dim=0)) > 2


@contextlib.contextmanager
def _before_routers(model, hook):
    with contextlib.ExitStack() as hooks:
        for router in _routers(model):
            hooks.enter_context(router.register_forward_pre_hook(hook))
        yield
