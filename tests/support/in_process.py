"""Runs a command and its jobs in the test's own process, which spares each job an import of torch."""

import contextlib
import io
import pkgutil
import subprocess
import sys
import threading

import pytest
import torch

from qplug import cli, registry
from qplug.cli.worker import WORK
from qplug.errors import UsageError, one_line
from qplug.workers.events import Failure, decode, encode
from qplug.workers.pool import WorkerPool
from qplug_models.user_file import import_file


class InProcessPool(WorkerPool):
    """Jobs and events still pass through their JSON form."""

    # Pools are asked side by side, and a process has only one standard output to redirect.
    _asking = threading.Lock()

    def ask(self, job):
        events = []
        with self._asking:
            return self.run("", job, events.append) or events[-1]

    def rewrite(self, file, job_for):
        return _do(job_for(str(file)), lambda event: None)

    def run(self, name, job, listen):
        with contextlib.redirect_stdout(sys.stderr):
            return _do(job, listen)


def _do(job, listen):
    work = pkgutil.resolve_name(WORK[type(job)])
    try:
        work(decode(encode(job)), lambda event: listen(decode(encode(event))))
    except Exception as error:
        return Failure(one_line(error), usage=isinstance(error, UsageError))
    return None


# A test of a command on the GPU turns this off.
HIDES_GPU = True


def call(line, folder, site):
    output, errors = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(site)
        patch.setattr("qplug.cli.pools.WorkerPool", InProcessPool)
        if HIDES_GPU:
            patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(sys, "stdout", output)
        patch.setattr(sys, "stderr", errors)
        with pytest.raises(SystemExit) as stop:
            cli.main(line.split())
    # Another test's project may have modules of the same names.
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
    registry._manager_for.cache_clear()
    import_file.cache_clear()
    return subprocess.CompletedProcess(line, stop.value.code, output.getvalue(), errors.getvalue())
