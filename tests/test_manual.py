"""Runs the commands that the guides show, and follows the manual's links."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from llama_cpp_programs import needs_llama_cpp
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def follow(page, folder):
    """Runs a page's `sh` and `python` listings in order, as in a clone. Those for a GPU are `console`."""
    (folder / "docs").symlink_to(ROOT / "docs")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    text, outputs = (ROOT / page).read_text(), []
    for language, script in re.findall(r"^```(sh|python)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        command = ["bash", "-ec", script] if language == "sh" else [sys.executable, "-c", script]
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        outputs.append(done.stdout)
    return outputs


def assert_recommends(report):
    assert re.search(r"The answer\n.*ship int.*\n +qplug quantize ", report, re.DOTALL), report


@pytest.mark.hub
@pytest.mark.manual
@pytest.mark.slow
@pytest.mark.timeout(1800)
@needs_llama_cpp
def test_the_guide_to_a_chat_model(tmp_path):
    report, in_llama_cpp, _, in_transformers, _ = follow("docs/guides/chat-model.md", tmp_path)
    assert_recommends(report)
    assert "ship int4 in llama.cpp" in report and "Paris" in in_llama_cpp and "Paris" in in_transformers
    config = json.loads((tmp_path / "chat-vllm" / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"


@pytest.mark.hub
@pytest.mark.manual
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_guide_to_a_diffusion_pipeline(tmp_path):
    assert_recommends(follow("docs/guides/diffusion-pipeline.md", tmp_path)[0])
    with Image.open(tmp_path / "sample.png") as image:
        assert image.size == (32, 32) and len(image.getcolors(32 * 32)) > 100


@pytest.mark.hub
@pytest.mark.manual
@pytest.mark.slow
def test_the_guide_to_a_model_of_your_own(tmp_path):
    _, report, _, printed = follow("docs/guides/own-model.md", tmp_path)
    assert_recommends(report)
    assert printed == "The nearer text is about a kitten.\n"


@pytest.mark.hub
@pytest.mark.manual
@pytest.mark.slow
def test_the_guide_to_an_embedding_model(tmp_path):
    report, _, printed = follow("docs/guides/embedding-model.md", tmp_path)
    assert_recommends(report)
    assert printed == "The nearer text is about a kitten.\n"


@pytest.mark.manual
@pytest.mark.slow
def test_the_page_on_the_command_line(tmp_path):
    grid, comparison = follow("docs/reference/cli.md", tmp_path)
    assert "geomean" in grid and "The answer" in comparison


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
