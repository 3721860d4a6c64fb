"""`qplug bench bsr`: from which sparsity do block-sparse layers pay?"""

import ctypes
import importlib.metadata
import itertools
import sys
from dataclasses import dataclass, replace
from typing import Annotated, Any

import typer

from qplug.bench.grid import Grid, GridCell
from qplug.bench.tables import PEER
from qplug.cli import flags
from qplug.cli.bench import run_bench
from qplug.cli.device_flags import RowDeviceFlags
from qplug.cli.flag_groups import GridFlags, with_flag_groups
from qplug.errors import UsageError

_BLOCK_SIZES = (16, 32, 64, 128)


@dataclass(frozen=True)
class Sweep:
    """The values on each axis. Every combination is a case."""

    sizes: tuple[int, ...]
    blocks: tuple[int, ...]
    sparsities: tuple[float, ...]
    batches: tuple[int, ...]
    seq_lens: tuple[int, ...]

    def grid(self) -> Grid:
        axes = (self.sizes, self.blocks, self.sparsities, self.batches, self.seq_lens)
        cells = (
            GridCell(
                {"size": size, "batch": batch, "seq_len": seq_len, "block": block, "sparsity": sparsity},
                {"size": size, "block": block, "sparsity": sparsity},
                (batch, seq_len),
                {"bsr": f"block={block}:sparsity=keep"},
            )
            for size, block, sparsity, batch, seq_len in itertools.product(*axes)
        )
        return Grid("bsr", "qplug.bench.layers:make_block_sparse", tuple(cells))


FULL = Sweep(
    sizes=(1024, 2048, 4096, 8192),
    blocks=(32, 64),
    sparsities=(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99),
    batches=(64, 128, 256),
    seq_lens=(256, 512),
)
GPU_SLICE = Sweep(
    (1024, 4096, 8192), (32, 64), (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99), (64,), (256,)
)
# A single call of the GPU's largest case would take a CPU core half a minute.
CPU_SLICE = replace(GPU_SLICE, sizes=(1024,), batches=(2,))


def _axis(help: str, *names: str) -> Any:
    return typer.Option(*names, metavar="LIST", help=f"{help}, joined by commas.")


@with_flag_groups
def bench_bsr(
    *,
    backends: flags.Backends = f"{PEER},bsr",
    full: Annotated[
        bool, typer.Option("--full", help="Start from all 528 cases, and not from a slice of about a minute.")
    ] = False,
    sizes: Annotated[str | None, _axis("Sides of the square weights", "--sizes", "--size")] = None,
    blocks: Annotated[str | None, _axis("Sides of the blocks", "--blocks", "--block")] = None,
    sparsity: Annotated[
        str | None, _axis("Shares of zero blocks, such as 0.8", "--sparsity", "--sparsities")
    ] = None,
    batch: Annotated[str | None, _axis("Batch sizes", "--batch")] = None,
    seq_len: Annotated[str | None, _axis("Tokens in each sequence", "--seq-len")] = None,
    wins_only: Annotated[
        bool, typer.Option("--wins-only", help="Show only the cases where the last variant beats dense.")
    ] = False,
    common: GridFlags,
    spread: RowDeviceFlags,
) -> None:
    """Compare block-sparse layers with dense ones and with torch's BSR, and find where they break even."""
    device = common.device or spread.devices or (spread.cluster and "cuda")
    start = FULL if full else GPU_SLICE if _expects_gpu(device) else CPU_SLICE
    sweep = Sweep(
        sizes=start.sizes if sizes is None else flags.whole_numbers("--sizes", sizes),
        blocks=start.blocks if blocks is None else _blocks(blocks),
        sparsities=start.sparsities if sparsity is None else _shares(sparsity),
        batches=start.batches if batch is None else flags.whole_numbers("--batch", batch),
        seq_lens=start.seq_lens if seq_len is None else flags.whole_numbers("--seq-len", seq_len),
    )
    run_bench(sweep.grid(), backends, common, spread, wins_only=wins_only)


def _expects_gpu(device: str | None) -> bool:
    """A guess, since only workers import torch. A wrong one changes just the default slice."""
    if device is not None:
        return not device.startswith("cpu")
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return not importlib.metadata.version("torch").endswith("+cpu")


def _blocks(text: str) -> tuple[int, ...]:
    blocks = flags.whole_numbers("--blocks", text)
    if not set(blocks) <= set(_BLOCK_SIZES):
        raise UsageError(
            f"--blocks takes {', '.join(map(str, _BLOCK_SIZES))}, joined by commas, not {text!r}"
        )
    return blocks


def _shares(text: str) -> tuple[float, ...]:
    refusal = UsageError(f"--sparsity takes shares from 0 to 1 (0.8 for 80%), joined by commas, not {text!r}")
    try:
        shares = tuple(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        raise refusal from None
    if not all(0 <= share <= 1 for share in shares):
        raise refusal
    return shares
