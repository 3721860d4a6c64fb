"""What an export format says about itself for one model. Importing this imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from qplug.codes import Codes

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ExportFormat:
    """The facts by which the core chooses options, counts an export's bytes and writes its model card.

    variants: those worth searching, as users type them. The core adds the options that the format needs.
    layer_bytes: gives the bytes of one weight [N, K], from its codes or its floats. It reads no values.
    float_bytes: gives the bytes of the whole export with no layer compressed, and never fewer.
    fused: each group has globs for the layers that must share one variant, as those that run as one do.
    defaults: by backend, the options that `quantize --backend` gets unless the user typed them.
    exceptions: by backend, the variant that `quantize --backend` gives the layers of a glob in its place.
    float_layers: globs for the layers that stay float unless a variant has `include`.
    serving: Markdown that says how to serve the export.
    also_holds: the less usual codes that it can write. The core refuses the others before it shows them.
    copied_on_disk: what its writer first copies to the disk: the compressed layers, or stacked float experts.
    max_held_bytes: the size up to which its writer holds the whole export in memory.
    """

    variants: Sequence[str]
    layer_bytes: Callable[[Codes | Tensor], int]
    float_bytes: Callable[[], int]
    fused: Sequence[Collection[str]] = ()
    defaults: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    exceptions: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    float_layers: Sequence[str] = ()
    serving: str = ""
    also_holds: Collection[Literal["convolution", "rotation", "sparsity"]] = ()
    copied_on_disk: Collection[Literal["codes", "experts"]] = ()
    max_held_bytes: int = 0


@dataclass(frozen=True)
class ModelCard:
    """An export's card in Markdown, and the facts of it that a file's own metadata may want.

    source: the model's name on the hub, or else that of its folder. licence: as the source's card states it.
    """

    text: str
    source: str
    is_on_hub: bool
    licence: str | None
