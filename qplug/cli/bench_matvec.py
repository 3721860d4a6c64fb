"""`qplug bench matvec`: how fast is one token through an SpQR layer?"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from qplug.bench.grid import Grid, GridCell
from qplug.cli import flags
from qplug.cli.bench import run_bench
from qplug.cli.device_flags import RowDeviceFlags
from qplug.cli.flag_groups import GridFlags, with_flag_groups
from qplug.errors import UsageError
from qplug.results import Case

BACKENDS = "spqr:layout=csr,spqr:layout=ptcsr,bnb:kind=nf4"
# K x N: the attention projections and the feed-forward layers of Llama 2 7B.
SHAPES = "4096x4096,4096x11008,11008x4096"
OUTLIERS = 0.01
_MAX_K = 32768


@with_flag_groups
def bench_matvec(
    *,
    backends: flags.Backends = BACKENDS,
    shapes: Annotated[
        str | None, typer.Option(metavar="LIST", help=f"KxN of random layers. By default {SHAPES}.")
    ] = None,
    outliers: Annotated[
        float | None, typer.Option(metavar="SHARE", help=f"Their share of outliers. By default {OUTLIERS}.")
    ] = None,
    tensors: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Time every layer of a folder of per-layer SpQR files.")
    ] = None,
    ptcsr: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The same layers as --tensors, stored in PTCSR.")
    ] = None,
    m: Annotated[str, typer.Option("--m", metavar="LIST", help="Rows of input, joined by commas.")] = "1",
    common: GridFlags,
    spread: RowDeviceFlags,
) -> None:
    """Compare SpQR's matrix-vector product, in both layouts of its outliers, with nn.Linear and NF4."""
    if tensors is None:
        if ptcsr is not None:
            raise UsageError(
                "--ptcsr goes with --tensors; to time a PTCSR folder alone, give it as --tensors"
            )
        layers = random_layers(
            SHAPES if shapes is None else shapes, OUTLIERS if outliers is None else outliers
        )
    elif shapes is not None or outliers is not None:
        raise UsageError("--shapes and --outliers describe random layers, so leave them out with --tensors")
    else:
        layers = stored_layers(tensors, ptcsr)
    grid = matvec_grid(layers, flags.whole_numbers("--m", m))
    folders = tuple(str(folder) for folder in (tensors, ptcsr) if folder)
    run_bench(replace(grid, folders=folders), backends, common, spread)


def matvec_grid(layers: list[tuple[Case, Case]], rows: tuple[int, ...]) -> Grid:
    """`layers` pairs what the report calls each layer with what it is made from."""
    cells = (
        GridCell(case if rows == (1,) else {**case, "m": m}, layer, (m,))
        for case, layer in layers
        for m in rows
    )
    return Grid("matvec", "qplug.bench.layers:make_matvec", tuple(cells))


def random_layers(shapes: str, outliers: float) -> list[tuple[Case, Case]]:
    if not 0 <= outliers <= 1:
        raise UsageError(f"--outliers takes a share from 0 to 1 (0.01 for 1%), not {outliers:g}")
    sizes = dict.fromkeys(flags.shape("--shapes", text) for text in shapes.split(","))
    if any(k > _MAX_K for k, _ in sizes):
        raise UsageError(f"--shapes: an SpQR layer has at most {_MAX_K} input features (K, the first number)")
    cases: list[Case] = [{"k": k, "n": n, "outliers": outliers} for k, n in sizes]
    return [(case, case) for case in cases]


def stored_layers(folder: Path, ptcsr: Path | None) -> list[tuple[Case, Case]]:
    names = _layer_files("--tensors", folder)
    if ptcsr is not None and (odd := set(names) ^ set(_layer_files("--ptcsr", ptcsr))):
        raise UsageError(f"--tensors and --ptcsr must hold the same layers, but only one has {min(odd)}")
    folders = {"path": folder} if ptcsr is None else {"path": folder, "ptcsr_path": ptcsr}
    return [
        (
            {"layer": int(name.parent.name), "tensor": name.name},
            {key: str(root.absolute() / name) for key, root in folders.items()},
        )
        for name in names
    ]


def _layer_files(flag: str, folder: Path) -> list[Path]:
    """Such as 0/self_attn.q_proj, block by block."""
    if not folder.is_dir():
        raise UsageError(f"{flag}: there is no folder {folder}")
    files = [path for path in folder.glob("*/[!.]*") if path.parent.name.isdecimal() and path.is_file()]
    if not files:
        raise UsageError(f"{flag}: {folder} has no layer files, such as 0/self_attn.q_proj")
    return sorted(
        (path.relative_to(folder) for path in files), key=lambda name: (int(name.parent.name), name)
    )
