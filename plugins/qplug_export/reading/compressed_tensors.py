"""The layers of compressed-tensors, as llmcompressor writes them."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

import qplug
from qplug_export.compressed_tensors.schemes import from_tensors
from qplug_export.reading.folder import Readers, TensorFolder, required, unhonoured
from qplug_export.reading.integers import order_of_groups

Scheme = Mapping[str, Any]

_MARKS = ("weight_packed", "weight_scale")
_OTHERS = (
    *("weight", "weight_shape", "weight_zero_point", "weight_global_scale"),
    *("weight_g_idx", "input_global_scale"),
)
_FP8_BLOCK = 128


def tensors(folder: TensorFolder, settings: Mapping[str, Any]) -> Readers:
    _check(settings)
    schemes = list((settings.get("config_groups") or {}).values())
    warn_once = functools.cache(functools.partial(warnings.warn, stacklevel=1))

    def unpack(layer: str, stored: Mapping[str, Tensor]) -> qplug.Codes:
        scheme, codes = _read_layer(_candidates(layer, schemes), stored)
        if (inputs := scheme.get("input_activations")) and not _rounds_alike(codes, inputs):
            warn_once(
                f"the checkpoint also rounds inputs to {_describe(inputs)}, and qplug leaves them as they "
                "are, so its figures and exports hold for the weights alone"
            )
            codes = replace(codes, rounds_inputs=False)
        return _with_order(codes, stored)

    return folder.with_layers(unpack, _MARKS, _OTHERS)


def _check(settings: Mapping[str, Any]) -> None:
    if cache := settings.get("kv_cache_scheme"):
        raise unhonoured(f"the kv_cache_scheme, which rounds keys and values to {_describe(cache)}")
    for name in ("transform_config", "moe_sparsity_config"):
        if settings.get(name):
            raise unhonoured(f"the checkpoint's {name}")
    # Zeros that are stored as such need nothing.
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unhonoured(f"the sparse format {sparsity!r}")
    for name, scheme in (settings.get("config_groups") or {}).items():
        if not isinstance(scheme, Mapping):
            raise unhonoured(f"the scheme {name!r}, which the configuration does not spell out")
        if (storage := scheme.get("format") or settings.get("format")) in ("dense", "marlin-24"):
            raise unhonoured(f"the format {storage!r} of {name}")
        if outputs := scheme.get("output_activations"):
            raise unhonoured(f"the output_activations of {name}, which round to {_describe(outputs)}")
        if (inputs := scheme.get("input_activations")) and not inputs.get("dynamic"):
            raise unhonoured(f"the static input_scale of {name}, which rounds inputs to {_describe(inputs)}")


def _describe(numbers: Mapping[str, Any]) -> str:
    shift = "" if numbers.get("symmetric", True) else " with zero points"
    return f"{numbers.get('type', 'int')}{numbers.get('num_bits', 8)} by {numbers.get('strategy')}{shift}"


def _candidates(layer: str, schemes: list[Scheme]) -> list[Scheme]:
    """A name goes before a pattern, and that before a class, which only the tensors can confirm.

    Targets may name the layers as the model does and not as the file, so a lone scheme holds for all.
    """
    tests = (
        lambda target: target == layer,
        lambda target: target.startswith("re:") and re.match(target.removeprefix("re:"), layer),
        lambda target: target == "Embedding" and re.search("emb|wte", layer.rpartition(".")[2]),
        lambda target: target == "Linear",
        lambda target: target.isidentifier() and target[0].isupper(),
    )
    ranks = ([each for each in schemes if any(map(test, each.get("targets", ())))] for test in tests)
    return next(filter(None, ranks), schemes if len(schemes) == 1 else [])


def _read_layer(candidates: list[Scheme], stored: Mapping[str, Tensor]) -> tuple[Scheme, qplug.Codes]:
    errors = []
    for scheme in candidates:
        try:
            return scheme, from_tensors(scheme, stored)
        except qplug.FormatError as error:
            errors.append(error)
    raise errors[0] if errors else ValueError("none of the config_groups targets it")


def _rounds_alike(codes: qplug.Codes, inputs: Mapping[str, Any]) -> bool:
    """Whether the scheme is that of `int8`, `fp8` or `fp8:block=128`."""
    groups = (None,) if codes.format.is_integer else (None, _FP8_BLOCK)
    is_symmetric = inputs.get("symmetric", True) and not codes.format.zero_point
    return bool(codes.rounds_inputs and is_symmetric and codes.group in groups)


def _with_order(codes: qplug.Codes, stored: Mapping[str, Tensor]) -> qplug.Codes:
    """The codec has taken the columns' groups to be runs, which `weight_g_idx` may deny."""
    if "weight_g_idx" not in stored:
        if (
            not codes.format.zero_point
            and "weight_zero_point" in stored
            and stored["weight_zero_point"].float().any()
        ):
            raise ValueError('its scheme is symmetric, but it has a "weight_zero_point"')
        return codes
    groups = required(stored, "weight_g_idx", codes.values.shape[1], dtype=stored["weight_g_idx"].dtype)
    # A layer that was never calibrated has -1 throughout.
    if (groups == -1).all() or (order := order_of_groups(groups, codes.group, "weight_g_idx")) is None:
        return codes
    if codes.zero_points is None:
        return replace(codes, values=codes.values[:, order], input_order=order)
    shift = codes.for_each_feature(codes.zero_points)
    return replace(codes, values=(codes.values + shift)[:, order] - shift, input_order=order)
