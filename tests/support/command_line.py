"""Runs the `qplug` command as a user would, with plugins that are installed for one test."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import in_process
import psutil

QPLUG = [sys.executable, "-m", "qplug"]
MODEL = "model.py:build"
MODEL_SOURCE = """
    import torch
    from torch import nn

    def build():
        return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32)), (torch.randn(16, 64),)
"""
COPYING_BACKEND = """
    import copy, qplug

    @qplug.hookimpl
    def qplug_quantize_layer(layer):
        return copy.deepcopy(layer)
"""


def hear_ctrl_c():
    """A suite that is started as a background job ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Project:
    """A folder with a model file, a place for plugins and a temporary directory of its own."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.site = self.folder / "site"
        self.temporary = self.folder / "tmp"
        self.site.mkdir()
        self.temporary.mkdir()
        self.write("model.py", MODEL_SOURCE)

    def write(self, name, source):
        (self.folder / name).write_text(textwrap.dedent(source))

    def install(self, group, name, source):
        module = f"{group}_{name}"
        self.write(f"site/{module}.py", source)
        metadata = self.site / f"{module}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[qplug.{group}]\n{name} = {module}\n")

    def start(self, line, command=QPLUG, **streams):
        paths = [str(self.site), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(paths),
            "TMPDIR": str(self.temporary),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        return subprocess.Popen(
            [*command, *line.split()],
            cwd=self.folder,
            env=environment,
            text=True,
            preexec_fn=hear_ctrl_c,
            **streams,
        )

    def run(self, line, command=QPLUG):
        process = self.start(line, command)
        output, errors = process.communicate()
        return subprocess.CompletedProcess(line, process.returncode, output, errors)

    def call(self, line):
        """Like `run`, for a test that is not about processes."""
        return in_process.call(line, self.folder, self.site)

    def processes(self):
        """Those that were started from this folder and are still alive."""
        return [
            process
            for process in psutil.process_iter(["cwd", "status"])
            if process.info["cwd"] == str(self.folder.resolve())
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def scratch_folders(self):
        return list(self.temporary.glob("qplug-*"))


def rows(text):
    """The results of a JSON report, by variant."""
    return {result["variant"]: result for result in json.loads(text)["results"]}


def values(row):
    return {name: metric["value"] for name, metric in row["metrics"].items()}
