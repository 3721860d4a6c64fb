"""How far the decode loop's predictions lie from those of the same model in eager mode.

    python benchmarks/decoding_accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct text.txt baseline int4 dense

The model is in FP16. It calibrates on the text, and then samples 256 tokens after a prompt from it.
"""

import argparse
import copy
from pathlib import Path

import torch
from decoding import divergences
from transformers import AutoModelForCausalLM, AutoTokenizer

import qplug

WINDOWS, WINDOW, PROMPT, STEPS = 8, 512, 64, 256


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("variants", nargs="+")
    options = parser.parse_args()
    baseline = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float16).cuda()
    tokens = AutoTokenizer.from_pretrained(options.model)(
        options.text.read_text("utf-8"), return_tensors="pt"
    )
    *windows, last = tokens.input_ids.cuda().split(WINDOW, dim=1)[: WINDOWS + 1]
    for variant in options.variants:
        model = baseline
        if variant != "baseline":
            qplug.quantize(model := copy.deepcopy(baseline), variant, calibration=windows)
        fast = qplug.graphed(model)
        torch.manual_seed(0)
        steps = divergences(fast, model, last[:, :PROMPT], STEPS, do_sample=True)
        print(
            f"{variant}: mean KL {steps.mean():.2g}, most {steps.max():.2g}, {fast.generate.implementation}"
        )


if __name__ == "__main__":
    main()
