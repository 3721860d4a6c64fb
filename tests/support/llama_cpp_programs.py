"""Runs llama.cpp's programs on an exported file."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time

import pytest
import torch

MAX_RUNS = 20
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp")


def llama_cpp(program, *arguments, until=""):
    """The programs exit without waiting for their log, so a busy machine can lose the line `until`."""
    command = [f"llama-{program}", *map(str, arguments)]
    streams = {"capture_output": True, "text": True, "errors": "replace", "stdin": subprocess.DEVNULL}
    for _ in range(MAX_RUNS):
        done = subprocess.run(command, check=True, **streams)
        if until in done.stdout + done.stderr:
            break
    return done


def their_perplexity(path, text, window, chunks):
    arguments = ["-m", path, "-f", text, "-c", window, "-b", window, "--chunks", chunks, "-t", 1]
    done = llama_cpp("perplexity", *arguments, "--no-escape", until="PPL = ")
    return float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def their_tokens(path, text):
    return json.loads(llama_cpp("tokenize", "-m", path, "-f", text, "--ids", "--no-escape").stdout)


@torch.no_grad()
def our_perplexity(model, tokenizer, tokens, window, chunks):
    """As llama.cpp scores: the second half of each chunk, which starts as a text would."""
    windows = torch.tensor(tokens[: window * chunks]).view(chunks, window)
    if tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        windows[:, 0] = tokenizer.bos_token_id
    logits = model(windows).logits[:, window // 2 : -1].float()
    return torch.nn.functional.cross_entropy(logits.mT, windows[:, window // 2 + 1 :]).exp().item()


def their_logits(path, text):
    """Give the tokens [T] and the logits [T, vocabulary], with keys and values that stay in FP32."""
    import gguf

    results, exact = path.with_name("results.out"), ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    llama_cpp("results", "-m", path, "-p", text, "-o", results, "-c", 256, "-t", 1, "--no-escape", *exact)
    tensors = {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(results).tensors}
    results.unlink()
    return tensors["tokens"].long(), tensors["logits"].view(len(tensors["tokens"]), -1)


def widened(path):
    """Have llama.cpp decode a file to FP32, so that it then rounds no layer's inputs."""
    wide = path.with_name("wide.out")
    llama_cpp("quantize", "--allow-requantize", path, wide, "F32", 1)
    return wide


@contextlib.contextmanager
def their_server(path, *arguments):
    """Yield a function that completes a prompt. The log is beside the model, and "<media>" marks an image."""
    import httpx

    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, path.with_name("server.log").open("w") as log:
        socket = f"{folder}/llama.sock"
        exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"]
        command = [
            "llama-server",
            "-m",
            path,
            "--host",
            socket,
            "-c",
            512,
            "-t",
            1,
            "-np",
            1,
            *exact,
            *arguments,
        ]
        environment = os.environ | {"LLAMA_MEDIA_MARKER": "<media>"}
        server = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        client = httpx.Client(transport=httpx.HTTPTransport(uds=socket), base_url="http://llama", timeout=120)

        def complete(prompt, **settings):
            return client.post("/completion", json={"prompt": prompt, **settings}).raise_for_status().json()

        try:
            while True:
                assert server.poll() is None, path.with_name("server.log").read_text(errors="replace")[-2000:]
                with contextlib.suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.05)
            yield complete
        finally:
            server.terminate()
            server.wait()
