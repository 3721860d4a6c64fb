"""Times every INT8 tile on a set of layers, and fits or checks the cost model that chooses among them.

python benchmarks/fit_int8_costs.py measure times.json            # on a GPU
python benchmarks/fit_int8_costs.py fit times.json                # prints COSTS for cost_model.py
python benchmarks/fit_int8_costs.py measure unseen.json --random 30
python benchmarks/fit_int8_costs.py check unseen.json
"""

import argparse
import dataclasses
import functools
import json
import math
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from qplug_kernels.int8.cuda import ConvRunner, LinearRunner
from qplug_kernels.int8.cuda.cost_model import COSTS, Costs, candidate_tiles, choose_tile, estimate
from qplug_kernels.int8.cuda.problem import Problem
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.packing import empty_weights
from qplug_kernels.runtime import DeviceInfo, compile_kernel, device_info

CALLS, ROUNDS, IMAGES = 8, 5, 6
SIZES = [(320, 320), (640, 640), (1280, 1280), (1280, 5120), (5120, 1280), (1536, 6144), (6144, 1536)]
CONVOLUTIONS = [(64, 320, 320), (64, 640, 320), (32, 640, 640), (16, 1280, 1280), (8, 1280, 1280)]


def layers_to_time(random_count):
    """Keyword arguments of `Problem`."""
    if random_count:
        draw = random.Random(0)

        def size(low, high, step):
            return step * round(math.exp(draw.uniform(math.log(low), math.log(high))) / step)

        return [
            {"tokens": size(16, 16384, 1), "features": size(256, 8192, 64), "channels": size(256, 8192, 64)}
            | {"sparse": draw.random() < 0.5}
            for _ in range(random_count)
        ]
    linears = [(m, k, n) for k, n in SIZES for m in (32, 128, 512, 1024, 4096)]
    linears += [
        (16, 4096, 11008),
        (16, 11008, 4096),
        (24576, 320, 320),
        (24576, 1280, 320),
        (8192, 4096, 4096),
    ]
    layers = [{"tokens": m, "features": k, "channels": n} for m, k, n in linears]
    for side, k, n in CONVOLUTIONS:
        layers.append(
            {"tokens": IMAGES * side**2, "features": k, "channels": n, "taps": 9, "pixels": side**2}
        )
    return [layer | {"sparse": sparse} for layer in layers for sparse in (False, True)]


def problem_of(layer):
    return Problem(dtype=torch.float16, bias_dtype=torch.float16, **layer)


def random_weights(problem):
    weights = empty_weights(problem.channels, problem.taps, problem.features, problem.sparse, "cuda")
    weights.values.random_(-127, 128)
    weights.scale.fill_(1e-4)
    if problem.sparse:
        weights.positions.fill_(0x4D9C48E4)
    return weights


def device_us(calls, before_replay):
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for index in range(CALLS):
        calls[index % len(calls)]()
    graph.capture_end()
    events = [(torch.cuda.Event(True), torch.cuda.Event(True)) for _ in range(ROUNDS)]
    for start, end in events:
        before_replay()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events[1:]) * 1e3 / CALLS


def time_tiles(problem, kernel, tiles, cache_filler):
    # As in `qplug bench linear`, few rows find their weights outside L2.
    cold = problem.tokens <= 128
    copies = [random_weights(problem) for _ in range(CALLS if cold else 1)]
    x = torch.randn(problem.tokens, problem.features, device="cuda").half()
    runner = functools.partial(LinearRunner, kernel=kernel)
    if problem.pixels:
        x = x.unflatten(0, (IMAGES, math.isqrt(problem.pixels), -1)).permute(0, 3, 1, 2)
        geometry = ConvGeometry.of(torch.nn.Conv2d(1, 1, 3, padding=1))
        runner = functools.partial(ConvRunner, geometry=geometry, kernel=kernel)
    # Either keeps the GPU busy while the host starts the replay.
    before = cache_filler.sum if cold else functools.partial(torch.cuda._sleep, 60_000)
    return {
        repr(tile): device_us(
            [functools.partial(runner(weights, tile=tile), x) for weights in copies], before
        )
        for tile in tiles
    }


def plausible_tiles(problem, kernel, device):
    tiles = candidate_tiles(problem, kernel, device)
    times = {tile: estimate(problem, tile, device, COSTS[kernel]) for tile in tiles}
    return [tile for tile in tiles if times[tile] < 2 * min(times.values())]


def measure(path, kernel, random_count):
    device = device_info(torch.device("cuda"))
    layers = layers_to_time(random_count)
    work = [(problem, plausible_tiles(problem, kernel, device)) for problem in map(problem_of, layers)]
    with ThreadPoolExecutor() as pool:
        specs = {tile.spec(problem) for problem, tiles in work for tile in tiles}
        list(pool.map(functools.partial(compile_kernel, architecture=device.architecture), specs))
    with torch.cuda.stream(torch.cuda.Stream()):
        cache_filler = torch.ones(40 << 20, device="cuda")
        times = [time_tiles(problem, kernel, tiles, cache_filler) for problem, tiles in work]
    path.write_text(json.dumps({"device": dataclasses.astuple(device), "layers": layers, "times": times}))


def read(path, kernel):
    """The device, and each problem with the nanoseconds of each of its tiles."""
    stored = json.loads(path.read_text())
    index, capability, *rest = stored["device"]
    device = DeviceInfo(index, tuple(capability), *rest)
    cases = []
    for problem, times in zip(map(problem_of, stored["layers"]), stored["times"], strict=True):
        tiles = candidate_tiles(problem, kernel, device)
        cases.append((problem, {tile: 1e3 * times[repr(tile)] for tile in tiles if repr(tile) in times}))
    return device, cases


def fit(path, kernel):
    device, cases = read(path, kernel)
    start = np.log(dataclasses.astuple(COSTS[kernel]))

    def residuals(logarithms):
        costs = Costs(*np.exp(logarithms).tolist())
        parts = [0.02 * (logarithms - start)]
        for problem, times in cases:
            measured = np.array(list(times.values()))
            estimated = np.array([estimate(problem, tile, device, costs) for tile in times])
            # Only differences between the quicker tiles matter, so a common offset is free.
            weights, gaps = (measured.min() / measured) ** 6, measured - estimated
            parts.append(0.5 * weights * (gaps - np.average(gaps, weights=weights)) / measured)
            # What choosing by the estimate loses, made smooth, and counted more for longer layers.
            chances = np.exp((estimated.min() - estimated) / (0.01 * measured.min()))
            loss = np.average(measured / measured.min() - 1, weights=chances)
            parts.append([loss * (measured.min() / 1e3) ** 0.5])
        return np.concatenate(parts)

    fitted = np.exp(least_squares(residuals, start, max_nfev=40).x)
    print(Costs(*(float(f"{value:.3g}") for value in fitted)))


def check(path, kernel):
    device, cases = read(path, kernel)
    losses = [times[choose_tile(problem, kernel, device)] / min(times.values()) for problem, times in cases]
    print(
        f"over {len(losses)} layers the chosen tile takes {statistics.geometric_mean(losses):.3f} times "
        f"the time of the quickest, and at worst {max(losses):.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["measure", "fit", "check"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--kernel", choices=list(COSTS), default="sm90")
    parser.add_argument("--random", type=int, default=0, metavar="N", help="time N random shapes")
    arguments = parser.parse_args()
    if arguments.action == "measure":
        measure(arguments.path, arguments.kernel, arguments.random)
    else:
        {"fit": fit, "check": check}[arguments.action](arguments.path, arguments.kernel)
