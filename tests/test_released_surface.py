"""What was released stays. Add a release's new names to the file, and never take one out."""

import json
import pickle
from pathlib import Path

import pytest
from surface import surface

from qplug.layers import foreign_linear, label
from qplug_fusion import unet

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


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("qplug.compress.origin", "Origin", label.LayerLabel),
        ("qplug.compress.adoption", "_new_adopted", foreign_linear._new_drop_in),
        ("qplug_int8.fusion.blocks", "ResnetBlock2D", unet.ResnetBlock2D),
    ],
)
def test_the_names_in_a_pickled_model_still_resolve(module, name, expected):
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is expected
