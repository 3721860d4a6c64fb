"""Times `dense` exports in ONNX Runtime, in turn with the FP32 export and with its `quantize_dynamic`.

    python benchmarks/onnx_runtime.py sentence-transformers/all-MiniLM-L6-v2 --data eval.txt
    python benchmarks/onnx_runtime.py google/vit-base-patch16-224
    python benchmarks/onnx_runtime.py microsoft/resnet-50

All are traced alike, and run on one thread with default options. The error is relative to FP32, and
is that of each text's mean embedding, or of the logits of scikit-learn's two sample photographs.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import transformers
from onnxruntime.quantization import quantize_dynamic
from sklearn.datasets import load_sample_images
from tabulate import tabulate

TEXT_SHAPES = ((1, 16), (4, 128))
BATCHES = 16
PEER = "quantize_dynamic"
# Its most accurate settings: a scale for each output, and float embeddings and convolutions.
CAREFUL = {"per_channel": True, "op_types_to_quantize": ["MatMul"]}


def exported(model: str, backend: str, folder: Path, *flags: str) -> Path:
    if not (out := folder / backend).exists():
        command = [
            "quantize",
            "--model",
            model,
            "--backend",
            backend,
            "--export",
            "onnx",
            "--out",
            out,
            *flags,
        ]
        subprocess.run([sys.executable, "-m", "qplug", *command], check=True, stdout=subprocess.DEVNULL)
    return out / "onnx/model.onnx"


def text_inputs(model: str, data: Path) -> dict[str, list[dict]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    words = data.read_text().split()
    inputs = {}
    for batch, length in TEXT_SHAPES:
        texts = [" ".join(words[start * 200 : (start + 1) * 200]) for start in range(BATCHES * batch)]
        options = {"truncation": True, "max_length": length, "return_tensors": "np"}
        inputs[f"{batch} x {length}"] = [
            dict(tokenizer(texts[start::BATCHES], **options)) for start in range(BATCHES)
        ]
    return inputs


def image_inputs(model: str) -> dict[str, list[dict]]:
    processor = transformers.AutoProcessor.from_pretrained(model)
    return {"1 image": [dict(processor(each, return_tensors="np")) for each in load_sample_images().images]}


def results(session, feeds: list[dict]) -> np.ndarray:
    outputs = np.concatenate([session.run(None, feed)[0] for feed in feeds])
    return outputs.mean(1) if outputs.ndim == 3 else outputs


def timings(sessions: dict, feed: dict, seconds: float) -> dict[str, list[float]]:
    """Give each session's milliseconds in each round. A first call warms the caches, as in a server."""
    times, end = {name: [] for name in sessions}, time.perf_counter() + seconds
    while time.perf_counter() < end:
        for name, session in sessions.items():
            session.run(None, feed)
            start = time.thread_time()
            session.run(None, feed)
            times[name].append(1000 * (time.thread_time() - start))
    return times


def main(arguments: argparse.Namespace, folder: Path) -> None:
    flags = ["--calibration", arguments.calibration] if arguments.calibration else []
    paths = {"FP32": exported(arguments.model, "float", folder)}
    paths |= {each: exported(arguments.model, each, folder, *flags) for each in arguments.backends.split(",")}
    peers = {PEER: (paths["FP32"], {}), f"{PEER}, careful": (paths["FP32"], CAREFUL)}
    if arguments.against:
        peers[f"{PEER} of --against"] = (arguments.against, {})
    for index, (name, (source, settings)) in enumerate(peers.items()):
        paths[name] = folder / f"peer-{index}.onnx"
        quantize_dynamic(source, paths[name], **settings)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {name: onnxruntime.InferenceSession(path, options) for name, path in paths.items()}
    inputs = text_inputs(arguments.model, arguments.data) if arguments.data else image_inputs(arguments.model)
    rows = []
    for shape, feeds in inputs.items():
        reference, times = results(sessions["FP32"], feeds), timings(sessions, feeds[0], arguments.seconds)
        for name, session in sessions.items():
            errors = np.linalg.norm(results(session, feeds) - reference, axis=1)
            speeds = (np.median(np.divide(times[other], times[name])) for other in ("FP32", PEER))
            error = (errors / np.linalg.norm(reference, axis=1)).mean()
            rows.append([shape, name, statistics.median(times[name]), *speeds, error])
    headers = ["input", "model", "ms", "speed over FP32", f"over {PEER}", "error"]
    print(tabulate(rows, headers, floatfmt=".3f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, help="a text file, for a model that reads text")
    parser.add_argument("--calibration", help="as qplug quantize takes it")
    parser.add_argument("--against", type=Path, help="another exporter's FP32 file, to quantize too")
    parser.add_argument("--backends", default="dense")
    parser.add_argument("--seconds", type=float, default=10, help="for the timings of each shape")
    parser.add_argument("--folder", type=Path, help="keeps the exports for the next run")
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(parsed, parsed.folder or Path(scratch))
