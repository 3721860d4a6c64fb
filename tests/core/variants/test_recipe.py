import pytest

from qplug import UsageError
from qplug.variants.globs import LayerNames
from qplug.variants.recipe import MAX_BYTES, Recipe, read_recipe

LAYERS = LayerNames(["blocks.0.up", "blocks.0.down", "blocks.1.up", "head"])


def test_the_last_matching_line_decides():
    recipe = Recipe({"blocks.1.up": "bnb", "blocks.*": "dense", "*.down": "baseline"})
    assert recipe.assign(LAYERS) == {"blocks.0.up": "dense", "blocks.1.up": "dense"}
    assert recipe.overridden(LAYERS) == ["blocks.1.up"]
    assert recipe.variants == ["bnb", "dense"]


def test_a_line_that_matches_nothing_is_an_error():
    with pytest.raises(UsageError, match=r"'block\.0\.up' matches no layer.*'blocks\.0\.up'"):
        Recipe({"*": "dense", "block.0.up": "baseline"}).assign(LAYERS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_recipe_survives_the_disk_in_order(encoding, tmp_path):
    lines = [
        ("z*", "bnb:kind=nf4"),
        ('a"\\层😀\n', "dense"),
        ("head", "bnb"),
        ("\x7f", "bnb"),
        ("*", "baseline"),
    ]
    (tmp_path / "recipe.toml").write_text(Recipe(dict(lines)).to_toml(), encoding, newline="\r\n")
    assert list(read_recipe(tmp_path / "recipe.toml").layers.items()) == lines


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"needs a \[layers\] table"),
        ('"*" = "dense"', r"globs go under \[layers\]"),
        ('[layers]\n* = "dense"', "is not TOML"),
        ('[layers]\n"a" = "dense"\n"a" = "bnb"', "is not TOML"),
        ('[layers]\nblocks.0.up = "dense"', "quote both sides"),
        ('version = 2\n[layers]\n"*" = "dense"', "has version 2"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "over 64 levels deep", id="arrays"),
        pytest.param("a = " + "{b=" * 5000 + "1" + "}" * 5000, "over 64 levels deep", id="tables"),
        pytest.param("a." * 100_000 + "a = 1", "over 64 levels deep", id="dotted"),
        pytest.param("#" * (MAX_BYTES + 1), "over the limit of 1,000,000 bytes", id="large"),
    ],
)
def test_a_wrong_recipe_is_refused(text, message, tmp_path):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_recipe(tmp_path / "recipe.toml")


def test_a_missing_recipe_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read the recipe .*none\.toml"):
        read_recipe(tmp_path / "none.toml")


@pytest.mark.parametrize("glob", ["*.q", "alias", "none+a.q", "a.q.base_layer"])
def test_a_line_knows_a_layer_by_all_its_names(glob):
    layers = LayerNames({"a.q.base_layer": ["a.q.base_layer", "alias"], "a+k": ["a+k"]})
    assert Recipe({"*": "dense", glob: "baseline"}).assign(layers) == {"a+k": "dense"}
    assert Recipe({"a+k": "dense"}).assign(layers) == {"a+k": "dense"}
