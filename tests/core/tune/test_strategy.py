import functools
import itertools
import math
import random
from dataclasses import replace

import pytest
from sample_reports import row

from qplug import Metric
from qplug.json_format import decode_record, encode_record
from qplug.measure.metrics import DEVICE
from qplug.tune import strategy
from qplug.tune.globs import short_recipe
from qplug.tune.goal import Goal, Limit, SizeLimit
from qplug.tune.solver import Option, blocks_of, solve, solve_for_room
from qplug.variants.globs import LayerNames
from qplug.variants.recipe import Recipe

KINDS = ["attn.q", "attn.k", "attn.to_out.0", "mlp.up", "mlp.down"]
LAYERS = [*(f"model.layers.{index}.{kind}" for index in range(24) for kind in KINDS), "head", "odd[1].*"]
NAMES = LayerNames(LAYERS)


@pytest.mark.parametrize("seed", range(10))
def test_the_solver_matches_brute_force(seed):
    draw = random.Random(seed).random
    units = [
        [Option(f"{i}", v, (f"{i}",), 1e-9 * draw(), 1e8 * (draw() - 0.2)) for v in "ab"] for i in range(5)
    ]
    mixes = ([each for each in mix if each] for mix in itertools.product(*([None, *unit] for unit in units)))
    best = max(sum(o.saving for o in mix) for mix in mixes if sum(o.effect for o in mix) <= 1e-9)
    taken = solve([option for unit in units for option in unit], 1e-9)
    assert sum(option.effect for option in taken) <= 1e-9
    assert len({option.unit for option in taken}) == len(taken)
    assert sum(option.saving for option in taken) == pytest.approx(best, rel=2e-3)


@pytest.mark.parametrize("seed", range(10))
def test_the_least_effect_within_a_room_matches_brute_force(seed):
    draw = random.Random(seed).random
    sizes = [1e8 * (0.2 + draw()) for _ in range(5)]
    # Each bit quarters the effect, so the wide mixes differ by a tiny share of the narrowest one's.
    units = [
        [Option(f"{i}", f"{bits}", (), (0.5 + draw()) * 4.0**-bits, -bits * size) for bits in (2, 6, 7, 8)]
        for i, size in enumerate(sizes)
    ]
    room = 5.1 * sum(sizes)
    mixes = (mix for mix in itertools.product(*units) if -sum(o.saving for o in mix) <= 7.1 * sum(sizes))
    taken = solve_for_room([option for unit in units for option in unit], room)
    assert sorted(option.unit for option in taken) == list("01234")
    assert -sum(option.saving for option in taken) <= 7.1 * sum(sizes)
    assert sum(o.effect for o in taken) == pytest.approx(
        min(sum(o.effect for o in m) for m in mixes), rel=2e-3
    )


def test_the_room_goes_first_to_a_layer_that_would_break_the_output():
    options = [
        *(Option("a", "narrow", (), math.inf, 2), Option("a", "wide", (), 1, 1)),
        *(Option("b", "narrow", (), 100, 2), Option("b", "wide", (), 1, 1)),
    ]
    assert set(solve_for_room(options, 1.5)) == set(options[1:3])
    assert set(solve_for_room(options, 0)) == set(options[::2])


def test_the_solver_leaves_out_what_saves_nothing_or_breaks_the_output():
    assert solve([Option("a", "v", ("a",), 0, 0), Option("b", "v", ("b",), math.inf, 5)], 1) == []


@pytest.mark.parametrize("seed", range(10))
def test_a_recipe_gives_back_exactly_the_choice(seed):
    generator = random.Random(seed)
    accepted = {variant: set(generator.sample(LAYERS, 110)) for variant in "ab"}
    weights = [generator.random() ** 3 for _ in range(3)]
    drawn = {layer: generator.choices(["a", "b", None], weights)[0] for layer in LAYERS}
    chosen = {layer: variant for layer, variant in drawn.items() if variant and layer in accepted[variant]}
    recipe = short_recipe(NAMES, chosen, accepted)
    assigned = recipe.assign(NAMES)
    assert {layer: variant for layer, variant in assigned.items() if layer in accepted[variant]} == chosen
    assert recipe.overridden(NAMES) == []


def test_a_regular_choice_takes_few_lines():
    blocks = LAYERS[:-2]
    chosen = {layer: "b" if layer.endswith("down") else "a" for layer in blocks}
    for index in (3, 5):
        del chosen[f"model.layers.{index}.attn.q"]
    recipe = short_recipe(NAMES, chosen, {"a": blocks, "b": blocks})
    assert list(recipe.layers.items()) == [
        ("*", "a"),
        ("*.down", "b"),
        ("model.layers.[35].attn.q", "baseline"),
    ]


