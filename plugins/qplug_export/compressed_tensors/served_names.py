"""Says which scheme each layer has, under the names by which transformers, vLLM and SGLang look for it.

The servers join some layers into one of another name, and put the layers of a model without a head under
"model.". SGLang raises for a layer that is neither a target nor ignored, so the commonest scheme is given to
every "Linear", and everything else is named in each of its spellings.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from qplug_export.experts import EXPERTS_TARGET, is_expert

Scheme = dict[str, Any]

# The layers that run as one, with one scheme, and the servers' names for that one.
_FUSED = {
    ("q_proj", "k_proj", "v_proj"): ("qkv_proj",),
    ("query", "key", "value"): ("qkv_proj",),
    ("gate_proj", "up_proj"): ("gate_up_proj",),
    ("q_a_proj", "kv_a_proj_with_mqa"): ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"): ("in_proj_qkvz",),
    ("in_proj_b", "in_proj_a"): ("in_proj_ba",),
}
# transformers pays no heed to `ignore` when it stacks experts. Unless the group that mentions them has 8-bit
# floats, it looks for packed ones, and fills those that it misses with random numbers. With this group it
# takes float weights as they are, and multiplies unpacked integers by their scales. Its target is no layer.
_FLOAT_EXPERTS = {
    "format": "float-quantized",
    "weights": {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel", "dynamic": False},
    "targets": [r"re:.*\.experts$"],
}
# vLLM passes over the codes of gpt-oss's experts, without a word, unless they have its own parameters' names.
_INTERLEAVED = {
    f"{layer}.weight_{role}": f"{stack}_weight_{role}"
    for layer, stack in (("gate_up_proj", "w13"), ("down_proj", "w2"))
    for role in ("packed", "zero_point")
}
_PLAIN = {served: plain for plain, served in _INTERLEAVED.items()}
_EXPERTS_TENSOR = re.compile(r"(.*\.experts\.\d+\.)(.*)")


def interleaved_name(key: str) -> str:
    """Give a tensor's name in a model whose experts hold the gate's and the up projection's rows by turns."""
    return _EXPERTS_TENSOR.sub(lambda match: match[1] + _INTERLEAVED.get(match[2], match[2]), key)


def plain_name(key: str) -> str:
    """Undo `interleaved_name`."""
    return _EXPERTS_TENSOR.sub(lambda match: match[1] + _PLAIN.get(match[2], match[2]), key)


def fused_layers(names: Collection[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the layers among `names` that a server joins, with the names of the joined layer."""
    for parent in dict.fromkeys(name.rpartition(".")[0] for name in names):
        for roles, wholes in _FUSED.items():
            if len(parts := [f"{parent}.{role}" for role in roles if f"{parent}.{role}" in names]) > 1:
                yield parts, [f"{parent}.{whole}" for whole in wholes]


def groups_and_ignored(
    model: Any, schemes: Mapping[str, Scheme], floats: Collection[str], heads: Collection[str]
) -> dict[str, Any]:
    """Give `config_groups` and `ignore`. `floats` names all that a reader may take for a float layer."""
    members = defaultdict(list)
    for name, scheme in schemes.items():
        members[is_expert(name), json.dumps(scheme)].append(name)
    # transformers takes the first group that mentions experts for theirs, and warns of names after "Linear".
    ordered = sorted(members, key=lambda key: (not key[0], len(members[key])))
    commonest = next((key for key in reversed(ordered) if not key[0]), None)
    groups = {}
    if any(is_expert(name) and scheme["format"] == "int-quantized" for name, scheme in schemes.items()):
        groups["experts_by_scale"] = _FLOAT_EXPERTS
    for number, key in enumerate(ordered):
        if key[0]:
            targets = [EXPERTS_TARGET]
        elif key == commonest:
            # A server's head is not of that class.
            targets = ["Linear", *(name for name in members[key] if name in heads)]
        else:
            targets = _spellings(model, members[key])
        groups[f"group_{number}"] = json.loads(key[1]) | {"targets": targets}
    if any(map(is_expert, floats)) and not any(map(is_expert, schemes)):
        groups["float_experts"] = _FLOAT_EXPERTS
    return {"config_groups": groups, "ignore": _ignored(model, floats, schemes)}


def _ignored(model: Any, floats: Iterable[str], compressed: Collection[str]) -> list[str]:
    names = dict.fromkeys(floats)
    blocks = dict.fromkeys(name.partition(".experts.")[0] for name in names if ".experts." in name)
    taken = {name.partition(".experts.")[0] for name in compressed if ".experts." in name}
    # The servers ask for the first expert's gate_proj, up_proj and down_proj, whatever their stored names.
    if taken:
        experts = [rf"re:{re.escape(block)}\.experts\..*" for block in blocks if block not in taken]
    else:
        experts = [r"re:.*\.experts(\..*)?$"] if blocks else []
    single = [name for name in names if ".experts." not in name or name.partition(".experts.")[0] in taken]
    # SGLang ignores each layer whose name merely contains a plain entry.
    listing = "\n".join(_spellings(model, compressed))
    return [
        f"re:{re.escape(name)}$" if name in listing else name for name in _spellings(model, single)
    ] + experts


def _spellings(model: Any, names: Collection[str]) -> list[str]:
    own = [*names, *(whole for _, wholes in fused_layers(set(names)) for whole in wholes)]
    # `AutoModelForCausalLM` loads the language model alone of some models with a tower, such as Qwen3.5.
    own += [name.replace("language_model.", "", 1) for name in own]
    prefixes = ("model", model.base_model_prefix) if model.base_model is model else ()
    return sorted({*own, *(f"{prefix}.{name}" for prefix in prefixes if prefix for name in own)})
