"""The runtime `llama.cpp` gives the figures of llama.cpp's own programs."""

import json
import math
import re

import exports
import pytest
import torch
from command_line import Project, values
from gguf_models import gguf_model
from llama_cpp_programs import llama_cpp, needs_llama_cpp

import qplug
from qplug_llama_cpp import hooks

pytest.importorskip("gguf")
pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp gives other tokens")
CPU = torch.device("cpu")


def gguf_file(model, path, kind="qwen2"):
    qplug.quantize(model, "float")
    return qplug.export(model, path, "gguf", companions={"tokenizer": exports.tokenizer(kind)})


@needs_llama_cpp
@pytest.mark.parametrize(("kind", "length", "vocabulary"), [("qwen2", 32, 448), ("sentencepiece", 25, 449)])
@torch.no_grad()
def test_each_window_gets_the_scores_of_torch_on_the_very_same_tokens(tmp_path, kind, length, vocabulary):
    served, other = (gguf_model("llama", vocab_size=vocabulary) for _ in range(2))
    other.lm_head.weight.add_(0.5 * other.lm_head.weight.std() * torch.randn_like(other.lm_head.weight))
    session = hooks.qplug_open_model(gguf_file(served, tmp_path / "m.gguf", kind), CPU, tmp_path)
    windows, context = (
        torch.randint(3, 300, (3, length), generator=torch.Generator().manual_seed(0)),
        length // 2,
    )

    def predictions(model, window):
        return model(window[None]).logits[0, context:-1].log_softmax(-1)

    scores = session.score(windows, context, lambda window: predictions(other, window))
    for window, score in zip(windows, scores, strict=True):
        ours, theirs = predictions(served, window), predictions(other, window)
        loss, kl = -ours.gather(1, window[context + 1 :, None]), (theirs.exp() * (theirs - ours)).sum(1)
        assert score.loss == pytest.approx(loss.mean().item(), rel=1e-3)
        assert score.kl == pytest.approx(kl.mean().item(), rel=5e-3)
        same = ours.argmax(1) == theirs.argmax(1)
        assert score.agreement == pytest.approx(same.float().mean().item(), abs=1e-3)


@needs_llama_cpp
def test_a_batch_is_timed_and_a_damaged_file_gives_the_programs_own_reason(tmp_path):
    file = gguf_file(gguf_model("llama"), tmp_path / "m.gguf")
    session = hooks.qplug_open_model(file, CPU, tmp_path)
    assert all(min(session.time(torch.zeros(batch, 254, dtype=torch.long), 4)) > 0 for batch in (1, 3))
    assert session.peak_bytes() > file.stat().st_size
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(qplug.QplugError, match=r"llama-bench ended with status 1: .*error"):
        session.time(torch.zeros(1, 8, dtype=torch.long), 4)


@needs_llama_cpp
def test_flash_attention_is_as_in_llama_bench_unless_the_user_sets_it(tmp_path, monkeypatch):
    file = gguf_file(gguf_model("llama"), tmp_path / "m.gguf")
    theirs = json.loads(
        llama_cpp("bench", "-m", file, "-p", 2, "-n", 0, "-r", 1, "-t", 1, "-o", "jsonl").stdout
    )
    state = {False: "off", True: "on"}.get(theirs["flash_attn"], "auto")
    assert f"flash attention {state}" in hooks.qplug_open_model(file, CPU, tmp_path).notes[0]
    monkeypatch.setenv("LLAMA_ARG_FLASH_ATTN", "on")
    assert "flash attention on" in hooks.qplug_open_model(file, CPU, tmp_path).notes[0]


def test_a_files_header_gives_its_sizes_and_its_tokens(tmp_path):
    file = gguf_file(gguf_model("llama"), tmp_path / "m.gguf")
    facts = hooks.qplug_inspect_model(tmp_path)
    assert (facts.sizes["vocab_size"], facts.sizes["intermediate_size"]) == (448, 192)
    assert facts.tokens[100] == exports.tokenizer("qwen2").convert_ids_to_tokens(100)
    (tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:500])
    with pytest.raises(qplug.UsageError, match=r"cut\.gguf is no whole language model"):
        hooks.qplug_inspect_model(tmp_path / "cut.gguf")
    with pytest.raises(qplug.UsageError, match="holds 2 models in GGUF; name one file"):
        hooks.qplug_inspect_model(tmp_path)


def test_without_its_programs_it_names_the_command_that_installs_them(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "conda install -c conda-forge llama.cpp" in hooks.qplug_describe_runtime().missing


@needs_llama_cpp
@pytest.mark.extended
def test_one_table_has_our_file_and_theirs_with_the_kl_of_llama_perplexity(tmp_path):
    project, model = Project(tmp_path), gguf_model("llama")
    model.save_pretrained(tmp_path / "tiny")
    exports.tokenizer("qwen2").save_pretrained(tmp_path / "tiny")
    floats, theirs, text = gguf_file(model, tmp_path / "f.gguf"), tmp_path / "Q4.gguf", tmp_path / "text.txt"
    llama_cpp("quantize", floats, theirs, "Q4_0", 1)
    text.write_text(exports.TEXT.replace("\n", "") * 20)
    flags = "--backends int4:method=nearest --against Q4.gguf --data text.txt --seq-len 256 --samples 2"
    done = project.call(
        f"run --model tiny --runtime torch,llama.cpp {flags} --repeats 1 --no-reload --format json"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = {(row["runtime"], row["variant"]): values(row) for row in json.loads(done.stdout)["results"]}
    assert len(rows) == 6

    shared = ["-c", 256, "-b", 256, "-t", 1, "--kl-divergence-base", tmp_path / "base"]
    llama_cpp("perplexity", "-m", floats, "-f", text, "--chunks", 2, "--no-escape", *shared)
    said = llama_cpp("perplexity", "-m", theirs, "--kl-divergence", *shared, until="Same top p:").stdout
    assert rows["llama.cpp", "Q4.gguf"]["kl"] == pytest.approx(
        float(re.search(r"Mean +KLD: +(\S+)", said)[1]), rel=0.02
    )
    # Torch scores the same half of each window, but does not round the inputs of its layers.
    assert rows["torch", "Q4.gguf"]["kl"] == pytest.approx(rows["llama.cpp", "Q4.gguf"]["kl"], rel=0.1)
    assert math.isclose(
        *(rows[each, "baseline"]["perplexity"] for each in ("torch", "llama.cpp")), rel_tol=1e-3
    )
