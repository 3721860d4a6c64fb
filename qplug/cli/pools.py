"""Opens the pools that `--devices` and `--cluster` ask for."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

from qplug.cli import WORKER_PROGRAM
from qplug.cli.device_flags import DeviceChoice
from qplug.errors import UsageError
from qplug.run.devices import check_devices, inspect_device
from qplug.workers.dispatcher import Dispatcher
from qplug.workers.interface import Pool, Progress
from qplug.workers.pool import WorkerPool


@contextlib.contextmanager
def open_pools(
    choice: DeviceChoice, timeout: float, out: Path | None, progress: Progress, warn: Callable[[str], None]
) -> Iterator[Dispatcher]:
    with contextlib.ExitStack() as stack:

        def local(device: str | None) -> Pool:
            return stack.enter_context(WorkerPool(WORKER_PROGRAM, timeout, out, progress, device))

        if choice.cluster is not None:
            workers = stack.enter_context(_on_cluster(choice, timeout, out, progress, warn))
            if choice.led_from_here:
                workers.pools.insert(0, local(choice.offered))
                # Unlike a cluster's, this one cannot be left out.
                inspect_device(workers.pools[0])
        elif choice.devices:
            pools = [local(device) for device in _local_devices(choice, timeout, progress)]
            workers = Dispatcher(pools, warn, each_device=choice.each)
        else:
            yield Dispatcher([local(None)], warn)
            return
        check_devices(workers)
        for pool in workers.pools:
            pool.slug = workers.pools[0].slug
        yield workers


def _local_devices(choice: DeviceChoice, timeout: float, progress: Progress) -> tuple[str, ...]:
    if choice.devices != ("all",):
        return choice.devices
    with WorkerPool(WORKER_PROGRAM, timeout, None, progress) as pool:
        count = inspect_device(pool).gpus
    if not count:
        raise UsageError("--devices all: torch sees no CUDA GPU here; leave the flag out to run on the CPU")
    return tuple(f"cuda:{index}" for index in range(count))


@contextlib.contextmanager
def _on_cluster(
    choice: DeviceChoice, timeout: float, out: Path | None, progress: Progress, warn: Callable[[str], None]
) -> Iterator[Dispatcher]:
    if importlib.util.find_spec("distributed") is None:
        raise UsageError("--cluster needs Dask: pip install 'qplug-quant[cluster]'")
    from qplug.workers.cluster import ClusterPool, cluster_pools, connect

    def open_pool(pool: Pool) -> None:
        assert isinstance(pool, ClusterPool)
        pool.open(WORKER_PROGRAM, timeout)

    with connect(str(choice.cluster)) as client:
        pools = [
            pool for pool in cluster_pools(client, out, progress) if choice.offered in (None, pool.device)
        ]
        if not pools:
            resource = "CPU" if choice.offered == "cpu" else "GPU"
            raise UsageError(
                f"no worker offers --device {choice.offered}; start one with --resources {resource}=1"
            )
        workers = Dispatcher(pools, warn, each_device=choice.each, remote=True)
        workers.vet(open_pool)
        yield workers
