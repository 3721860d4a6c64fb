"""How far the decode loop's predictions lie from those of the same model in eager mode.

    python benchmarks/decoding_accuracy.py text HuggingFaceTB/SmolLM2-135M-Instruct text.txt baseline int4
    python benchmarks/decoding_accuracy.py routers gpt-oss-20b gemma4-26b-a4b glm4-moe-lite

With `text`, the model is in FP16. It calibrates on the text, and then samples 256 tokens after a prompt.

With `routers`, the weights are random and in BF16, and controls show how much of the KL comes from picks
of experts that rounding has flipped. Eager steps against one eager pass differ only in their arithmetic.
Then the pass is given the picks of the steps. Last, all experts are made alike, so that no pick matters.
"""

import argparse
import contextlib
import copy
import gc
from pathlib import Path

import torch
from decoding import SHAPES, divergences
from transformers import AutoModelForCausalLM, AutoTokenizer

import qplug
from qplug_models.language_shapes import random_language_model

WINDOWS, WINDOW, PROMPT, STEPS = 8, 512, 64, 256
ROUTED_PROMPT, ROUTED_STEPS = 512, 48


def on_text(options):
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


class Picks:
    """A hook on a block's experts. It notes the routing of the steps, and meets it again in the one pass."""

    def __init__(self, is_held):
        self.is_held, self.noted, self.flipped = is_held, [], None

    def __call__(self, module, arguments):
        inputs, picks, weights = arguments
        if len(picks) <= ROUTED_PROMPT:
            self.noted.append((picks, weights))
            return None
        earlier = [torch.cat(each) for each in zip(*self.noted, strict=True)]
        self.flipped = (picks.sort().values != earlier[0].sort().values).any(-1)[ROUTED_PROMPT:]
        return (inputs, *earlier) if self.is_held else None


@torch.no_grad()
def compare_routers(model, label):
    blocks = [each for name, each in model.named_modules() if name.endswith(".experts")]
    tokens = torch.randint(model.config.vocab_size, (1, ROUTED_PROMPT), device=model.device)
    fast = qplug.graphed(model)

    def show(case, stepper, notes=()):
        steps = divergences(stepper, model, tokens, ROUTED_STEPS)
        if stepper is fast:
            remark = fast.generate.implementation
        else:
            flipped = torch.stack([each.flipped for each in notes]).float()
            remark = f"{flipped.mean():.1%} of picks differ, {flipped[0].mean():.1%} in the first block"
        print(f"{label}, {case}: mean KL {steps.mean():.2g}, most {steps.max():.2g}, {remark}", flush=True)

    def show_eager(case, is_held):
        notes = [Picks(is_held) for _ in blocks]
        with contextlib.ExitStack() as hooks:
            for block, note in zip(blocks, notes, strict=True):
                hooks.enter_context(block.register_forward_pre_hook(note))
            show(case, model, notes)

    show("the loop", fast)
    show_eager("eager steps", is_held=False)
    show_eager("eager steps, picks held", is_held=True)
    for block in blocks:
        for stack in block.parameters():
            stack[1:] = stack[0]
    show("the loop, experts alike", fast)
    show_eager("eager steps, experts alike", is_held=False)


def on_routers(options):
    for shape in options.shapes:
        config = SHAPES[shape](options.layers)
        compare_routers(random_language_model(config, torch.device("cuda"), torch.bfloat16, seed=0), shape)
        gc.collect()
        torch.cuda.empty_cache()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    text, routers = commands.add_parser("text"), commands.add_parser("routers")
    text.add_argument("model")
    text.add_argument("text", type=Path)
    text.add_argument("variants", nargs="+")
    text.set_defaults(run=on_text)
    routers.add_argument("shapes", choices=SHAPES, nargs="+")
    routers.add_argument("--layers", type=int, help="fewer than the shape's own")
    routers.set_defaults(run=on_routers)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
