"""Joins a variant to its backend: loads the plugin and checks the options against what it describes."""

from __future__ import annotations

import importlib.machinery
import importlib.util
from dataclasses import dataclass
from typing import Any

from qplug.errors import PluginError, UsageError, one_line, suggest
from qplug.records import Backend, Requirement
from qplug.registry import BACKENDS, Plugin, load_plugin
from qplug.variants.options import CoreOptions, build_options, option_names
from qplug.variants.syntax import Variant, parse_variant


@dataclass(frozen=True)
class ResolvedVariant:
    """A variant that is ready to run. `options` is the backend's own dataclass, or `None` if it has none."""

    variant: Variant
    plugin: Plugin
    description: Backend
    options: Any
    core: CoreOptions

    @property
    def exports(self) -> bool:
        return exports(self.plugin)

    @property
    def missing(self) -> str | None:
        return missing_libraries(self.description)


def exports(plugin: Plugin) -> bool:
    """Whether a backend writes a whole model for another runtime, and does not replace layers."""
    return plugin.implements("qplug_export_model")


def describe_backend(plugin: Plugin) -> Backend:
    if not (exports(plugin) or plugin.implements("qplug_quantize_layer")):
        raise PluginError(
            f"the backend {plugin.name!r} has neither qplug_quantize_layer nor qplug_export_model; "
            "mark one with @qplug.hookimpl"
        )
    try:
        description = plugin.hook.qplug_describe_backend()
    except Exception as error:
        raise PluginError(f"the backend {plugin.name!r} cannot describe itself: {one_line(error)}") from error
    if description is None:
        return Backend()
    if not isinstance(description, Backend):
        raise PluginError(f"qplug_describe_backend of {plugin.name!r} must return a qplug.Backend")
    return description


def missing_libraries(description: Backend) -> str | None:
    """What a backend lacks here, with the commands that install it. Imports none of the libraries."""
    lacking = [need for need in description.requires if not _is_installed(need)]
    return "; ".join(f"needs {need.module}: {need.install}" for need in lacking) or None


def resolve_variant(variant: str | Variant) -> ResolvedVariant:
    """Raises `UsageError` for a wrong name or value, and `PluginError` for a broken plugin."""
    if isinstance(variant, str):
        variant = parse_variant(variant)
    plugin = load_plugin(BACKENDS, variant.backend)
    description = describe_backend(plugin)
    own_names = option_names(description.options)
    # A backend's own option wins over a core option of the same name, so that the core can gain options.
    core_names = [] if exports(plugin) else [n for n in option_names(CoreOptions) if n not in own_names]
    for name in variant.options:
        if name not in own_names + core_names:
            hint = suggest(name, own_names + core_names) if own_names or core_names else "it takes none"
            raise UsageError(f"{variant.backend} has no option {name!r}; {hint}")
    core_values = {name: value for name, value in variant.options.items() if name in core_names}
    try:
        options = description.options and build_options(description.options, variant.options)
        core = build_options(CoreOptions, core_values)
    except UsageError as error:
        raise UsageError(f"{variant.text}: {error}") from error
    if core.recover and not plugin.implements("qplug_make_trainable"):
        raise UsageError(f"{variant.text}: {variant.backend} has no trainable layers; leave out recover")
    return ResolvedVariant(variant, plugin, description, options, core)


def _is_installed(need: Requirement) -> bool:
    package, *submodules = need.module.split(".")
    spec = importlib.util.find_spec(package)
    # `find_spec` would import a submodule's package.
    for name in submodules:
        folders = spec and spec.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(name, folders) if folders else None
    return spec is not None
