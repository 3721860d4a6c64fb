"""The machine and the software that a report's figures hold for."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

DISTRIBUTION = "qplug-quant"
_LIBRARIES = ("torch", "transformers", "diffusers")


def describe_software() -> dict[str, str | int]:
    """What can be said without importing torch."""
    facts: dict[str, str | int] = {"qplug": importlib.metadata.version(DISTRIBUTION)}
    if sha := _git_sha():
        facts["git_sha"] = sha
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[library] = importlib.metadata.version(library)
    return facts | {"python": platform.python_version(), "platform": platform.platform()}


def describe_device(device: torch.device) -> dict[str, str | int]:
    import torch

    facts: dict[str, str | int] = {"device": str(device), "torch": str(torch.__version__)}
    if device.type == "cpu":
        facts["device"] = f"cpu ({_processor()})"
    elif device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts |= {
            "device": gpu.name,
            "capability": f"{gpu.major}.{gpu.minor}",
            "cuda": str(torch.version.cuda),
            "processor": _processor(),
        }
    return facts | {"threads": torch.get_num_threads()}


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _git_sha() -> str | None:
    """The commit of the checkout that qplug runs from, or the one that pip installed."""
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(checkout), "rev-parse", "HEAD"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    origin = importlib.metadata.distribution(DISTRIBUTION).read_text("direct_url.json")
    sha: str | None = json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    return sha
