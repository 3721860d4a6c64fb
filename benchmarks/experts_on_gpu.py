"""Times the compression of a built-in mixture of experts on a GPU, in seconds a block."""

import argparse
import time

import torch

import qplug
from qplug_models.language_shapes import SHAPES, random_language_model


def time_quantizing(config, variant, windows, length, device):
    """Return the seconds, and the most bytes that the work needed beside the float model."""
    model = random_language_model(config, device, torch.bfloat16, seed=0)
    tokens = torch.randint(config.vocab_size, (windows, 1, length), device=device)
    batches = [{"input_ids": window, "use_cache": False, "logits_to_keep": 1} for window in tokens]
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    qplug.quantize(model, variant, batches)
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() - before


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b-a3b")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--variants", nargs="+", default=["int4", "int4:method=nearest", "dense"])
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--seq-len", type=int, default=2048)
    options, gpu = parser.parse_args(), torch.device("cuda")
    print(f"{torch.cuda.get_device_name()}, {options.windows} windows of {options.seq_len}")
    for variant in options.variants:
        # This loads CUDA's solvers and compiles the experts' kernels, which a whole model pays for only once.
        once, _ = time_quantizing(SHAPES[options.shape](2), variant, 1, options.seq_len, gpu)
        config = SHAPES[options.shape](options.layers)
        seconds, added = time_quantizing(config, variant, options.windows, options.seq_len, gpu)
        figures = f"{seconds / options.layers:.2f} s a block, {added / 1e9:.1f} GB more"
        print(f"{variant}: {figures}, after {once:.0f} s to warm up", flush=True)
