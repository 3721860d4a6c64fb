"""Tells whether the extra `onnx` is installed. This imports none of it."""

from __future__ import annotations

import importlib.util


def missing(*modules: str) -> str | None:
    """Name the first of these that is not installed, with the command that installs it."""
    absent = next((each for each in modules if importlib.util.find_spec(each) is None), None)
    return absent and f"the package {absent}: pip install 'qplug-quant[onnx]'"
