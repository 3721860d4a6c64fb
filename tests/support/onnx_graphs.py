"""Exports models to ONNX, and runs the files as a user would, with no session option."""

import onnxruntime
import torch

import qplug


def exported(model, folder, example=None, **companions):
    qplug.export(model, folder, "onnx", companions={"example_inputs": example, **companions})
    return opened(folder)


def opened(folder):
    """Give a function from named tensors to named tensors."""
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    names = [each.name for each in session.get_outputs()]

    def run(**inputs):
        arrays = session.run(None, {name: each.numpy() for name, each in inputs.items()})
        return dict(zip(names, map(torch.from_numpy, arrays), strict=True))

    run.shapes = {each.name: each.shape for each in session.get_inputs()}
    return run
