"""`qplug quantize` on random mixtures of experts that it cannot hold. Linux only.

python benchmarks/larger_than_memory.py capped FOLDER    8 GB to both exports, under `ulimit -d` of 3 GB
python benchmarks/larger_than_memory.py depth FOLDER     memory and time with calibration, at 2 to 20 blocks
python benchmarks/larger_than_memory.py block FOLDER     one block of DeepSeek-V3, on a GPU unless --tiny

FOLDER is a new one with room for the model four times over, and is removed at the end. Nothing is downloaded.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import resource
import shutil
import string
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import transformers

CAP = 3 * 10**9
# DeepSeek-V3 has three dense blocks too, each a twentieth of the size.
DEEPSEEK_BLOCKS = 58
SMALL_VOCABULARY = 49152
WORDS = 8192
# Drawing billions of numbers would take longer than quantizing them, so weights are cut from twice this many.
RUN = 2**24
TENSORS_IN_A_FILE = 48


def qwen(blocks, width, inner, experts):
    sizes = {"hidden_size": width, "moe_intermediate_size": inner, "vocab_size": SMALL_VOCABULARY}
    heads = {"head_dim": 64, "num_attention_heads": width // 64, "num_key_value_heads": 2}
    return transformers.Qwen3MoeConfig(
        num_hidden_layers=blocks,
        num_experts=experts,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        **sizes,
        **heads,
    )


def deepseek(blocks, tiny):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "n_routed_experts": 16, "n_group": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 64, "kv_lora_rank": 64}
    changes = sizes | heads | {"topk_group": 1, "num_experts_per_tok": 2, "vocab_size": WORDS} if tiny else {}
    return transformers.DeepseekV3Config(num_hidden_layers=blocks, first_k_dense_replace=0, **changes)


def write_model(config, folder):
    """Write the files, with the experts apart as on the hub. Returns the bytes."""
    config.dtype = torch.bfloat16
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(skeleton).__name__]
    config.save_pretrained(folder)
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(words(), WORDS, show_progress=False)
    tokenizer.save_pretrained(folder)
    shapes = dict(stored_shapes(skeleton))
    noise = torch.randn(2 * RUN, dtype=torch.bfloat16).mul_(0.02)
    files = {name: f"{index // TENSORS_IN_A_FILE}.safetensors" for index, name in enumerate(shapes)}
    with ThreadPoolExecutor() as pool:
        writes = [
            pool.submit(write_file, folder / file, {name: shapes[name] for name in names}, noise)
            for file, names in itertools.groupby(files, files.get)
        ]
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return sum(each.result() for each in writes)


def write_file(path, shapes, noise):
    """safetensors' own writer would need a copy of every tensor first. Returns the bytes."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + noise.itemsize * shape.numel()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
    text, starts = json.dumps(header).encode(), random.Random(path.name)
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            for left in range(shape.numel(), 0, -RUN):
                run = noise[starts.randrange(RUN) :][: min(left, RUN)]
                # Faint embeddings would drown in their context, and a window would reach only a few experts.
                run = run + 1 if "norm" in name else run * 50 if "embed" in name else run
                file.write(run.view(torch.uint8).numpy())
    return end


def stored_shapes(skeleton):
    for name, tensor in skeleton.state_dict().items():
        stack, _, role = name.rpartition(".")
        if not stack.endswith(".experts"):
            yield name, tensor.shape
            continue
        parts = ("gate_proj", "up_proj") if role == "gate_up_proj" else (role,)
        for index, expert in enumerate(tensor):
            yield from (
                (f"{stack}.{index}.{part}.weight", expert.chunk(len(parts))[0].shape) for part in parts
            )


def words():
    letters = random.Random(0)
    return [" " + "".join(letters.choices(string.ascii_lowercase, k=4)) for _ in range(WORDS)]


def write_text(path):
    path.write_text("".join(random.choices(words(), k=200_000)))
    return path


def quantize(model, *flags, cap=None):
    """Give the command's row, with its seconds and the most anonymous memory that its processes held."""
    out, report = model.with_name("out"), model.with_name("report.json")
    limit = cap and (lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)))
    command = [sys.executable, "-m", "qplug", "quantize", "--model", model, "--out", out, "--format", "json"]
    start, before = time.perf_counter(), sum(os.times()[2:4])
    with report.open("w") as file:
        process = psutil.Popen([*command, *map(str, flags)], stdout=file, preexec_fn=limit)
    peak = gpu_peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            held = (each.memory_info() for each in (process, *process.children(recursive=True)))
            peak = max(peak, sum(each.rss - each.shared for each in held))
        if "cuda" in flags:
            free, total = torch.cuda.mem_get_info()
            gpu_peak = max(gpu_peak, total - free)
        time.sleep(0.1)
    (row,) = json.loads(report.read_text())["results"]
    assert row["status"] == "ok", row["reason"]
    shutil.rmtree(out)
    figures = {name: metric["value"] for name, metric in row["metrics"].items()}
    quality = f"a KL of {figures['kl']:.2g}" if "kl" in figures else f"no KL, since {row['absent']['kl']}"
    print(
        f"  {time.perf_counter() - start:.0f} s ({sum(os.times()[2:4]) - before:.0f} on the CPU), of which "
        f"{figures['quantize_s']:.1f} quantizing; {peak / 1e6:.0f} MB anonymous at the peak; wrote "
        f"{figures['disk_bytes'] / 1e6:.0f} MB with {quality}",
        flush=True,
    )
    for remark in (*row["notes"], *row["warnings"]):
        print(f"  {remark}")
    return figures | {"gpu_peak": gpu_peak}


def capped(folder, tiny):
    size = write_model(qwen(2 if tiny else 20, 1024, 512, 128), folder / "model")
    for format in ("compressed-tensors", "gguf"):
        print(f"{size / 1e9:.1f} GB to {format}, under a cap of {CAP / 1e9:g} GB")
        quantize(
            folder / "model", "--backend=int4:method=nearest", "--device=cpu", "--export", format, cap=CAP
        )


def depth(folder, tiny):
    data = ("--calibration", write_text(folder / "text.txt"), "--calibration-samples", 8, "--seq-len", 128)
    for blocks in (2,) if tiny else (2, 10, 20):
        size = write_model(qwen(blocks, 512, 256, 32), folder / str(blocks))
        print(f"{blocks} blocks, {size / 1e6:.0f} MB")
        quantize(folder / str(blocks), "--backend=int4", "--device=cpu", *data)


def block(folder, tiny):
    data = ("--calibration", write_text(folder / "text.txt"), "--calibration-samples", 4 if tiny else 128)
    start = time.perf_counter()
    size = write_model(deepseek(1, tiny), folder / "model")
    seconds = time.perf_counter() - start
    print(f"one block with its table and head, {size / 1e9:.2f} GB, written in {seconds:.0f} s", flush=True)
    figures = quantize(
        folder / "model", "--backend=int4", "--offload", "--device", "cpu" if tiny else "cuda", *data
    )
    seconds = figures["quantize_s"]
    print(f"  {figures['gpu_peak'] / 1e9:.1f} GB of the GPU at the peak, with its allocator's cache")
    print(f"  {DEEPSEEK_BLOCKS} such blocks would take {DEEPSEEK_BLOCKS * seconds / 3600:.2g} hours")


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (capped, depth, block)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tiny", action="store_true", help="check the script at a small size")
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    arguments.folder.mkdir(parents=True)
    try:
        benchmarks[arguments.benchmark](arguments.folder, arguments.tiny)
    finally:
        shutil.rmtree(arguments.folder)
