"""The bases of the descriptions in `architectures`, by which files are both written and read."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from qplug_export.gguf.places import OnePlus, Place, swapped
from qplug_export.gguf.rotary import is_held, rotary_metadata, rotary_parameters

# A place, its name alone if nothing changes, or the places over which a tensor is split.
Places = dict[str, str | Place | tuple[Place, ...]]
BLOCK = "model.layers.{}."
SCALED_ATTENTION = ("output", "attn_q", "attn_k", "attn_v", "attn_output")
SCALED_FEED_FORWARD = tuple(
    f"ffn_{role}{kind}" for role in ("gate", "up", "down") for kind in ("", "_exps", "_shexp")
)
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class Header:
    """What a file says of its model.

    metadata: the keys of its architecture, without that prefix.
    names: those of its tensors.
    rope_freqs: the tensor "rope_freqs.weight", if it has one.
    """

    metadata: Mapping[str, Any]
    names: Collection[str]
    rope_freqs: Tensor | None = None


class Description:
    """How one file holds a part of a model.

    name: llama.cpp's name for the architecture, with which its keys start.
    sizes, factors: the keys that hold an attribute of the configuration, as an integer and as a float.
    """

    name: str
    sizes: ClassVar[dict[str, str]] = {}
    factors: ClassVar[dict[str, str]] = {}
    config: Any

    def places(self) -> Places:
        """Give the place of each tensor, or of each module's weight and bias. A number is written "{}"."""
        raise NotImplementedError

    def metadata(self) -> dict[str, Any]:
        """Give the file's keys, without the prefix. Python's type of a value decides the file's."""
        sizes = {key: int(getattr(self.config, name)) for key, name in self.sizes.items()}
        return sizes | {key: float(getattr(self.config, name)) for key, name in self.factors.items()}

    def constants(self) -> dict[str, Tensor]:
        """Give the FP32 tensors that follow from the configuration."""
        return {}

    def obstacles(self) -> dict[str, Any]:
        """Name the features that llama.cpp would not run, each with whether the model has it."""
        return {}

    def remarks(self) -> list[str]:
        """Warn of where llama.cpp may compute otherwise than transformers."""
        return []

    def scaled(self) -> Collection[str]:
        """Name the kinds of weight that llama.cpp multiplies by NVFP4's outer scale, as "attn_q" is one."""
        return ()

    def places_of(self, key: str) -> list[Place]:
        """Give the places of a key of the model's state, under their whole names. There may be none.

        Experts are keyed one by one, as in "model.layers.0.mlp.experts.3.down_proj.weight", with the shape
        [N, K]. `expert_of` says which of a place's stack that is.
        """
        pattern, suffix = _NUMBER.sub("{}", key.replace("model.language_model.", "model.")), ""
        if pattern not in self._places and pattern.endswith((".weight", ".bias")):
            pattern, dot, role = pattern.rpartition(".")
            suffix = dot + role
        found = self._places.get(pattern, ())
        places = found if isinstance(found, tuple) else [Place(found) if isinstance(found, str) else found]
        return [replace(each, name=each.name.format(*_NUMBER.findall(key)) + suffix) for each in places]

    @cached_property
    def _places(self) -> Places:
        return self.places()


