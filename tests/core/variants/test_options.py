import re
from dataclasses import dataclass
from typing import Literal

import pytest

import qplug
from qplug.registry import backend_aliases
from qplug.variants.options import build_options, describe_options
from qplug.variants.resolve import resolve_variant
from qplug.variants.syntax import parse_variant, parse_variants


@dataclass(frozen=True)
class Options:
    flag: Literal["auto"] | bool = "auto"
    bits: Literal[4, 8] | None = None
    share: float | Literal["keep"] = 0.5
    count: int = 1
    path: str | None = None


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("flag", "False", False),
        ("flag", "auto", "auto"),
        ("bits", "8", 8),
        ("bits", "none", None),
        ("share", "keep", "keep"),
        ("share", "1e-1", 0.1),
        ("count", "0", 0),
        ("path", "12", "12"),
    ],
)
def test_values_take_the_declared_type(name, text, value):
    parsed = getattr(build_options(Options, {name: text}), name)
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("flag", "maybe", "flag must be true or false or auto, not 'maybe'"),
        ("bits", "5", "choose from 4, 8, none"),
        ("share", "nan", "share must be a number or keep"),
        ("count", "1.5", "count must be a whole number"),
        ("path", "", "path must be some text or none"),
    ],
)
def test_bad_values_say_what_is_expected(name, text, message):
    with pytest.raises(qplug.UsageError, match=re.escape(message)):
        build_options(Options, {name: text})


def test_options_describe_themselves():
    bits = describe_options(Options)[1]
    assert (bits.name, bits.default, bits.choices) == ("bits", "none", ("4", "8", "none"))


def test_variants_keep_their_spelling():
    first, second = parse_variants(" dense , sparse:min_k=640:include=a.*+b,")
    assert (first.text, second.text) == ("dense", "sparse:min_k=640:include=a.*+b")
    assert (second.backend, second.options) == ("sparse", {"min_k": "640", "include": "a.*+b"})
    assert parse_variant(r"coreml:path=C:\models\a.mlpackage").options == {"path": r"C:\models\a.mlpackage"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no backend was given"),
        ("dense,dense", "listed twice"),
        ("min_k=640", "names no backend"),
        ("dense:smooth", "has no value"),
        ("dense:min_k=1:min_k=2", "sets 'min_k' twice"),
        ("spares", "did you mean 'sparse'"),
        ("dense:mink=3", "did you mean 'min_k'"),
        ("dense:min_k=-1", "min_k must be 0 or more"),
        ("dense:kernel=sm9", "did you mean 'sm90'"),
        ("coreml:min_k=3", "coreml has no option 'min_k'"),
    ],
)
def test_wrong_variants_name_the_fix(text, message):
    with pytest.raises(qplug.UsageError, match=message):
        [resolve_variant(variant) for variant in parse_variants(text)]


def test_core_and_backend_options_are_told_apart():
    resolved = resolve_variant("sparse:min_k=640:prune=magnitude:protect=false")
    assert (resolved.core.min_k, resolved.core.protect, resolved.options.prune) == (640, False, "magnitude")


def test_every_public_name_resolves():
    assert all(getattr(qplug, name) is not None for name in qplug.__all__)


def test_other_names_unless_a_plugin_has_them(monkeypatch, tmp_path):
    resolved = [resolve_variant(text) for text in ("int8:rotate=false", "int8-sparse")]
    assert [(each.variant.text, each.plugin.name) for each in resolved] == [
        ("int8:rotate=false", "dense"),
        ("int8-sparse", "sparse"),
    ]
    (package := tmp_path / "theirs-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[qplug.backends]\nint8 = not_importable\n"
        "[qplug.backend_aliases]\nbyte = not_importable\nstray = no_backend\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("qplug.variants.syntax.backend_aliases", backend_aliases.__wrapped__)
    assert parse_variant("byte:a=1").backend == "int8"
    assert parse_variant("stray").backend == "stray"
    assert parse_variant("int8").backend == "int8"
