"""The search has less weighted squared error than llama.cpp's, whose library is called where it is found."""

import ctypes
import shutil
from pathlib import Path

import gguf
import numpy
import pytest
import torch

import qplug
from qplug.methods.scale_search import search_scales


@pytest.fixture(scope="module")
def ggml():
    program = shutil.which("llama-quantize")
    found = sorted(Path(program).resolve().parents[1].glob("lib/libggml-base.*")) if program else []
    return ctypes.CDLL(str(found[0])) if found else pytest.skip("needs llama.cpp's shared library")


@pytest.mark.parametrize("name", qplug.KNOWN_FORMATS)
def test_each_type_is_rounded_better_than_by_llama_cpp(ggml, name):
    weight, importance = 0.1 * torch.randn(64, 512), torch.randn(512).exp()
    format, kind = qplug.KNOWN_FORMATS[name], gguf.GGMLQuantizationType[name]
    blocks = numpy.zeros(gguf.quant_shape_to_byte_shape(weight.shape, kind), numpy.uint8)
    source, target, weights = map(
        ctypes.c_void_p, (weight.data_ptr(), blocks.ctypes.data, importance.data_ptr())
    )
    ggml.ggml_quantize_chunk(int(kind), source, target, *map(ctypes.c_int64, (0, *weight.shape)), weights)
    theirs = torch.from_numpy(gguf.dequantize(blocks, kind))

    grid = search_scales(weight.T.contiguous(), importance, format)[0]
    grid = grid.pick(torch.arange(512)[:, None] // format.group, 0)
    ours = grid.weights(grid.levels(weight.T, grid.inverses(), format)).T
    assert ((ours - weight).square() @ importance).sum() < ((theirs - weight).square() @ importance).sum()