class Projector(Description):
    """A vision tower and what joins it to the language model, which llama.cpp reads from a second file.

    kind: llama.cpp's name for it.
    modules: the names of those parts in the model.
    usual_statistics: the mean and the deviation by which its family normalizes pixels.
    """

    name = "clip"
    kind: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    sizes: ClassVar[dict[str, str]] = {
        "vision.block_count": "num_hidden_layers",
        "vision.embedding_length": "hidden_size",
        "vision.feed_forward_length": "intermediate_size",
        "vision.attention.head_count": "num_attention_heads",
        "vision.patch_size": "patch_size",
    }
    usual_statistics: ClassVar[tuple[float, float]] = (0.5, 0.5)

    def __init__(self, config: Any, images: Any) -> None:
        """`images` is the model's image processor, or `None` for its family's usual one."""
        self.whole, self.config, self.images = config, config.vision_config, images

    def metadata(self) -> dict[str, Any]:
        mean, deviation = self.usual_statistics
        if (images := self.images) is not None:
            mean, deviation = (images.image_mean, images.image_std) if images.do_normalize else (0, 1)
        return super().metadata() | {
            "has_vision_encoder": True,
            "use_gelu": True,
            "projector_type": self.kind,
            "vision.projection_dim": self.whole.text_config.hidden_size,
            "vision.image_mean": torch.tensor(mean).float().expand(3).tolist(),
            "vision.image_std": torch.tensor(deviation).float().expand(3).tolist(),
        }

    def remarks(self) -> list[str]:
        guess = "gguf got no image processor, so it normalizes pixels as this family usually does"
        return [guess] * (self.images is None)


class Architecture(Description):
    """A language model. As it stands this describes what most of them share with Llama.

    classes: transformers' classes that it holds. A file is read as the first.
    unused_modules: the parts of those classes that no file holds.
    projector: describes the vision tower of a class that has one.
    scales_feed_forward: whether llama.cpp applies NVFP4's outer scale there, as well as in attention.
    visible_tokens: special tokens that llama.cpp's chat parser must see in the text.
    """

    classes: ClassVar[tuple[str, ...]] = ()
    unused_modules: ClassVar[tuple[str, ...]] = ()
    projector: ClassVar[type[Projector] | None] = None
    scales_feed_forward: ClassVar[bool] = False
    visible_tokens: ClassVar[Sequence[str]] = ()
    sizes: ClassVar[dict[str, str]] = {
        "vocab_size": "vocab_size",
        "context_length": "max_position_embeddings",
        "block_count": "num_hidden_layers",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
    }
    factors: ClassVar[dict[str, str]] = {"attention.layer_norm_rms_epsilon": "rms_norm_eps"}

    def __init__(self, config: Any) -> None:
        self.whole, self.config = config, config.get_text_config()

    @classmethod
    def of(cls, config: Any) -> Architecture:
        """Give the description by which a model of one of `classes` is written."""
        return cls(config)

    @property
    def head_size(self) -> int:
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    @property
    def rope(self) -> Mapping[str, Any]:
        """The parameters of the rotary embedding in the layers that see the whole text."""
        rope = self.config.rope_parameters
        return rope.get("full_attention", rope)  # type: ignore[no-any-return]

    def places(self) -> Places:
        return {
            "model.embed_tokens": "token_embd",
            "model.norm": "output_norm",
            "lm_head": "output",
            BLOCK + "input_layernorm": "blk.{}.attn_norm",
            **{BLOCK + f"self_attn.{role}_proj": f"blk.{{}}.attn_{role}" for role in "qkv"},
            **{BLOCK + f"self_attn.{role}_norm": f"blk.{{}}.attn_{role}_norm" for role in "qk"},
            BLOCK + "self_attn.o_proj": "blk.{}.attn_output",
            BLOCK + "post_attention_layernorm": "blk.{}.ffn_norm",
            **gated("mlp"),
        }

    def metadata(self) -> dict[str, Any]:
        context = self.config.max_position_embeddings
        window = (
            None if "attention.sliding_window" in self.sizes else getattr(self.config, "sliding_window", None)
        )
        return super().metadata() | {
            # An architecture that has no sliding window in llama.cpp needs none within that window's length.
            "context_length": min(window or context, context),
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "rope.dimension_count": self.head_size,
            **rotary_metadata(self.rope),
        }

    def obstacles(self) -> dict[str, Any]:
        activation = getattr(self.config, "hidden_act", "silu")
        return {
            f"the activation {activation}": activation not in ("silu", "swish"),
            "attention to later tokens": not getattr(self.config, "is_causal", True),
            "biases": getattr(self.config, "attention_bias", False),
            "a partial rotary embedding": self.rope.get("partial_rotary_factor", 1) != 1,
            f"this {self.rope['rope_type']} rotary scaling": not self.holds_rotary_scaling(),
        }

    def scaled(self) -> Collection[str]:
        return SCALED_ATTENTION + SCALED_FEED_FORWARD * self.scales_feed_forward

    def holds_rotary_scaling(self) -> bool:
        return is_held(self.rope)

    def leaves_out(self, key: str) -> bool:
        """Return whether llama.cpp does without a tensor of the model or its checkpoint that has no place."""
        return key.startswith(self.unused_modules)

    def draft_key(self, key: str) -> str | None:
        """Key a checkpoint's tensor for multi-token prediction as one of a block after the model's last."""
        return None

    @classmethod
    def reads(cls, name: str, header: Header) -> bool:
        """Return whether this describes a file of the architecture `name`."""
        return name == cls.name and bool(header.metadata.get("expert_count")) == ("expert_count" in cls.sizes)

    @classmethod
    def settings(cls, header: Header) -> dict[str, Any]:
        """Give the arguments of the configuration of a file's model. This undoes `metadata`."""
        metadata = header.metadata
        return {name: metadata[key] for key, name in (cls.sizes | cls.factors).items() if key in metadata} | {
            "num_hidden_layers": metadata["block_count"] - metadata.get("nextn_predict_layers", 0),
            "head_dim": head_size_in(header),
            "tie_word_embeddings": "output.weight" not in header.names,
            "rope_parameters": rotary_parameters(metadata),
        }


