"""Builds a model from another tool's checkpoint, one tensor at a time."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qplug.checkpoint import libraries, unused_tensors
from qplug.checkpoint.manifest import ModelEntry
from qplug.checkpoint.reading.adoption import Adopter, misshapen
from qplug.checkpoint.reading.places import Places, decoded
from qplug.checkpoint.reading.rows import join_rows
from qplug.codes import Codes
from qplug.compress.filters import departure_from_plain
from qplug.compress.holders import opened, opened_as_saved
from qplug.compress.replace import fuse_model
from qplug.compress.walk import Site, find_layers, is_conv1d
from qplug.errors import CheckpointError, one_line
from qplug.layers.label import label_of
from qplug.layers.table import ROWS, is_plain_table
from qplug.stored_model import StoredModel

Stored = Tensor | Codes


def assemble(stored: StoredModel, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    """Give the model in evaluation mode, with a compressed layer for each weight that came as codes."""
    dtype = dtype or getattr(stored.config, "dtype", None) or stored.dtype
    model = _skeleton(
        stored.config, dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    ).eval()
    if stored.generation_config is not None:
        model.generation_config = stored.generation_config
    _Assembly(model, stored, device).run()
    fuse_model(model.to(device))
    for warning in stored.warnings:
        warnings.warn(warning, stacklevel=3)
    return model  # type: ignore[no-any-return]


def _skeleton(config: Any, dtype: torch.dtype) -> Any:
    if isinstance(config, Mapping):
        return libraries.diffusers_skeleton(config, dtype)
    if not config.architectures:
        raise CheckpointError('the configuration names no class; set "architectures" in config.json')
    kind = libraries.model_class(ModelEntry("transformers", config.architectures[0], ".", None))
    config = copy.deepcopy(config)
    config.dtype = dtype
    return libraries.transformers_skeleton(kind, config)


class _Assembly:
    def __init__(self, model: Any, stored: StoredModel, device: torch.device) -> None:
        self._model, self._tensors, self._device = model, stored.tensors, device
        self._places, self._adopter = Places(model, stored.tensors), Adopter(device)
        self._sites = {name: site for site in find_layers(model).values() for name in site.names}
        # A model of diffusers has no ties, and its skeleton's dtypes are final.
        self._wide = () if isinstance(stored.config, Mapping) else model._get_dtype_plan(model.dtype)
        self._waiting = set(model.state_dict())
        self._decoded: list[str] = []

    def run(self) -> None:
        unused = {name: each for name in self._places.unplaced if (each := self._unplaced(name)) is not None}
        ties = self._ties()
        # A compressed layer takes its bias as it is made.
        for conversion in sorted(
            self._places.conversions.values(), key=lambda each: "bias" not in each.target
        ):
            stored = {name: self._read(name) for name in conversion.patterns}
            first, has_codes = next(iter(stored)), any(isinstance(each, Codes) for each in stored.values())
            for target, value in conversion.apply(stored, self._model).items():
                if has_codes and isinstance(value, Tensor):
                    self._decoded.append(first)
                self._put(target, value, first, [name for name, source in ties.items() if source == target])
        for stack, parts in self._places.experts.items():
            self._put_experts(stack, parts)
        self._check_complete()
        self._settle_ties()
        unused_tensors.keep(self._model, unused)
        if self._decoded:
            warnings.warn(
                f"{len(self._decoded)} compressed tensors, such as {self._decoded[0]!r}, were decoded to "
                "floats, since the model does not use them as plain linear layers",
                stacklevel=2,
            )

    def _read(self, name: str) -> Stored:
        try:
            value = self._tensors[name]()
        except (ValueError, RuntimeError, OSError) as error:
            raise CheckpointError(f"cannot read {name!r}: {one_line(error)}") from error
        if isinstance(value, Tensor):
            if value.is_floating_point() and value.itemsize > 1 and value.numel() and value.max().isnan():
                raise CheckpointError(f"{name!r} holds NaN, so the checkpoint is damaged; fetch it again")
            return value
        if not all(each is None or each.float().isfinite().all() for each in (value.scales, value.minimums)):
            raise CheckpointError(f"the scales of {name!r} hold NaN or inf, so the checkpoint is damaged")
        return value

    def _unplaced(self, name: str) -> Tensor | None:
        """Give a tensor that the model's class is known to pass over, such as one of a head that drafts."""
        if unused_tensors.is_constant(name):
            return None
        target, passed_over = self._places.unplaced[name], self._model._keys_to_ignore_on_load_unexpected
        if any(re.search(each, target) or re.search(each, name) for each in passed_over or ()):
            value = self._read(name)
            return value if isinstance(value, Tensor) else decoded(value).to(self._model.dtype)
        # AutoGPTQ gives every layer a bias.
        if name.endswith(".bias") and not decoded(self._read(name)).any():
            return None
        raise CheckpointError(
            f"{type(self._model).__name__} has no place for {name!r}, and qplug will not drop it"
        )

    def _ties(self) -> dict[str, str]:
        """For each tied tensor that the checkpoint lacks, the one that it has."""
        stored, ties = self._places.conversions, getattr(self._model, "all_tied_weights_keys", {})
        given = {source: target for target, source in ties.items() if target in stored}
        given |= {source: source for source in ties.values() if source in stored}
        pairs = [*ties.items(), *((source, source) for source in ties.values())]
        return {name: given[source] for name, source in pairs if name not in stored and source in given}

    def _put(self, target: str, value: Stored, stored_name: str, tied: Sequence[str]) -> None:
        self._waiting -= {target, *tied}
        if isinstance(value, Codes) and self._put_codes([target, *tied], value, stored_name):
            return
        owner, _, attribute = target.rpartition(".")
        module = self._model.get_submodule(owner)
        if isinstance(value, Codes):
            self._decoded.append(stored_name)
            value = decoded(value).T if is_conv1d(module) else decoded(value)
        tensor = self._fitted(value, getattr(module, attribute), target, stored_name)
        for name in (target, *tied):
            owner, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(owner), attribute, tensor)

    def _fitted(self, value: Tensor, blank: Tensor, target: str, stored_name: str) -> Tensor:
        """Give a copy that can take the place of `blank`."""
        # GGUF drops leading axes of length 1.
        value = value.view(blank.shape) if (1, *value.shape) == blank.shape else value
        if value.shape != blank.shape:
            raise misshapen(stored_name, value.shape, blank.shape)
        if blank.is_floating_point() and (not value.is_floating_point() or value.itemsize == 1):
            raise CheckpointError(
                f"{stored_name!r} is {value.dtype}, but the checkpoint has no scales for it"
            )
        is_wide = blank.is_floating_point() and any(re.search(each, target) for each in self._wide)
        dtype = torch.float32 if is_wide else blank.dtype
        tensor = value.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)
        return nn.Parameter(tensor, blank.requires_grad) if isinstance(blank, nn.Parameter) else tensor

    def _put_codes(self, names: Sequence[str], codes: Codes, stored_name: str) -> bool:
        """Make one layer for all the tied `names`, unless one of them is not a plain layer's or table's."""
        owners = [name.removesuffix(".weight") for name in names]
        if not all(name.endswith(".weight") for name in names):
            return False
        tables = [owner for owner in owners if is_plain_table(self._model.get_submodule(owner))]
        layers = [self._sites.get(owner) for owner in owners if owner not in tables]
        if any(site is None or not _is_plain_linear(site.module) for site in layers):
            return False
        if layers[1:] or (
            tables and any(site and site.module._parameters.get("bias") is not None for site in layers)
        ):
            return False
        if not tables:
            self._adopt(self._sites[owners[0]], codes, stored_name)
            return True
        first, *others = (f"{owner}.{ROWS}" if owner in tables else owner for owner in owners)
        with opened_as_saved(self._model, [first], dict.fromkeys(others, first)):
            site = next(site for site in find_layers(self._model).values() if first in site.names)
            self._adopt(site, codes, stored_name)
        return True

    def _adopt(self, site: Site, codes: Codes, stored_name: str) -> None:
        if (bias := site.module._parameters.get("bias")) is not None and bias.is_meta:
            raise _missing(f"{site.name}.bias")
        self._adopter.adopt(site, codes, stored_name)

    def _put_experts(self, stack: str, parts: Mapping[str, Sequence[str | None]]) -> None:
        """Each expert is read and packed before the next. Experts that are all float are stacked again."""
        module = self._model.get_submodule(stack)
        blanks, is_interleaved = dict(module._parameters), not getattr(module, "is_concatenated", True)
        floats: dict[str, list[Tensor]] = {}
        with opened(module, tables=False):
            for inner, site in find_layers(module).items():
                layer, projection = site.module, inner.partition(".")[2]
                for role in ("bias", "weight"):
                    parameter = projection + "_bias" * (role == "bias")
                    if (blank := layer._parameters[role]) is None or not blank.is_meta:
                        continue
                    names = [name for name in parts.get(f"{inner}.{role}", ()) if name]
                    if not names or len(names) < len(parts[f"{inner}.{role}"]):
                        raise _missing(
                            f"the other half of {names[0]}" if names else f"{stack}.{inner}.{role}"
                        )
                    value = self._joined(names, is_interleaved)
                    if isinstance(value, Codes):
                        self._adopter.adopt(site, value, names[0])
                    else:
                        setattr(layer, role, self._fitted(value, blank, f"{stack}.{parameter}", names[0]))
                        floats.setdefault(parameter, []).append(getattr(layer, role))
        self._waiting -= {f"{stack}.{name}" for name in blanks}
        for name in floats.keys() & module._parameters.keys():
            stacked = torch.stack(floats.pop(name))
            # Llama 4's experts have no such attribute, and are transposed.
            if stacked.ndim == 3 and getattr(module, "is_transposed", True):
                stacked = stacked.mT.contiguous()
            setattr(module, name, nn.Parameter(stacked, blanks[name].requires_grad))

    def _joined(self, names: Sequence[str], is_interleaved: bool) -> Stored:
        """Read one projection of an expert, which may be stored as its gate and its up half."""
        halves = list(map(self._read, names))
        if len(halves) == 1:
            return halves[0]
        gate, up = (each.shape if isinstance(each, Tensor) else each.values.shape for each in halves)
        if gate != up:
            raise CheckpointError(f"{names[0]!r} has the shape {list(gate)}, but {names[1]!r} has {list(up)}")
        coded = [each for each in halves if isinstance(each, Codes)]
        rows = torch.arange(2 * gate[0]).view(2, -1).T.flatten() if is_interleaved else slice(None)
        if len(coded) == 2 and (joined := join_rows(coded)) is not None:
            return joined.map_rows(lambda each: each[rows])
        if coded:
            raise CheckpointError(
                f"{names[0]!r} and {names[1]!r} run as one layer, but differ in their scheme"
            )
        return torch.cat(list(map(decoded, halves)))[rows]

    def _check_complete(self) -> None:
        """Buffers that the class may do without have kept the values that it gave them."""
        optional, buffers = (
            getattr(self._model, "_keys_to_ignore_on_load_missing", None) or (),
            dict(self._model.named_buffers()),
        )
        for name in sorted(self._waiting):
            owner, _, attribute = name.rpartition(".")
            is_optional = unused_tensors.is_constant(name) or any(re.search(each, name) for each in optional)
            is_shared = (
                name not in buffers and not getattr(self._model.get_submodule(owner), attribute).is_meta
            )
            if not (is_shared or (name in buffers and is_optional)):
                raise _missing(name)

    def _settle_ties(self) -> None:
        """Tie what was stored twice with equal values, and have the configuration say so if they differ."""
        model = self._model
        for target, source in list(getattr(model, "all_tied_weights_keys", {}).items()):
            (head, attribute), (table, name) = (
                (model.get_submodule(each.rpartition(".")[0]), each.rpartition(".")[2])
                for each in (target, source)
            )
            own, other = head._parameters.get(attribute), table._parameters.get(name)
            if own is not None and other is not None and (own is other or torch.equal(own, other)):
                setattr(head, attribute, other)
            else:
                del model.all_tied_weights_keys[target]
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _is_plain_linear(module: nn.Module) -> bool:
    return not (isinstance(module, nn.Conv2d) or label_of(module) or departure_from_plain(module))


def _missing(name: str) -> CheckpointError:
    return CheckpointError(f"the checkpoint lacks {name!r}, which the configuration needs; fetch it again")
