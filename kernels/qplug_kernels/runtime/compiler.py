"""NVRTC, behind a cache on disk. Needs no GPU."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_SHARED_HEADERS = Path(__file__).with_name("include")
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_DIGEST_BYTES = hashlib.sha256().digest_size


class KernelError(RuntimeError):
    """A kernel could not be compiled, loaded or launched."""


@dataclass(frozen=True)
class KernelSpec:
    """One `extern "C"` kernel of a source file, with its macros.

    `#include "name"` finds a file beside the source or in `runtime/include`. `#include "generated.cuh"` gives
    `generated`, for code that C++ cannot spell, such as `wgmma_function`'s.
    """

    source: Path
    entry: str
    defines: tuple[tuple[str, str | int], ...] = ()
    generated: str = ""

    @classmethod
    def of(cls, source: Path, entry: str, generated: str = "", **defines: str | int) -> KernelSpec:
        return cls(source, entry, tuple(defines.items()), generated)


@dataclass(frozen=True)
class CompiledKernel:
    """Machine code, or PTX for a virtual architecture, and the assembler's report of registers and spills."""

    cubin: bytes
    log: str

    @property
    def spilled_bytes(self) -> int:
        return sum(int(count) for count in re.findall(r"(\d+) bytes spill stores", self.log))


@dataclass(frozen=True)
class CompilerInfo:
    """NVRTC's version, and the compute capabilities that it compiles for."""

    version: tuple[int, int]
    capabilities: frozenset[tuple[int, int]]

    def architecture_for(self, capability: tuple[int, int]) -> str | None:
        """The best target whose code runs on a card, or `None` if there is none."""
        if capability in self.capabilities:
            # `wgmma` and `setmaxnreg` exist only in the architecture-specific target.
            return "sm_90a" if capability == (9, 0) else "sm_{}{}".format(*capability)
        # A family runs the machine code of its first member. Later members can be embedded chips, whose code
        # runs nowhere else.
        families = [major for major, minor in self.capabilities if minor == 0 and major <= capability[0]]
        if capability[0] in families:
            return f"sm_{capability[0]}0"
        # The driver compiles PTX for a card of a later family. Hopper itself needs its own target.
        return f"compute_{max(families)}0" if families and capability > (9, 0) else None


@functools.cache
def compiler_info() -> CompilerInfo | None:
    """Describe the NVRTC that is installed, or return `None` if none can be loaded."""
    try:
        nvrtc = _import_nvrtc()
    except KernelError:
        return None
    _, major, minor = nvrtc.nvrtcVersion()
    _, known = nvrtc.nvrtcGetSupportedArchs()
    return CompilerInfo((major, minor), frozenset(divmod(int(each), 10) for each in known))


def cache_folder() -> Path:
    if folder := os.environ.get("QPLUG_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qplug" / "kernels"


def compile_kernel(spec: KernelSpec, architecture: str) -> CompiledKernel:
    """Compile for an architecture such as "sm_90a" or "compute_120", or fetch the result from the cache."""
    nvrtc = _import_nvrtc()
    source = spec.source.read_text(encoding="utf-8")
    headers = _gather_headers(source, spec)
    flags = [f"-arch={architecture}", "-std=c++20", "--ptxas-options=-v"]
    flags += [f"-D{name}={value if isinstance(value, str) else int(value)}" for name, value in spec.defines]
    key = hashlib.sha256(repr((source, headers, flags, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()
    path = cache_folder() / f"{spec.source.stem}-{architecture}-{key[:32]}.bin"
    if compiled := _read_cached(path):
        return compiled
    compiled = _run_nvrtc(nvrtc, spec.source.name, source, headers, flags)
    _write_cached(path, compiled)
    return compiled


def _import_nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:
        raise KernelError(
            "qplug's kernels need NVRTC, which comes with torch's CUDA wheels; otherwise run "
            f"pip install cuda-bindings nvidia-cuda-nvrtc ({error})"
        ) from error
    return nvrtc


def _gather_headers(source: str, spec: KernelSpec) -> dict[str, str]:
    headers = {"generated.cuh": spec.generated}
    pending = _INCLUDE.findall(source)
    while pending:
        name = pending.pop()
        if name not in headers:
            beside = spec.source.parent / name
            headers[name] = (beside if beside.exists() else _SHARED_HEADERS / name).read_text(
                encoding="utf-8"
            )
            pending += _INCLUDE.findall(headers[name])
    return headers


def _run_nvrtc(
    nvrtc: Any, name: str, source: str, headers: dict[str, str], flags: list[str]
) -> CompiledKernel:
    texts, names = [text.encode() for text in headers.values()], [header.encode() for header in headers]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), len(headers), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        raw_log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise KernelError(f"NVRTC could not compile {name} ({' '.join(flags)}):\n{log}")
        if size := nvrtc.nvrtcGetCUBINSize(program)[1]:
            nvrtc.nvrtcGetCUBIN(program, cubin := bytearray(size))
        else:
            nvrtc.nvrtcGetPTX(program, cubin := bytearray(nvrtc.nvrtcGetPTXSize(program)[1]))
        return CompiledKernel(bytes(cubin), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read_cached(path: Path) -> CompiledKernel | None:
    """An entry is a digest of the rest, the log, a NUL and the cubin. A damaged one counts as absent."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if hashlib.sha256(payload).digest() != digest:
        return None
    log, _, cubin = payload.partition(b"\0")
    return CompiledKernel(cubin, log.decode())


def _write_cached(path: Path, compiled: CompiledKernel) -> None:
    payload = compiled.log.encode() + b"\0" + compiled.cubin
    partial = None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
            partial = Path(file.name)
            file.write(hashlib.sha256(payload).digest() + payload)
        partial.replace(path)
    except OSError as error:
        if partial:
            with contextlib.suppress(OSError):
                partial.unlink()
        warnings.warn(
            f"kernels will be compiled again on every start, since {path.parent} cannot be written "
            f"({error.strerror}); set QPLUG_CACHE to a writable folder",
            stacklevel=1,
        )
