"""A Dask scheduler and its workers, started from the command line, each in a folder of its own.

Every socket is bound to 127.0.0.1. Left to itself, Dask looks for the outward interface, and it serves HTTP
on all interfaces even with no dashboard.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


class Cluster:
    """A context manager. `sites` are folders of plugins that every worker has."""

    def __init__(self, folder, *sites, environment=None):
        self.folder = Path(folder).resolve()
        self.sites = sites
        self.environment = environment or {}
        self.started = {}

    def __enter__(self):
        announced = self.folder / "scheduler" / "address.json"
        protocol = "tls" if "DASK_DISTRIBUTED__COMM__TLS__CA_FILE" in self.environment else "tcp"
        self._start(
            "scheduler", ["scheduler", "--protocol", protocol, "--port", "0", "--scheduler-file", announced]
        )

        def address():
            assert self.started["scheduler"].poll() is None, self.log("scheduler")
            with contextlib.suppress(OSError, ValueError):
                return json.loads(announced.read_text())["address"]

        self.address = wait_until(address)
        return self

    def __exit__(self, *exception):
        for process in self.started.values():
            process.kill()
            process.wait()

    def add_workers(self, *names, resources="CPU=1", sites=(), nanny=False, **environment):
        """Returns when they have joined. With two threads each, only the resource keeps rows apart.

        A variable of `environment` that is `None` is unset.
        """
        offer = ["--resources", resources] if resources else []
        for name in names:
            arguments = [
                "worker",
                self.address,
                "--name",
                name,
                "--nanny" if nanny else "--no-nanny",
                "--nthreads",
                "2",
                *offer,
            ]
            self._start(name, [*arguments, "--memory-limit", "0"], sites, environment)

        def joined(name):
            assert self.started[name].poll() is None, self.log(name)
            return "Registered to" in self.log(name)

        wait_until(lambda: all(map(joined, names)))

    def log(self, name):
        return (self.folder / name / "dask.log").read_text()

    def leftovers(self):
        """What commands have left on the workers: processes and scratch folders."""
        own = {process.pid for process in self.started.values()}
        processes = [
            process
            for process in psutil.process_iter(["cwd", "status"])
            if Path(process.info["cwd"] or "/").parent == self.folder
            and process.pid not in own
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]
        return [*processes, *self.folder.glob("*/tmp/qplug-*")]

    def _start(self, name, arguments, sites=(), environment=None):
        home = self.folder / name
        (home / "tmp").mkdir(parents=True)
        paths = [*map(str, [*sites, *self.sites]), *filter(None, [os.environ.get("PYTHONPATH")])]
        own = {"PYTHONPATH": os.pathsep.join(paths), "TMPDIR": str(home / "tmp"), "OMP_NUM_THREADS": "1"}
        variables = os.environ | own | self.environment | (environment or {})
        with (home / "dask.log").open("w") as log:
            self.started[name] = subprocess.Popen(
                [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK],
                cwd=home,
                env={name: value for name, value in variables.items() if value is not None},
                stdout=log,
                stderr=log,
            )
