"""Finds the parts of a language model that read images or sound."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

_OTHER_SENSES = re.compile("vision|visual|image|video|audio|speech|vq")


def tower_globs(model: Any) -> list[str]:
    """Give globs for the layers of the towers and of their projectors, or none for a model of text alone."""
    config = model.config
    senses = [getattr(config, name, None) for name in config.sub_configs if _OTHER_SENSES.search(name)]
    if not any(senses) or not model.can_generate():
        return []
    modules, text = dict(model.named_modules()), config.get_text_config(decoder=True)
    configs = {name: vars(module).get("config") for name, module in modules.items() if name}
    towers = {
        name for name, each in configs.items() if any(type(each) is type(sense) for sense in senses if sense)
    }
    # All that stands beside the language model, or beside what holds it, serves another sense.
    inner = [name for name, each in configs.items() if type(each) is type(text) is not type(config)]
    language = max(inner, key=lambda name: _size(modules[name]), default=None)
    if language and not config.is_encoder_decoder:
        path = [language.rsplit(".", depth)[0] for depth in range(language.count(".") + 1)]
        parents = {name.rpartition(".")[0] for name in path}
        towers |= {name for name in configs if name.rpartition(".")[0] in parents and name not in path}
    head = model.get_output_embeddings()
    return [
        name if isinstance(module, nn.Linear | nn.Conv2d) else f"{name}.*"
        for name, module in modules.items()
        if name in towers and not any(name.startswith(f"{other}.") for other in towers)
        if any(isinstance(part, nn.Linear | nn.Conv2d) for part in module.modules())
        and head not in module.modules()
    ]


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())
