"""Times 8-bit attention, with its rounding, beside cuDNN's, and measures its error on real activations.

python benchmarks/attention.py speed                                             # on Hopper
python benchmarks/attention.py error --image photo.jpg --data wikitext-eval.txt  # there or on a CPU
"""

import argparse
import functools
import statistics
from pathlib import Path

import torch
import transformers
from PIL import Image
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from qplug.measure.clocks import Effort, time_device, time_eager
from qplug_kernels.attention import dispatch, launch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# Wan-14B at 81 frames, FLUX.1 and SD3.5-large.
SHAPES = ((1, 40, 32760, 128), (1, 24, 4608, 128), (2, 38, 4429, 64))
EFFORT = Effort(repeats=5, seconds=0)


def cudnn(*tensors):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return functional.scaled_dot_product_attention(*tensors)


def cosine(actual, expected):
    return float(functional.cosine_similarity(actual.double().flatten(), expected.double().flatten(), 0))


def speed(arguments):
    for shape in SHAPES:
        batch, heads, tokens, width = shape
        noise = torch.randn(3, batch, tokens, heads, width, device=DEVICE, dtype=torch.bfloat16)
        tensors = noise.transpose(2, 3).unbind()
        calls = {
            "cuDNN": functools.partial(cudnn, *tensors),
            "qplug": functools.partial(launch.attend, *tensors, width**-0.5),
        }
        outputs = [call() for call in calls.values()]
        eager = statistics.median(time_eager([calls["cuDNN"]], DEVICE, EFFORT)[0])
        times = list(
            map(statistics.median, time_device([[each] for each in calls.values()], DEVICE, EFFORT, eager))
        )
        for name, ms, output in zip(calls, times, outputs, strict=True):
            rate = 4 * batch * heads * tokens**2 * width / ms / 1e9
            figures = f"{ms:.3f} ms, {rate:.0f} TOP/s, {times[0] / ms:.2f}x"
            print(f"{list(shape)}, {name}: {figures}, cosine {cosine(output, outputs[0]):.5f}", flush=True)


class Cosines(TorchFunctionMode):
    """Compares each layer's 8-bit attention with FP32's, on BF16 inputs and without the layer's mask."""

    def __init__(self):
        super().__init__()
        self.found, self.kernel = [], dispatch.implementation("auto", DEVICE) or "reference"

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is functional.scaled_dot_product_attention:
            tensors = [each.bfloat16() for each in args[:3]]
            expected = func(*(each.float() for each in tensors), enable_gqa=True)
            rounded = dispatch.int8_attention(*tensors, tensors[0].shape[3] ** -0.5, self.kernel)
            self.found.append(cosine(rounded, expected))
        return func(*args, **(kwargs or {}))


def error(arguments):
    vision, language = "facebook/dinov2-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
    sizes = {"size": {"shortest_edge": 728}, "crop_size": 728}
    image = transformers.AutoProcessor.from_pretrained(vision, **sizes)
    text = transformers.AutoTokenizer.from_pretrained(language)
    inputs = {
        vision: image(Image.open(arguments.image), return_tensors="pt"),
        language: text(arguments.data.read_text(), truncation=True, max_length=2048, return_tensors="pt"),
    }
    for name, call in inputs.items():
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).to(DEVICE)
        with Cosines() as cosines:
            model(**call.to(DEVICE))
        mean, worst = statistics.mean(cosines.found), min(cosines.found)
        print(f"{name}, {cosines.kernel}: cosine {mean:.5f} in the mean, {worst:.5f} in the worst layer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("speed").set_defaults(run=speed)
    with_files = commands.add_parser("error")
    with_files.set_defaults(run=error)
    with_files.add_argument("--image", type=Path, required=True)
    with_files.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    with torch.no_grad():
        arguments.run(arguments)
