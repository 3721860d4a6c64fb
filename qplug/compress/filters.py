"""Why a layer is left as it is: the variant says so, or replacing it would break something."""

from __future__ import annotations

import dis
import functools
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise

from torch import Tensor, nn

from qplug.compress.coverage import (
    ALREADY_COMPRESSED,
    ALREADY_QUANTIZED,
    EMBEDDING_TABLES,
    is_quantized_elsewhere,
)
from qplug.compress.linearity import is_only_linear
from qplug.compress.memory import memory_of
from qplug.compress.protection import output_heads, protected_layers
from qplug.compress.walk import Site, conv1d_class, is_conv1d, names_of, weight_shape
from qplug.layers.label import label_of
from qplug.variants.options import CoreOptions

# A narrower table, such as T5's of attention biases, would grow by the padding of its rows.
_NARROWEST_TABLE = 32


class LayerFilter:
    """Judges the layers of one model. Make it before any of them is replaced.

    loading: whether the weights are yet to be loaded, and so are rightly on the meta device.
    """

    def __init__(self, model: nn.Module, sites: Mapping[str, Site], *, loading: bool = False) -> None:
        self._loading = loading
        self.model = model
        self.sites = sites
        self._matching = functools.cache(names_of(sites).matching)
        self._uses = Counter(
            memory_of(tensor)
            for module in model.modules()
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        )
        self._adapters = {id(module) for module in _adapter_modules(model)}
        self._held_aside = {id(value) for value in _unregistered_references(model)}

    def reason_to_skip(self, site: Site, core: CoreOptions) -> str | None:
        if (label := label_of(site.module)) is not None:
            return self._unwanted(site, core) if label.is_read else ALREADY_COMPRESSED
        if is_quantized_elsewhere(site.module):
            return ALREADY_QUANTIZED
        return self._unwanted(site, core) or self._unsafe(site)

    def is_embedding(self, site: Site) -> bool:
        """Whether `embeddings=true` is meant for it: a table, or a linear output head."""
        return site.is_table or (site.name in self._heads and isinstance(site.module, nn.Linear))

    @functools.cached_property
    def _heads(self) -> set[str]:
        heads = set(output_heads(self.model))
        return {name for name, site in self.sites.items() if site.module in heads}

    @functools.cached_property
    def _protected(self) -> dict[str, str]:
        return protected_layers(self.model, self.sites, self._adapters)

    def _unwanted(self, site: Site, core: CoreOptions) -> str | None:
        module = site.module
        is_conv = isinstance(module, nn.Conv2d)
        if core.layers == ("linear" if is_conv else "conv"):
            return f"layers={core.layers}"
        if core.include is not None and site.name not in self._matching(core.include):
            return "not matched by include"
        if core.exclude is not None and site.name in self._matching(core.exclude):
            return "matched by exclude"
        if site.is_table and not core.embeddings:
            return EMBEDDING_TABLES
        if site.is_table and weight_shape(module)[1] < _NARROWEST_TABLE:
            return f"an embedding table of fewer than {_NARROWEST_TABLE} features"
        if (
            core.protect
            and site.name in self._protected
            and not (core.embeddings and self.is_embedding(site))
        ):
            return self._protected[site.name]
        if isinstance(module, nn.Conv2d):
            return f"fewer than {core.min_k} input channels" if module.in_channels < core.min_k else None
        return f"fewer than {core.min_k} input features" if weight_shape(module)[1] < core.min_k else None

    def _unsafe(self, site: Site) -> str | None:
        module = site.module
        if not site.places:
            return "is the whole model; wrap it in nn.Sequential"
        if id(module) in self._adapters:
            return "part of an adapter"
        if any(isinstance(parent, nn.MultiheadAttention) for parent, _ in site.places):
            return "nn.MultiheadAttention reads the weight and never calls the layer"
        if reason := departure_from_plain(module):
            return reason
        if module.get_parameter("weight").is_meta and not self._loading:
            return "its weight is on the meta device"
        if id(module) in self._held_aside:
            return "also held in a plain attribute, which would keep the float layer; use nn.ModuleList"
        if any(self._uses[memory_of(tensor)] > 1 for tensor in module.parameters()):
            return "tied weights"
        if is_conv1d(module) and any(_reads_values(*place) for place in site.places):
            return "its parent reads Conv1D's transposed weight"
        return None


def parent_reads_weight(site: Site) -> bool:
    """Whether a parent is known to read the layer's `.weight`, if only for the dtype."""
    return any(_is_adapter_wrapper(place[0]) or _reads_values(*place) for place in site.places)


def departure_from_plain(module: nn.Module) -> str | None:
    """What a module has that a backend, which sees only a weight and a bias, would drop."""
    if hasattr(module, "_hf_hook"):
        return "under accelerate's hooks; quantize first and offload afterwards"
    base = next(kind for kind in (nn.Linear, nn.Conv2d, conv1d_class()) if kind and isinstance(module, kind))
    overridden = [
        method
        for method in ("forward", "_conv_forward", "__call__")
        if getattr(type(module), method, None) is not getattr(base, method, None)
    ]
    is_alike = overridden == ["forward"] and isinstance(module, nn.Linear) and is_only_linear(module)
    if "forward" in vars(module) or (overridden and not is_alike):
        return "has its own forward"
    weight = module._parameters.get("weight")
    if weight is None or isinstance(vars(module).get("bias"), Tensor):
        return "its weight is computed, as by weight_norm or pruning"
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.numel() == 0:
        return "its weight is not a plain float tensor"
    if module._parameters.keys() - {"weight", "bias"} or module._buffers or module._modules:
        return "holds more than a weight and a bias"
    if module._state_dict_hooks or module._load_state_dict_pre_hooks:
        return "has state_dict hooks"
    return None


def _is_adapter_wrapper(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _adapter_modules(model: nn.Module) -> Iterator[nn.Module]:
    for wrapper in filter(_is_adapter_wrapper, model.modules()):
        for name, child in wrapper.named_children():
            if name not in ("base_layer", "original_module"):
                yield from child.modules()


def _unregistered_references(model: nn.Module) -> Iterator[object]:
    """What modules hold where torch does not look: in plain lists, tuples and dicts, or as bound methods."""
    waiting = [
        value for module in model.modules() for name, value in vars(module).items() if name != "_modules"
    ]
    seen: set[int] = set()
    while waiting:
        value = waiting.pop()
        if not isinstance(value, list | tuple | dict):
            yield value.__self__ if inspect.ismethod(value) else value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting.extend(value.values() if isinstance(value, dict) else value)


def _reads_values(parent: nn.Module, attribute: str) -> bool:
    kind: type = type(parent)
    # Of PEFT's LoRA wrappers only DoRA reads the values on each call.
    return bool(getattr(parent, "lora_magnitude_vector", None)) or attribute in _weights_read(kind)


@functools.cache
def _weights_read(kind: type) -> frozenset[str]:
    """Each NAME for which a method of the class, other than one that initializes, says `.NAME.weight`."""
    methods = [
        inspect.unwrap(method)
        for ancestor in kind.__mro__
        if ancestor is not nn.Module
        for name, method in vars(ancestor).items()
        if inspect.isfunction(method) and "init" not in name and "reset" not in name
    ]
    return frozenset(
        first.argval
        for method in filter(inspect.isfunction, methods)
        for first, second in pairwise(dis.get_instructions(method))
        if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight"
    )
