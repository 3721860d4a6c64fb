"""Finds plugins by entry point. Each is loaded alone, so that a broken one cannot stop the others."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pluggy

from qplug import hookspecs
from qplug.errors import PluginError, UsageError, one_line, suggest

BACKENDS = "qplug.backends"
BACKEND_ALIASES = "qplug.backend_aliases"
MODELS = "qplug.models"
METRICS = "qplug.metrics"
FUSIONS = "qplug.fusions"
FORMATS = "qplug.formats"
READERS = "qplug.readers"
RUNTIMES = "qplug.runtimes"
REPORTS = "qplug.reports"

_NOUNS = {
    BACKENDS: "backend",
    MODELS: "model plugin",
    METRICS: "metric plugin",
    FUSIONS: "fusion plugin",
    FORMATS: "export format",
    READERS: "reader",
    RUNTIMES: "runtime",
    REPORTS: "report layout",
}


@dataclass(frozen=True)
class Plugin:
    """A plugin is one loaded entry point, in a plugin manager that holds nothing else."""

    name: str
    package: str
    version: str
    manager: pluggy.PluginManager

    @property
    def hook(self) -> pluggy.HookRelay:
        return self.manager.hook

    def implementations(self, hook_name: str) -> list[pluggy.HookImpl]:
        caller: pluggy.HookCaller = getattr(self.hook, hook_name)
        return caller.get_hookimpls()

    def implements(self, hook_name: str) -> bool:
        return bool(self.implementations(hook_name))


def plugin_names(group: str) -> list[str]:
    """List the installed plugins of a group in alphabetical order, without importing them."""
    return sorted(_entry_points(group).names)


def _entry_points(group: str) -> importlib.metadata.EntryPoints:
    """Listing them reads every package's metadata, so that is done again only after an installation."""
    folders = [path.stat() for path in map(Path, sys.path) if os.path.exists(path)]  # noqa: PTH110
    state = (*sys.path, *((each.st_ino, each.st_mtime_ns) for each in folders))
    # The function is part of the key, since a plugin's tests may put their own in its place.
    return _listed(importlib.metadata.entry_points, group, state)


@functools.lru_cache(maxsize=32)
def _listed(
    entry_points: Callable[..., importlib.metadata.EntryPoints], group: str, state: object
) -> importlib.metadata.EntryPoints:
    return entry_points(group=group)


# Reading every package's metadata takes about 20 ms, and a benchmark parses a variant for each of its cells.
@functools.cache
def backend_aliases() -> dict[str, str]:
    """Map each other name of a backend to the backend's own name, without importing any plugin.

    An alias is an entry point with the same target as its backend's. A backend's own name wins over an alias.
    """
    installed = importlib.metadata.entry_points()
    backends = installed.select(group=BACKENDS)
    by_target = {backend.value: backend.name for backend in backends}
    return {
        alias.name: by_target[alias.value]
        for alias in installed.select(group=BACKEND_ALIASES)
        if alias.value in by_target and alias.name not in backends.names
    }


def find_entry_point(group: str, name: str) -> importlib.metadata.EntryPoint:
    """Find the one entry point with this name, without importing it."""
    matches = list(_entry_points(group).select(name=name))
    if not matches:
        raise UsageError(f"unknown {_NOUNS[group]} {name!r}; {suggest(name, plugin_names(group))}")
    if len(matches) > 1:
        packages = " and ".join(sorted(package_of(match)[0] for match in matches))
        raise PluginError(f"{packages} both provide the {_NOUNS[group]} {name!r}; uninstall one")
    return matches[0]


def package_of(entry_point: importlib.metadata.EntryPoint) -> tuple[str, str]:
    """Return the name and version of the distribution that declares an entry point."""
    return _name_and_version(entry_point.dist) if entry_point.dist else ("unknown", "unknown")


@functools.lru_cache(maxsize=32)
def _name_and_version(distribution: importlib.metadata.Distribution) -> tuple[str, str]:
    return distribution.name, distribution.version


def load_plugin(group: str, name: str) -> Plugin:
    """Import one plugin and check its hooks. Raises `UsageError` if unknown and `PluginError` if broken."""
    return _loaded(find_entry_point(group, name))


def load_plugins(group: str) -> Iterator[Plugin | PluginError]:
    """Import a group's plugins one by one, in alphabetical order. A broken one comes as its error."""
    for entry_point in sorted(_entry_points(group), key=lambda each: each.name):
        try:
            yield _loaded(entry_point)
        except PluginError as error:
            yield error


def _loaded(entry_point: importlib.metadata.EntryPoint) -> Plugin:
    group, name = entry_point.group, entry_point.name
    package, version = package_of(entry_point)
    try:
        manager = _manager_for(entry_point.value)
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"the {_NOUNS[group]} {name!r} of {package} failed to load: {one_line(error)}"
        ) from error
    return Plugin(name, package, version, manager)


@functools.cache
def _manager_for(target: str) -> pluggy.PluginManager:
    manager = pluggy.PluginManager("qplug")
    manager.add_hookspecs(hookspecs)
    manager.register(importlib.metadata.EntryPoint("plugin", target, "qplug").load())
    # Turns a misspelled hook into an error, where it would otherwise never be called.
    manager.check_pending()
    return manager