def expert_of(key: str) -> int | None:
    numbers = _NUMBER.findall(key)
    return int(numbers[1]) if len(numbers) > 1 else None


def head_size_in(header: Header) -> int:
    metadata = header.metadata
    usual = metadata["embedding_length"] // metadata["attention.head_count"]
    return int(metadata.get("attention.key_length", usual))


def gated(module: str, suffix: str = "") -> Places:
    """Give the places of a block's gated feed-forward module."""
    return {f"{BLOCK}{module}.{role}_proj": f"blk.{{}}.ffn_{role}{suffix}" for role in ("gate", "up", "down")}


def routed(router: str, experts: str, width: int, *, is_interleaved: bool = False) -> Places:
    """Give the places of a block's router and experts, each of which has `width` rows of gate and of up."""
    gate, up = (swapped(width, 2) if is_interleaved else torch.arange(2 * width)).chunk(2)
    return {
        # Rounding the router's input to 16 bits would change some of its picks.
        BLOCK + router: Place("blk.{}.ffn_gate_inp", is_wide=True),
        f"{BLOCK}{experts}.{{}}.gate_up_proj": (
            Place("blk.{}.ffn_gate_exps", gate),
            Place("blk.{}.ffn_up_exps", up),
        ),
        f"{BLOCK}{experts}.{{}}.down_proj": "blk.{}.ffn_down_exps",
    }


def drafting() -> Places:
    """Give the places of what a block for multi-token prediction has beyond an ordinary one."""
    parts = ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.norm", "shared_head.head")
    return {BLOCK + part: "blk.{}.nextn." + part.replace(".", "_") for part in parts}


def offset_norms(places: Places) -> Places:
    """Add 1 to the norms among these, for a family that does so when it runs."""
    return {
        key: Place(place, steps=(OnePlus(),)) if isinstance(place, str) and key.endswith("norm") else place
        for key, place in places.items()
    }


def layer_types(count: int, period: int, other: str) -> list[str]:
    """Give each `period`th layer full attention, which is the only pattern that most architectures know."""
    return [other if number % period else "full_attention" for number in range(1, count + 1)]


def period_of(types: Sequence[str], other: str) -> int | None:
    """Undo `layer_types`."""
    periods = range(1, len(types) + 2)
    return next((each for each in periods if layer_types(len(types), each, other) == list(types)), None)
