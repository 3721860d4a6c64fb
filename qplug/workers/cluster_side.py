"""What a Dask worker does for a command. It only starts processes and moves files, and imports no torch."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path

import psutil
from distributed import get_worker
from distributed.core import Status

from qplug.workers.events import decode, encode
from qplug.workers.interface import PoolLost
from qplug.workers.pool import WorkerPool

OUT = "out"
# A file's contents, and the time of its last change in nanoseconds.
Contents = tuple[bytes, int]
# What a Dask nanny gives its worker unless the user has set it. With these, a job would be timed on one
# thread, would give memory back after each call, and would walk its sets in another order than elsewhere.
_NANNY_VARIABLES = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "PYTHONHASHSEED": "6640",
}

_pools: dict[str, _DaskWorkersPool] = {}


class _DaskWorkersPool(WorkerPool):
    """Publishes its jobs' events under the topic `key`."""

    def __init__(self, key: str, program: str, timeout: float) -> None:
        super().__init__(program, timeout, None, lambda name, stage: self.publish(stage))
        self._key = key
        self._dask_worker = get_worker()
        self.name = f"worker {self._dask_worker.name}"
        self.in_use = threading.Lock()

    def publish(self, event: object) -> None:
        self._dask_worker.log_event(self._key, encode(event))

    def close(self) -> None:
        self.cancel()
        with self.in_use:
            self.__exit__()

    def _variables(self) -> Mapping[str, str]:
        if not self._dask_worker.nanny:
            return os.environ
        # The nanny changes its own variables too, but the system still has those that it was started with.
        users = psutil.Process(os.getppid()).environ()
        return {
            name: value
            for name, value in os.environ.items()
            if name in users or _NANNY_VARIABLES.get(name) != value
        }

    def _check_alive(self) -> None:
        # A worker that loses its scheduler closes, but first waits for its tasks.
        if self._dask_worker.status in (Status.closing, Status.closed):
            raise PoolLost(f"{self.name} was shut down")
        super()._check_alive()


class Lease:
    """A Dask actor that keeps a command's pool open. Dask drops it when the command ends, however that is.

    Dask cannot stop a task that is running, so this is also how a row is cancelled.
    """

    def __init__(self, key: str, program: str, timeout: float) -> None:
        pool = _pools[key] = _DaskWorkersPool(key, program, timeout).__enter__()
        pool.out = pool.scratch / OUT
        # Dask drops actors in its event loop, which must not wait. At exit, the pool's reaper does the job.
        closing = threading.Thread(target=lambda: _pools.pop(key).close(), daemon=True)
        weakref.finalize(self, closing.start).atexit = False


def scratch_of(key: str) -> str:
    return str(_pools[key].scratch)


def ask(key: str, job: str) -> str:
    with (pool := _pools[key]).in_use:
        return encode(pool.ask(decode(job)))


def run(key: str, name: str, job: str, preparation: str | None) -> str | None:
    with (pool := _pools[key]).in_use:
        if preparation is not None:
            pool.expect({name: decode(preparation)})
        failure = pool.run(name, decode(job), pool.publish)
    return None if failure is None else encode(failure)


def rewrite(key: str, path: str, job: str) -> int | str:
    """Give the new size of the file, or the job's failure."""
    with (pool := _pools[key]).in_use:
        failure = pool.rewrite(Path(path), lambda there: decode(job))
    return Path(path).stat().st_size if failure is None else encode(failure)


def exists(path: str) -> bool:
    return Path(path).exists()


def write_files(folder: str, files: Mapping[str, Contents]) -> None:
    for name, (contents, changed) in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
        # `tune` goes by it to tell whether the data is that of an interrupted search.
        os.utime(path, ns=(changed, changed))


def list_files(folder: str) -> dict[str, tuple[int, int]]:
    """Each file's size, and the time of its last change."""
    stats = {path: path.stat() for path in Path(folder).rglob("*") if path.is_file()}
    return {str(path.relative_to(folder)): (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


def write_piece(path: str, start: int, piece: bytes) -> None:
    """The file then ends with this piece. Dask may run a task twice."""
    with Path(path).open("ab") as file:
        file.truncate(start)
        file.write(piece)


def read_piece(path: str, start: int, size: int) -> bytes:
    with Path(path).open("rb") as file:
        file.seek(start)
        return file.read(size)
