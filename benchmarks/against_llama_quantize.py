"""`qplug tune --export gguf --max-size` beside llama-quantize with an imatrix, by llama.cpp's own KL.

    python benchmarks/against_llama_quantize.py HuggingFaceTB/SmolLM2-135M-Instruct IQ4_XS Q4_K_M \\
        --data wikitext-eval.txt --calibration wikitext-calibration.txt --work smol/ --reproduce
    python benchmarks/against_llama_quantize.py ibm-granite/granite-3.1-1b-a400m-instruct Q4_K_M Q3_K_M \\
        --data wikitext-eval.txt --calibration wikitext-calibration.txt --work granite/ --layers 4

Both tools calibrate on 16 windows of 256 tokens, and KL is taken over 12. llama.cpp's programs must be on the
PATH. `--work` keeps the float model, its logits and the peers for later runs, so give each model its own.
"""

import argparse
import filecmp
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

WINDOW, CALIBRATION_WINDOWS, WINDOWS = 256, 16, 12


def run(*command):
    """Give the output, and the CPU seconds, which other programs on the machine do not inflate."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(f"{' '.join(finished.args)} failed:\n{finished.stdout}{finished.stderr}")
    return finished.stdout + finished.stderr, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def kept(path, make):
    """Have `make` write the path unless it exists. An interrupted step leaves nothing under that name."""
    if not path.exists():
        make(partial := path.with_name(f"partial-{path.name}"))
        partial.rename(path)
    return path


def export(folder, *arguments):
    shutil.rmtree(folder, ignore_errors=True)
    _, seconds = run(sys.executable, "-m", "qplug", *arguments, "--export", "gguf", "--out", folder)
    (file,) = folder.glob("*.gguf")
    return file, seconds


def shorten(model, layers, folder):
    import transformers

    whole = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    whole.model.layers, whole.config.num_hidden_layers = whole.model.layers[:layers], layers
    whole.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)


class LlamaCpp:
    def __init__(self, model, args):
        self.work, self.threads = args.work, args.threads
        self.window = ("-c", WINDOW, "-b", WINDOW, "-t", args.threads)
        uncompressed = ("quantize", "--model", model, "--backend", "float")
        self.float = kept(
            args.work / "float.gguf", lambda path: export(args.work / "float", *uncompressed)[0].rename(path)
        )
        gather = ("-f", args.calibration, "--chunks", CALIBRATION_WINDOWS, "--no-ppl", "-o")
        self.imatrix = kept(
            args.work / "imatrix.gguf", lambda path: self.on_float("llama-imatrix", *gather, path)
        )
        score = ("-f", args.data, "--chunks", WINDOWS, "--kl-divergence-base")
        self.logits = kept(
            args.work / "logits.bin", lambda path: self.on_float("llama-perplexity", *score, path)
        )

    def on_float(self, program, *arguments):
        """The same weights in FP32 run several times as fast as in BF16 on most CPUs."""
        wide = kept(
            self.work / "F32.gguf", lambda path: run("llama-quantize", self.float, path, "F32", self.threads)
        )
        run(program, "-m", wide, *self.window, *arguments)

    def peer(self, kind):
        """Give the file of one of llama-quantize's types, and its KL."""
        command = ("llama-quantize", "--imatrix", self.imatrix, self.float)
        file = kept(self.work / f"{kind}.gguf", lambda path: run(*command, path, kind, self.threads))
        log = kept(self.work / f"{kind}.kl", lambda path: path.write_text(self.compare(file)))
        return file, kl_in(log.read_text())

    def compare(self, file):
        against = ("--kl-divergence-base", self.logits, "--kl-divergence")
        return run("llama-perplexity", "-m", file, *self.window, *against)[0]


def kl_in(log):
    return float(re.search(r"Mean\s+KLD:\s+(\S+)", log)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("peers", nargs="+", help="llama-quantize's types")
    parser.add_argument("--data", required=True)
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--layers", type=int, help="keep only the first blocks")
    parser.add_argument("--threads", type=int, default=1, help="for llama.cpp")
    parser.add_argument(
        "--dtype", default="float32", help="a CPU without 16-bit products is quickest in this"
    )
    parser.add_argument("--reproduce", action="store_true", help="time quantize with each tuned recipe")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    model = args.model
    if args.layers:
        model = kept(args.work / "model", lambda path: shorten(args.model, args.layers, path))
    llama = LlamaCpp(model, args)
    peers = {kind: llama.peer(kind) for kind in args.peers}
    flags = ("--model", model, "--dtype", args.dtype, "--calibration", args.calibration)
    flags += ("--calibration-samples", CALIBRATION_WINDOWS, "--seq-len", WINDOW)

    for kind, (peer, peer_kl) in peers.items():
        limit, folder = peer.stat().st_size, args.work / f"tuned-{kind}"
        print(f"{kind}: {limit:,} bytes, KL {peer_kl:.4f}", flush=True)
        file, seconds = export(folder, "tune", *flags, "--max-size", f"{limit}B")
        kl = kl_in(llama.compare(file))
        figures = f"{file.stat().st_size:,} bytes, KL {kl:.4f}, which is {kl / peer_kl:.2f} of the peer's"
        print(f"  tuned: {figures}, in {seconds:.0f} s of CPU", flush=True)
        if args.reproduce:
            again, once = export(args.work / "again", "quantize", *flags, "--recipe", folder / "recipe.toml")
            outcome = "the same file" if filecmp.cmp(file, again, shallow=False) else "ANOTHER FILE"
            print(f"  its recipe gives {outcome} in {once:.0f} s; tune took {seconds / once:.2f} times that")


if __name__ == "__main__":
    main()
