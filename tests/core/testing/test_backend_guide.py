"""Follows docs/contributing/writing-a-backend.md from an empty folder, and checks docs/example-plugin."""

import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import tiny_models
import torch
import transformers
from command_line import Project, rows, values

import qplug
from qplug import hookspecs
from qplug.testing import check_backend
from qplug.variants.resolve import resolve_variant

DOCS = Path(__file__).parents[3] / "docs"
GUIDE = (DOCS / "contributing" / "writing-a-backend.md").read_text()


def install(package, site):
    command = f"-m pip install --quiet --no-deps --no-index --no-build-isolation --target {site}"
    subprocess.run([sys.executable, *command.split(), package], check=True)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Writes and installs the listings of a text, and returns the project that has them."""

    def follow(text):
        project, package = Project(tmp_path), tmp_path / "package"
        (package / "qplug_mine").mkdir(parents=True)
        (package / "qplug_mine" / "__init__.py").touch()
        for name, listing in re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", text, re.DOTALL):
            with (package / name).open("a") as file:
                file.write(listing)
        install(package, project.site)
        monkeypatch.syspath_prepend(project.site)
        return project

    yield follow
    for name in [name for name in sys.modules if name.startswith("qplug_mine")]:
        del sys.modules[name]
    qplug.registry._manager_for.cache_clear()


def test_every_hook_has_an_example():
    hooks = {name for name in vars(hookspecs) if name.startswith("qplug_")}
    linked = re.findall(r"\]\(([./\w-]+(?:qplug_example/\w+|_hooks)\.py)\)", GUIDE)
    examples = GUIDE + (DOCS / "reference" / "runtimes.md").read_text()
    examples += "".join((DOCS / "contributing" / path).read_text() for path in linked)
    assert set(re.findall(r"def (qplug_\w+)", examples)) == hooks
    assert [hook for hook in hooks if hook not in GUIDE] == []


def test_the_first_sections_give_a_passing_backend(follow):
    project = follow(GUIDE.partition("## Optional hooks")[0])
    assert set(check_backend("mine").values()) == {"passed"}

    model = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3), torch.nn.Conv2d(8, 4, 3, padding_mode="reflect"))
    summary = qplug.quantize(model, "mine:protect=false")
    assert (summary.quantized, summary.skipped) == (["0"], {"1": "padding other than zeros"})

    done = project.call("run --model unet-small --backends mine:bits=9")
    assert done.returncode == 2
    assert "bits must be from 2 to 8, not 9" in done.stderr


def test_the_whole_guide_runs(follow):
    project = follow(GUIDE)
    assert set(check_backend("mine").values()) == {"passed"}

    model = tiny_models.mlp()
    qplug.quantize(model, "mine")
    assert not any(parameter.requires_grad for parameter in model.parameters())

    summary = qplug.quantize(tiny_models.mlp(), "mine:recover=10", list(torch.randn(8, 32, 64)))
    assert summary.recovered.after != summary.recovered.before

    hook = resolve_variant("mine").plugin.hook.qplug_make_bench_layer
    options, device = sys.modules["qplug_mine.hooks"].Options(), torch.device("cpu")
    layer = hook(case={"k": 32, "n": 8}, options=options, device=device, dtype=torch.half, seed=0)
    assert layer(torch.ones(32).half()).shape == (8,)

    convolution = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3))
    exported = {name: tiny_models.mlp() for name in ("mine", "levels", "int4")} | {"mine:bits=4": convolution}
    for number, (variant, model) in enumerate(exported.items()):
        qplug.quantize(model, f"{variant}:protect=false")
        with numpy.load(qplug.export(model, project.folder / f"codes{number}", "codes")) as arrays:
            weight = torch.from_numpy(arrays["0.values"] * arrays["0.scales"])
        torch.testing.assert_close(weight, model[0].dequantize().flatten(1))

    install(DOCS / "example-plugin", project.site)
    done = project.call("run --model example-mlp --backends mine,archive --repeats 3 --format json")
    assert done.returncode == 0, done.stderr
    results = rows(done.stdout)
    assert 0 < values(results["mine"])["rel_error"] < 0.05
    assert values(results["mine"])["agreement"] > 90
    assert 0 < values(results["archive"])["disk_bytes"] < 256 * 512 * 4


def test_the_example_plugin_passes(tmp_path, monkeypatch):
    install(DOCS / "example-plugin", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for variant in ("example", "example:bits=3"):
        assert set(check_backend(variant).values()) == {"passed"}


def test_the_guides_fusion_gives_its_block_a_forward(follow):
    follow(GUIDE)
    head = type("MyHead", (torch.nn.Module,), {})()
    head.norm, head.linear = torch.nn.LayerNorm(64), torch.nn.Linear(64, 16)
    qplug.quantize(torch.nn.Sequential(head), "int4:protect=false")
    input = torch.randn(2, 64)
    assert torch.equal(head(input), head.linear(head.norm(input)))


class MyBigramModel(transformers.PreTrainedModel, transformers.GenerationMixin):
    def __init__(self):
        super().__init__(transformers.PreTrainedConfig(vocab_size=50, num_hidden_layers=0))
        self.table = torch.nn.Embedding(50, 50)

    def forward(self, input_ids, **kwargs):
        return transformers.modeling_outputs.CausalLMOutputWithPast(logits=self.table(input_ids))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_guides_decoder_gives_the_models_own_tokens(follow, device):
    follow(GUIDE)
    model, prompt = MyBigramModel().eval().to(device), torch.tensor([[3, 4], [5, 6]], device=device)
    expected, fast = model.generate(prompt, max_new_tokens=8), qplug.graphed(model)
    assert torch.equal(fast.generate(prompt, max_new_tokens=8), expected)
    assert fast.generate.reason is None
