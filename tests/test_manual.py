"""Runs the commands that the README and the guide's recipes show, and follows the manual's links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def listings(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_readme_commands(tmp_path):
    (script,) = (listing for listing in listings("README.md", "sh") if listing.startswith("qplug"))
    run(["bash", "-ec", script], tmp_path)
    assert (tmp_path / "results" / "report.html").is_file()
    assert (tmp_path / "tuned" / "recipe.toml").is_file()


def test_the_readme_python(tmp_path):
    (script,) = listings("README.md", "python")
    output = run([sys.executable, "-c", script + "print([row.status for row in report.results])"], tmp_path)
    assert output.endswith("['ok', 'ok', 'ok']\n")
    assert (tmp_path / "compressed" / "qplug.json").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("script", listings("docs/choosing.md", "sh"), ids=lambda text: text.splitlines()[-1])
def test_the_recipes(script, tmp_path):
    assert "baseline" in run(["bash", "-ec", script], tmp_path)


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
