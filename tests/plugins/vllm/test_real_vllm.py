"""The real vLLM, which `QPLUG_VLLM_PYTHON` names, gives an export the perplexity that qplug does."""

import contextlib
import math
import os

import exports
import pytest
import torch
import transformers

import qplug
from qplug_vllm import hooks

pytestmark = [
    pytest.mark.hub,
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not os.environ.get("QPLUG_VLLM_PYTHON"), reason="QPLUG_VLLM_PYTHON is not set"),
]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("variant", ["int4:method=nearest:kernel=reference", "dense:smooth=false"])
@torch.no_grad()
def test_smollm2(tmp_path, shared_data, variant):
    text = (shared_data / "wikitext-eval.txt").read_text(encoding="utf-8")[:20_000]
    windows = torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME).encode(text)[:2048]).view(8, 256)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    qplug.quantize(model, exports.planned(model, variant, "compressed-tensors", {}))
    folder = qplug.export(model, tmp_path / "export", "compressed-tensors")
    workload = qplug.Workload(model, details={"batch": 2, "seq_len": 256})
    device, losses = torch.device("cuda" if torch.cuda.is_available() else "cpu"), []

    def predictions(window):
        own = model(window[None]).logits[0, :-1].log_softmax(-1)
        losses.append(torch.nn.functional.nll_loss(own, window[1:]).item())
        return own

    with contextlib.closing(hooks.qplug_open_model(folder, workload, device, tmp_path)) as session:
        scores = session.score(windows, 0, predictions)
        assert min(session.time(windows[:2], 4)) > 0
    theirs, ours = (math.exp(sum(each) / 8) for each in ([score.loss for score in scores], losses))
    print(f"{session.implementation}: {theirs:.3f}, and {ours:.3f} in qplug")
    assert theirs == pytest.approx(ours, rel=0.01)
