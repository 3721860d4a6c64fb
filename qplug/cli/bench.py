"""`qplug bench linear`, and the way that every benchmark runs its grid."""

from typing import Annotated

import typer

from qplug.bench.grid import Bench, Grid, GridCell
from qplug.bench.scheduler import run_grids
from qplug.cli import flags
from qplug.cli.device_flags import RowDeviceFlags
from qplug.cli.flag_groups import GridFlags, with_flag_groups
from qplug.cli.session import session
from qplug.errors import UsageError, suggest
from qplug.variants.syntax import parse_variants

# K x N: the projections and feed-forward layers of Stable Diffusion's UNet and of a diffusion transformer.
SHAPES = (
    *((320, 320), (640, 640), (1280, 1280), (1280, 5120), (5120, 1280)),
    *((1024, 1024), (1536, 6144), (6144, 1536)),
)
ROWS = "32,128,512,1024,4096"


@with_flag_groups
def bench_linear(
    *,
    backends: flags.Backends = flags.DEFAULT_BACKENDS,
    shapes: Annotated[
        str | None,
        typer.Option(
            metavar="LIST",
            help="KxN, or a number for the default shapes that have it; several are joined by commas.",
        ),
    ] = None,
    m: Annotated[str, typer.Option("--m", metavar="LIST", help="Rows of input, joined by commas.")] = ROWS,
    common: GridFlags,
    spread: RowDeviceFlags,
) -> None:
    """Compare variants with nn.Linear over a grid of shapes and rows."""
    grid = linear_grid(shapes, m)
    run_bench(grid, backends, common, spread)


def linear_grid(shapes: str | None, rows: str) -> Grid:
    chosen = SHAPES if shapes is None else [shape for text in shapes.split(",") for shape in _shapes(text)]
    cells = (
        GridCell({"k": k, "n": n, "m": m}, {"k": k, "n": n}, (m,))
        for k, n in dict.fromkeys(chosen)
        for m in flags.whole_numbers("--m", rows)
    )
    return Grid("linear", "qplug.bench.layers:make_linear", tuple(cells))


def run_bench(
    grid: Grid, backends: str, common: GridFlags, spread: RowDeviceFlags, *, wins_only: bool = False
) -> None:
    """Run the grid for each variant, print the report and exit."""
    settings = (common.device, common.dtype, common.seed, common.repeats)
    jobs = [Bench(grid, variant.text, *settings) for variant in parse_variants(backends)]
    devices = spread.choose(common.device, spread.each_device)
    with session(
        grid.kind, common.timeout, common.format, common.out, devices, wins_only=wins_only
    ) as running:
        run_grids(*running, jobs)


def _shapes(text: str) -> list[tuple[int, int]]:
    if not text.strip().isdecimal():
        return [flags.shape("--shapes", text)]
    matches = [shape for shape in SHAPES if int(text) in shape]
    if not matches:
        sizes = map(str, sorted({size for shape in SHAPES for size in shape}))
        raise UsageError(f"--shapes: no default shape has {text}; {suggest(text, sizes)}, or write KxN")
    return matches
