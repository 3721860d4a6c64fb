"""A compressed layer's runner, and the means to forget it as soon as the layer's tensors are replaced."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor

from qplug.layers.snapshot import Addresses

Decoding = Literal["once", "on every call"]
# In bytes, of a runner's input.
ALIGNMENT = 16

with torch.inference_mode(False):
    NEVER_CHANGES = torch.empty(0, device="cpu")


class Runner(Protocol):
    """What computes a layer's output, bias included, in the dtype of the input.

    The input is FP16, BF16 or FP32 (not always the dtype of the bias), on the device of the layer's tensors,
    not empty, and 16-byte aligned. For a linear layer it is a contiguous [..., K]. For a convolution it is
    [B, C, H, W], contiguous in either memory format. Autocast is off, and no gradient is wanted.

    A runner that holds copies of the layer's tensors gives their size in an attribute `extra_bytes`. One
    that only decodes its weight and multiplies may set `decodes_on_every_call`, to spare calibration. One
    that can take on the work around it has a method `fuse`, which `qplug_kernels.steps` describes.
    One whose copy can stand in for the layer's `releasable` buffer has a method `restore` to rebuild it.

    Several threads may call a runner at once. It should hold tensors and not the layer, so that a dropped
    layer is freed at once. After writing into a buffer by hand, call the layer's `reset_runner`.
    """

    @property
    def implementation(self) -> str:
        """The name that reports show. One that starts with "reference" marks a path not meant for speed."""

    def __call__(self, input: Tensor, /) -> Tensor: ...


class Edits:
    """Counts what is done to the compressed layers of all models, so that one look tells that nothing was."""

    count: ClassVar[int] = 0


class RunnerCache:
    """The runner, and what must still hold for it to be used. `device` is `None` while there is none.

    Threads that build a runner or fuse one hold `lock`. A call reads the cache without it.
    """

    __slots__ = (
        "addresses",
        "bias",
        "bias_version",
        "decoding",
        "device",
        "fusion",
        "keeps_buffers",
        "lock",
        "runner",
    )

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.keeps_buffers = False
        self.set_decoding(None)

    def set_decoding(self, decoding: Decoding | None) -> None:
        self.decoding = decoding
        self.clear()

    def clear(self) -> None:
        self.runner: Any = None
        Edits.count += 1
        # The last request to fuse, and the runner's answer.
        self.fusion: tuple[object, Any] = (None, None)
        self.device: torch.device | None = None
        self.bias = NEVER_CHANGES
        self.bias_version = 0
        self.addresses = Addresses()

    def is_stale(self) -> bool:
        return self.device is None or self.bias._version != self.bias_version or not self.addresses.hold()

    def fill(
        self, runner: Runner, device: torch.device, bias: Tensor | None, buffers: Iterable[Tensor | None]
    ) -> None:
        # The runner comes first, because another thread may call it as soon as the rest says that it is good.
        replaced, self.runner = self.runner, runner
        Edits.count += replaced is not None
        self.fusion = (None, None)
        # A runner may hold a copy of the bias, which an optimizer changes in place. Tensors made under
        # inference mode count no versions.
        self.bias = NEVER_CHANGES if bias is None or bias.is_inference() else bias
        self.bias_version = self.bias._version
        self.addresses = Addresses(tensor for tensor in (*buffers, bias) if tensor is not None)
        self.device = device


class WatchedTensors(dict[str, Any]):
    """A module's `_buffers` or `_parameters` that clears a cache on each assignment.

    accelerate's offloading writes to these dictionaries directly. Watching them costs a call nothing, and
    frees the offloaded tensors at once, which a check at the next call would not.
    """

    def __init__(self, tensors: Mapping[str, Any], cache: RunnerCache) -> None:
        super().__init__(tensors)
        self.cache = cache

    def __setitem__(self, name: str, tensor: Any) -> None:
        self.cache.clear()
        super().__setitem__(name, tensor)
