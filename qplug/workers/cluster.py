"""Makes pools of a Dask cluster's workers. Dask moves the jobs, guards the devices and notices losses."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.metadata
import itertools
import json
import logging
import queue
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from distributed import Client
from distributed.versions import VersionMismatchWarning

from qplug.errors import UsageError, one_line
from qplug.measure.environment import DISTRIBUTION
from qplug.workers import cluster_side
from qplug.workers.events import Failure, Send, Stage, decode, encode
from qplug.workers.interface import Companions, Pool, PoolLost, Progress

# The resources that a worker may offer, and the device that each stands for.
RESOURCES = {"GPU": "cuda", "CPU": "cpu"}
# Everything passes through the scheduler's memory, so nothing larger is sent, and results come in pieces.
MAX_BYTES = 64 * 2**20
_CONNECT_S = 6
_POLL_S = 0.25


class _Client(Client):  # type: ignore[misc]
    def __del__(self) -> None:
        """`connect` closes it. After a failed start, Dask's own would wait at exit for a dead loop."""


@contextlib.contextmanager
def connect(address: str) -> Iterator[Client]:
    """Open a client under Dask's own configuration, which includes TLS."""
    # Dask, tornado and asyncio would log a traceback for each fault that the report tells of in a line.
    logging.disable()
    # What a job carries is sent once, and is bounded by MAX_BYTES.
    warnings.filterwarnings("ignore", "Sending large graph")
    warnings.filterwarnings("ignore", category=VersionMismatchWarning)
    connected: Future[Client] = Future()

    def attempt() -> None:
        try:
            connected.set_result(_Client(address, timeout=_CONNECT_S, set_as_default=False, name="qplug"))
        except Exception as error:
            connected.set_exception(error)

    # Dask's own timeout leaves out the handshake, so a port that accepts and then says nothing would hang it.
    threading.Thread(target=attempt, daemon=True).start()
    try:
        client = connected.result(_CONNECT_S + 1)
    except Exception as error:
        raise UsageError(
            f"--cluster: no Dask scheduler answers at {address} ({one_line(error.__cause__ or error)}); "
            "check the address, and the TLS settings if it has any"
        ) from error
    try:
        yield client
    finally:
        with contextlib.suppress(OSError):
            client.close(timeout=_CONNECT_S)


