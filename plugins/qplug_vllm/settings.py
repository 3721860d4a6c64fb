"""The arguments and the environment with which vLLM is started."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

import qplug

ARGUMENTS_VARIABLE = "QPLUG_VLLM_ARGS"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# vLLM's own share is of the whole GPU, on which the worker holds some memory.
_SHARE_OF_FREE_MEMORY = 0.85

_DEFAULTS = {
    # In GiB. vLLM would take nearly all of the machine's memory.
    "VLLM_CPU_KVCACHE_SPACE": "4",
}
_FIXED = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # With the engine in a process of its own, a batch's first row would start before its last has arrived.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # A window may fill the model's positions, and vLLM wants one more for a token that is never read.
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    # The script's neighbours are no libraries.
    "PYTHONSAFEPATH": "1",
}


def environment(python: Path, device: torch.device) -> dict[str, str]:
    variables = _DEFAULTS | dict(os.environ) | _FIXED
    # vLLM compiles with programs of its environment, such as ninja.
    variables["PATH"] = os.pathsep.join([str(python.parent), *os.get_exec_path()])
    if device.type == "cuda":
        index, visible = device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    else:
        variables["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    return variables


def default_arguments(device: torch.device, *, trusted: bool) -> dict[str, Any]:
    """Give the arguments of `vllm.LLM` that the user may change."""
    arguments: dict[str, Any] = {"trust_remote_code": trusted, "language_model_only": True}
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        arguments["gpu_memory_utilization"] = _SHARE_OF_FREE_MEMORY * free / total
    return arguments


def fixed_arguments(path: Path, batch: int, length: int) -> dict[str, Any]:
    """Give the arguments on which the figures rest, for `batch` rows of at most `length` tokens."""
    return {
        "model": str(path.absolute()),
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "enable_prefix_caching": False,
        "max_model_len": length,
        "max_num_seqs": batch,
        # A batch's prompts then take one step, and each later step has every row.
        "max_num_batched_tokens": batch * length,
        "logprobs_mode": "raw_logprobs",
        # This gives each output its times, and sends nothing.
        "disable_log_stats": False,
    }


def users_arguments(fixed: dict[str, Any]) -> dict[str, Any]:
    advice = f'{ARGUMENTS_VARIABLE} must be a JSON object such as {{"enforce_eager": true}}'
    try:
        arguments = json.loads(os.environ.get(ARGUMENTS_VARIABLE, "").strip() or "{}")
    except ValueError as error:
        raise qplug.UsageError(f"{advice}: {error}") from error
    if not isinstance(arguments, dict):
        raise qplug.UsageError(advice)
    if taken := arguments.keys() & fixed:
        raise qplug.UsageError(f"the measurement sets {min(taken)}; take it out of {ARGUMENTS_VARIABLE}")
    return arguments
