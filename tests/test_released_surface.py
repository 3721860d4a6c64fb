"""What the README and docs/ show stays. Add the names that a release documents, and never take one out."""

import json
from pathlib import Path

import pytest
from surface import surface

RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text())


@pytest.fixture(scope="module")
def present():
    return surface()


@pytest.mark.parametrize("name", RELEASED["callables"])
def test_a_released_call_still_binds(present, name):
    old, new = RELEASED["callables"][name], present["callables"][name]
    # A parameter that had to be given may gain a default.
    new = [bare if (bare := each.partition("=")[0]) in old else each for each in new]
    positional = [each for each in old if not each.startswith("*")]
    assert new[: len(positional)] == positional
    assert set(old) <= set(new)
    assert all("=" in each for each in new if each not in old)


@pytest.mark.parametrize("part", ["hooks", "commands", "files"])
def test_hook_arguments_flags_and_report_fields_stay(present, part):
    lost = {name: set(old) - set(present[part][name]) for name, old in RELEASED[part].items()}
    assert not any(lost.values()), lost