def cluster_pools(client: Client, out: Path | None, progress: Progress) -> list[ClusterPool]:
    """Make a pool for each worker that the cluster has now. None is open yet."""
    workers = client.scheduler_info(n_workers=-1).get("workers", {})
    pools = [ClusterPool(client, address, facts, out, progress) for address, facts in workers.items()]
    if not pools:
        raise UsageError("--cluster: the scheduler has no workers; start some, or wait for them to join")
    # The scheduler unpickles tasks too.
    try:
        client.run_on_scheduler(importlib.metadata.version, DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        raise UsageError(f"--cluster: the scheduler lacks qplug; install {DISTRIBUTION} there") from None
    return sorted(pools, key=lambda pool: pool.name)


class ClusterPool(Pool):
    """Runs jobs on one Dask worker. `facts` are what its scheduler says of it."""

    def __init__(
        self, client: Client, address: str, facts: Mapping[str, Any], out: Path | None, progress: Progress
    ) -> None:
        offered = [name for name in RESOURCES if facts["resources"].get(name)]
        super().__init__(f"worker {facts['name']}", RESOURCES[offered[0]] if offered else None, out, progress)
        self._client = client
        self._address = address
        # All that it offers, so that Dask starts no other row beside this one, whoever sent that.
        self._claim = {name: facts["resources"][name] for name in offered}
        self._key = f"qplug-{uuid.uuid4().hex}"
        self._events: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._removed = False
        self._preparations: dict[str, object] = {}
        self._paths: dict[str, str] = {}
        self._fetched: dict[Path, tuple[int, int]] = {}

    def open(self, program: str, timeout: float) -> None:
        """Raises `UsageError` if the worker is not fit for jobs."""
        if self.device is None:
            raise UsageError("it offers no device; start it with --resources GPU=1, or CPU=1")
        self._client.subscribe_topic(self._address, self._hear_scheduler)
        self._client.subscribe_topic(self._key, lambda event: self._events.put(event[1]))
        self._require_same_version()
        self._lease = self._submit(cluster_side.Lease, self._key, program, timeout, actor=True)
        self._result(self._lease)
        self.scratch = Path(self._call(cluster_side.scratch_of, self._key))

    @property
    def products(self) -> Path | None:
        return self.out and self.scratch / cluster_side.OUT

    def carry(self, path: str, companions: Companions | None = None) -> str:
        if path in self._paths:
            return self._paths[path]
        source = Path(path).expanduser().absolute()
        # A link's neighbours are those of its target.
        source = source.resolve() if companions else source
        files, size = [], 0
        contents: dict[str, cluster_side.Contents] = {}
        try:
            for file, is_read in itertools.chain([(source, True)], companions(source) if companions else ()):
                if file.is_file():
                    files.append((file, is_read))
                    size += is_read * file.stat().st_size
                if size > MAX_BYTES:
                    return self.locate(path)
            for file, is_read in files:
                held = file.read_bytes() if is_read else b""
                contents[str(file.relative_to(source.parent))] = (held, file.stat().st_mtime_ns)
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
        folder = self.scratch / "files" / uuid.uuid5(uuid.NAMESPACE_URL, path).hex
        self._call(cluster_side.write_files, str(folder), contents)
        return self._paths.setdefault(path, str(folder / source.name))

    def locate(self, path: str) -> str:
        if path not in self._paths:
            whole = str(Path(path).expanduser().absolute())
            if not self._call(cluster_side.exists, whole):
                raise UsageError(
                    f"it lacks {whole}, which is too large to send; put it at the same path there"
                )
            self._paths[path] = whole
        return self._paths[path]

    def fetch(self, source: Path, destination: Path) -> None:
        for name, version in self._call(cluster_side.list_files, str(source)).items():
            if self._fetched.get(destination / name) != version:
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                self._download(source / name, version[0], destination / name)
                self._fetched[destination / name] = version

    def ask(self, job: object) -> object:
        return self._decode(self._call(cluster_side.ask, self._key, encode(job)))

    def rewrite(self, file: Path, job_for: Callable[[str], object]) -> Failure | None:
        # Each takes the place of the one before.
        there = self.scratch / "rewritten"
        with file.open("rb") as source:
            for start in range(0, file.stat().st_size, MAX_BYTES):
                self._call(cluster_side.write_piece, str(there), start, source.read(MAX_BYTES))
        texts = (str(there), encode(job_for(str(there))))
        answer = self._result(self._submit(cluster_side.rewrite, self._key, *texts, resources=self._claim))
        if isinstance(answer, str):
            failure: Failure = self._decode(answer)
            return failure
        self._download(there, answer, file)
        return None

    def expect(self, preparations: Mapping[str, object]) -> None:
        self._preparations |= preparations

    def run(self, name: str, job: object, listen: Send) -> Failure | None:
        self.progress(name, Stage(f"waiting for {self.name}"))
        preparation = self._preparations.pop(name, None)
        texts = (self.slug(name), encode(job), preparation and encode(preparation))
        future = self._submit(cluster_side.run, self._key, *texts, resources=self._claim)
        failure = self._result(future, self._showing_stages(name, listen))
        if self.out and self.products:
            self.fetch(self.products, self.out)
        return None if failure is None else self._decode(failure)

    def _download(self, source: Path, size: int, destination: Path) -> None:
        with destination.open("wb") as file:
            for start in range(0, size, MAX_BYTES):
                file.write(self._call(cluster_side.read_piece, str(source), start, MAX_BYTES))

    def _require_same_version(self) -> None:
        """Ask through a function of Python's own, which a worker can run whatever it has installed."""
        own, version = importlib.metadata.version(DISTRIBUTION), importlib.metadata.version
        try:
            found = self._client.run(version, DISTRIBUTION, workers=[self._address])[self._address]
        except importlib.metadata.PackageNotFoundError:
            found = None
        except Exception as error:
            raise PoolLost(f"it does not answer: {one_line(error)}") from error
        if found != own:
            has = f"has qplug {found}" if found else "lacks qplug"
            raise UsageError(f"it {has}; install {DISTRIBUTION}=={own} there")

    def _decode(self, line: str) -> Any:
        """Reports and errors name files as the user did."""
        for given, there in sorted(self._paths.items(), key=lambda paths: -len(paths[1])):
            line = line.replace(json.dumps(there)[1:-1], json.dumps(given)[1:-1])
        return decode(line)

    def _hear_scheduler(self, event: tuple[float, Any]) -> None:
        self._removed |= event[1].get("action") == "remove-worker"

    def _check_alive(self) -> None:
        super()._check_alive()
        stream = self._client.scheduler_comm
        if self._client.status != "running" or stream is None or stream.closed():
            raise PoolLost("the connection to the scheduler was lost")
        if self._removed:
            raise PoolLost(f"{self.name} was lost")

    def _submit(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._check_alive()
        return self._client.submit(function, *arguments, workers=[self._address], pure=False, **options)

    def _result(self, future: Any, listen: Send = lambda event: None) -> Any:
        """Dask delivers a task's events before its end. It would wait for ever for a worker that has left."""
        gathering = self._client.gather(future, asynchronous=True)
        outcome = asyncio.run_coroutine_threadsafe(gathering, self._client.loop.asyncio_loop)
        outcome.add_done_callback(lambda _: self._events.put(None))
        try:
            while not (outcome.done() and self._events.empty()):
                with contextlib.suppress(queue.Empty):
                    if line := self._events.get(timeout=_POLL_S):
                        listen(self._decode(line))
                self._check_alive()
        except BaseException:
            outcome.cancel()
            future.release()
            raise
        try:
            return outcome.result()
        except Exception as error:
            self._check_alive()
            raise PoolLost(f"{self.name} failed: {one_line(error)}") from error

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._result(self._submit(function, *arguments))
