"""Makes `save_pretrained` write compressed layers so that `from_pretrained` can read them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn

from qplug.checkpoint.library_form import METHOD, describe_model, with_guards
from qplug.checkpoint.state import check_storable, owner_of
from qplug.checkpoint.tensor_files import split_ties
from qplug.compress.walk import find_layers
from qplug.errors import CheckpointError
from qplug.hf.config import QplugConfig
from qplug.layers.label import compressed_layers, label_of


def wrap_save_pretrained(
    base: Any, declared: Callable[[Any, QplugConfig], AbstractContextManager[None]]
) -> None:
    """Within `declared(model, config)` the library must take the model for one that its quantizer loaded.

    The class is wrapped and no model is marked, since a user may compress a part and then save the whole.
    """
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        # With an adapter, transformers saves that alone.
        saves_adapter = base.__name__ == "PreTrainedModel" and getattr(model, "_hf_peft_config_loaded", False)
        if saves_adapter or not any(compressed_layers(model)):
            return save(model, *args, **kwargs)
        other = getattr(model, "hf_quantizer", None)
        if other is not None and other.quantization_config.quant_method != METHOD:
            raise CheckpointError("the model is also quantized by another library; compress its float form")
        if not kwargs.get("safe_serialization", True) or kwargs.get("use_flashpack"):
            raise CheckpointError("compressed layers are saved as safetensors only; use the default format")
        check_storable(model.state_dict())
        with declared(model, QplugConfig(**describe_model(model).to_dict())):
            return save(model, *args, **kwargs)

    base.save_pretrained = save_pretrained


def stored_state(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With the guards, and with copies of what compressed layers share, which the libraries would refuse."""
    stored = with_guards(model, state)
    layers = {name for site in find_layers(model).values() if label_of(site.module) for name in site.names}
    return stored | {key: stored[key].clone() for key in split_ties(stored)[1] if owner_of(key, layers)}


@contextmanager
def attributes_set(owner: object, **values: object) -> Iterator[None]:
    earlier = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(earlier)
