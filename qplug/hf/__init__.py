"""Teaches `from_pretrained` and `save_pretrained` of transformers and diffusers to take qplug's layers.

Each library is told when it is imported, or at once if it has been. So this costs no time by itself.
"""

import importlib
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

if TYPE_CHECKING:
    from qplug.hf.config import QplugConfig

__all__ = ["QplugConfig"]

register_post_import_hook("qplug.hf.for_transformers:register", "transformers.modeling_utils")
register_post_import_hook("qplug.hf.compressed_experts:register", "transformers.modeling_utils")
register_post_import_hook("qplug.hf.folders:wrap_auto_classes", "transformers.models.auto.modeling_auto")
register_post_import_hook("qplug.hf.for_diffusers:register", "diffusers.models.modeling_utils")
register_post_import_hook("qplug.hf.for_diffusers:register_pipelines", "diffusers.pipelines.pipeline_utils")
register_post_import_hook("qplug.hf.for_peft:register", "peft.tuners.lora.layer")


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module("qplug.hf.config"), name)
    raise AttributeError(f"module 'qplug.hf' has no attribute {name!r}")
