"""Times one variant over a grid of single layers."""

from __future__ import annotations

import functools
import itertools
import pkgutil
import traceback
from collections.abc import Iterator

import torch

from qplug.bench.grid import Bench, CellResult, Grid
from qplug.bench.layers import Maker
from qplug.bench.pair import Pair
from qplug.errors import one_line
from qplug.measure.clocks import Effort
from qplug.measure.environment import describe_device
from qplug.results import Case, Result
from qplug.run.jobs import Facts
from qplug.run.workloads import choose_device, choose_dtype, dtype_name
from qplug.variants.resolve import resolve_variant
from qplug.workers.events import Send, Stage

# How long each clock may go on in one cell to narrow its interval.
_GPU_SECONDS = 0.1
_CPU_SECONDS = 0.5


def bench(job: Bench, send: Send) -> None:
    device = choose_device(job.device)
    dtype = choose_dtype(job.dtype, device)
    workload = {"model": f"bench {job.grid.kind}", "dtype": dtype_name(dtype), "seed": job.seed}
    send(Facts(describe_device(device), workload))
    cases = len(job.grid.cells)
    send(Stage("timing its grid", 0, cases))
    for cell, result in measure_grid(job.grid, job.variant, device, dtype, job.seed, job.repeats):
        send(CellResult(cell, result))
        send(Stage("timing its grid", cell + 1, cases))


def measure_grid(
    grid: Grid, variant: str, device: torch.device, dtype: torch.dtype, seed: int, repeats: int | None
) -> Iterator[tuple[int, Result]]:
    """Rows with their cell's index: the baseline's, if timed, and the variant's. A fault costs one cell."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    maker: Maker = pkgutil.resolve_name(grid.maker)
    effort = Effort(repeats, _CPU_SECONDS if device.type == "cpu" else _GPU_SECONDS)
    resolve = functools.cache(resolve_variant)
    neighbours = itertools.groupby(
        enumerate(grid.cells), lambda item: (item[1].layer, item[1].spell(variant))
    )
    for (layer, spelling), cells in neighbours:
        pair = None
        for index, cell in cells:
            try:
                with torch.no_grad():
                    resolved = resolve(spelling)
                    pair = pair or Pair(variant, resolved, maker(layer, resolved, device, dtype, seed))
                    results = pair.measure(cell, seed, effort)
            except Exception as error:
                traceback.print_exc()
                results = [_fault(variant, {**cell.case, **(pair.layer.case if pair else {})}, error)]
            yield from ((index, result) for result in results)


def _fault(variant: str, case: Case, error: Exception) -> Result:
    refused = (isinstance(cause, MemoryError | torch.OutOfMemoryError) for cause in (error, error.__cause__))
    # The CPU allocator raises a plain RuntimeError.
    if any(refused) or "DefaultCPUAllocator" in str(error):
        return Result(variant, "skipped", "the case does not fit in memory", case=case)
    return Result(variant, "failed", one_line(error), case=case)