def test_the_experts_of_a_stack_share_their_lines():
    experts = [f"b.{i}.experts.{e}.{kind}" for i in range(3) for e in range(12) for kind in ("up", "down")]
    others = [f"b.{i}.shared.0.down" for i in range(3)]
    chosen = {name: "b" if name.startswith("b.1.") and name.endswith("up") else "a" for name in experts}
    chosen |= dict.fromkeys(others, "c")
    names = LayerNames([*experts, *others])
    recipe = short_recipe(names, chosen, dict.fromkeys("abc", names.layers), experts)
    assert recipe.assign(names) == chosen
    assert len(recipe.layers) == 3
    assert recipe.layers["b.1.experts.*.up"] == "b"


def test_a_block_is_the_innermost_numbered_module_with_several_layers():
    blocks = blocks_of(LAYERS)
    assert blocks["model.layers.7.attn.to_out.0"] == blocks["model.layers.7.mlp.up"] == "model.layers.7"
    assert blocks["head"] == "head"


def test_limits():
    assert Limit("psnr_db", 40).load(43.0103) == pytest.approx(0.5)
    assert Limit("rel_error", 0.02).load(0.04) == pytest.approx(4)
    kl = Limit("kl", 0.08)
    steady, doubtful = ({"kl": Metric("kl", 0.07, stderr=stderr)} for stderr in (None, 0.006))
    assert kl.cautious_load(steady) < 1 < kl.cautious_load(doubtful)
    # Losses count from the baseline's own figure, in the direction that is worse, and a gain costs nothing.
    accuracy, wer = Limit("accuracy", 0.88, unchanged=0.9), Limit("wer_change", 0.02, unchanged=0)
    assert [accuracy.load(each) for each in (0.95, 0.89, 0.86)] == pytest.approx([0, 0.25, 4])
    assert [wer.load(each) for each in (-0.01, 0.01, 0.04)] == pytest.approx([0, 0.25, 4])
    paired = {
        "accuracy": Metric("accuracy", 0.9, stderr=0.05),
        "accuracy_change": Metric("", 0, stderr=0.005),
    }
    assert accuracy.cautious_load(paired) == pytest.approx(0.25)
    assert kl.load(0.079) < 1 < kl.cautious_load({"kl": Metric("kl", 0.079)})


def tightened(truth):
    """The attempts of a search in which each layer is thought to add a KL of 0.01."""
    options = [Option(layer, "a", (layer,), 0.01, 1 + index) for index, layer in enumerate(LAYERS)]

    def measure(recipe):
        return row("tuned", kl=truth(len(recipe.assign(NAMES))))

    spell = functools.partial(short_recipe, NAMES, accepted={"a": LAYERS})
    return list(strategy.tighten("mix", options, spell, Limit("kl", 1.0), measure))


@pytest.mark.parametrize(
    ("truth", "rounds"),
    [(lambda n: 0.01 * n, 1), (lambda n: 0.03 * n, 2), (lambda n: 0.7 + 0.01 * n, 4)],
    ids=["right", "too hopeful", "rounding floor"],
)
def test_the_budget_shrinks_until_the_limit_really_holds(truth, rounds):
    attempts = tightened(truth)
    assert [attempt.within_limit for attempt in attempts] == [False] * (rounds - 1) + [True]
    assert 0.7 < attempts[-1].result.metrics["kl"].value <= 0.9


def test_a_limit_that_nothing_meets_ends_the_search():
    attempts = tightened(lambda n: 1.5)
    assert 1 < len(attempts) <= strategy.MAX_ROUNDS
    assert not any(attempt.within_limit for attempt in attempts)


def test_only_a_clear_gain_within_the_limit_is_ranked():
    speedups = {"good": (1.2, 1.1, 1.3), "best": (1.5, 1.4, 1.6), "noise": (1.05, 0.95, 1.1), "slow": 0.5}
    attempts = [
        strategy.Attempt(name, Recipe({}), row(name, device_speedup=speedup), True)
        for name, speedup in speedups.items()
    ]
    attempts.append(replace(attempts[1], name="damaged", within_limit=False))
    assert [each.name for each in strategy.rank(attempts, row("baseline"), DEVICE)] == ["best", "good"]


def test_blocks_are_credited_with_what_fusion_saves():
    layers = ["b.0.x", "b.0.y", "b.1.x", "b.1.y"]
    # Each layer alone loses 0.5 ms, and yet the fused model gains 4 ms.
    result = row("a", device_ms=4.0, device_speedup=2.0)
    survey = strategy.Survey(result, dict.fromkeys(layers, 0.25), dict.fromkeys(layers, -0.5))
    options = strategy.block_options([survey], layers, dict(zip(layers, [2, 2, 1, 1], strict=True)), DEVICE)
    assert options == [
        Option("b.0", "a", ("b.0.x", "b.0.y"), 0.5, 3),
        Option("b.1", "a", ("b.1.x", "b.1.y"), 0.5, 1),
    ]


@pytest.mark.parametrize(
    "limit", [SizeLimit("disk_bytes", 9), SizeLimit("bits_per_weight", 4), Limit("wer", 0.1)]
)
def test_a_limit_keeps_its_kind_on_the_way_to_a_worker(limit):
    goal = Goal(limit, "size")
    assert decode_record(Goal, encode_record(goal)) == goal
