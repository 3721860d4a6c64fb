"""What a format cannot hold is refused before the work, with advice that works when it is followed."""

import copy
import re
import tomllib

import exports
import pytest
import torch
from command_line import Project, rows
from expert_models import todays_model
from language_models import language_model
from small_transformers import TOKENS, small_model

import qplug
from qplug.variants.recipe import Recipe

pytest.importorskip("gguf")
TENSORS = "compressed-tensors"


def llama(**changes):
    return lambda: language_model(
        "llama", vocab_size=exports.VOCABULARY, **{"num_hidden_layers": 1} | changes
    )


def companions():
    return {"tokenizer": exports.tokenizer(exports.LLAMA3_WORDS)}


def advised(message, format, given):
    """Each format and variant that a message leads to."""
    format = TENSORS if f"export to {TENSORS}" in message else format
    if lines := re.search(r'end the recipe with (".*")', message):
        added = tomllib.loads(lines[1].replace(" and ", "\n"))
        return [
            (format, Recipe({glob: text for glob, text in given.layers.items() if glob not in added} | added))
        ]
    return [(format, each) for each in re.search(r"quantize .*?as (.*)$", message)[1].split(" or ")]


def export(model, variant, format, folder):
    model = copy.deepcopy(model)
    inputs = {"input_ids": TOKENS % 90} | (
        {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    )
    # Statistics matter to an export only for smoothing.
    qplug.quantize(model, variant, [inputs] if "dense" in str(variant) else None)
    qplug.export(model, folder, format, companions=companions())


NARROW = llama(intermediate_size=72)
CASES = [
    (NARROW, "int4", TENSORS, r"do not divide the 72 features.* as int4:exclude=\*\.down_proj$"),
    (NARROW, "int4", "gguf", r"do not divide the 72 features.* as int4:exclude=\*\.down_proj$"),
    (NARROW, "dense:rotate=false:smooth=false", "gguf", r"do not divide.*exclude=\*\.down_proj$"),
    (NARROW, "sparse", TENSORS, "no scheme for sparse"),
    (NARROW, "fp8", "gguf", "no scheme for fp8"),
    (llama(hidden_size=72), "int4", TENSORS, r"do not divide.* as dense:\S+ or fp8$"),
    (llama(), "int4:exclude=*.k_proj", TENSORS, "as one layer"),
    (llama(), "dense:rotate=false:unsmoothed=*.o_proj+*.k_proj", TENSORS, "not smoothed alike"),
    (llama(), Recipe({"*": "int4", "*.up_proj": "fp8"}), TENSORS, "as one layer"),
    (llama(), Recipe({"*": "int4", "*.v_proj": "baseline"}), TENSORS, "as one layer"),
    (NARROW, Recipe({"*": "int4", "*.o_proj": "fp8"}), TENSORS, "do not divide"),
    (NARROW, Recipe({"*": "int4"}), "gguf", "do not divide"),
    (llama(hidden_act="gelu"), "int4", "gguf", "the activation gelu"),
    (lambda: small_model("t5"), "int4", TENSORS, "as a packed layer"),
    (lambda: todays_model("Falcon"), "int4", TENSORS, "as a packed layer"),
    (lambda: todays_model("Falcon"), "int4", "gguf", r"not for Falcon.* as dense:\S+ or fp8$"),
    (lambda: todays_model("Mixtral"), "int4:group=32:exclude=*.experts.0.*", TENSORS, "all experts"),
]


@pytest.mark.extended
@pytest.mark.parametrize(("make", "variant", "format", "message"), CASES)
def test_the_command_refuses_before_the_work_and_its_advice_works(tmp_path, make, variant, format, message):
    model = make()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(qplug.UsageError, match=message) as refusal:
        exports.planned(model, variant, format, companions())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for number, (other, advice) in enumerate(advised(str(refusal.value), format, variant)):
        export(model, exports.planned(model, advice, other, companions()), other, tmp_path / str(number))


@pytest.mark.extended
@pytest.mark.parametrize(("make", "variant", "format", "message"), CASES)
def test_the_advice_of_the_function_works(tmp_path, make, variant, format, message):
    model = make()
    with pytest.raises(qplug.UsageError, match=message) as refusal:
        export(model, variant, format, tmp_path / "refused")
    for number, (other, advice) in enumerate(advised(str(refusal.value), format, variant)):
        export(model, advice, other, tmp_path / str(number))


@pytest.mark.parametrize(
    ("owner", "name", "format", "message"),
    [
        ("model.layers.0.mlp.up_proj", "bias", TENSORS, "asks for no bias"),
        ("model.layers.0.mlp.up_proj", "bias", "gguf", "asks for no bias"),
        ("model", "extra", "gguf", r"no place for 'model\.extra'"),
    ],
)
def test_a_tensor_that_the_reader_would_drop_is_refused_before_the_work(owner, name, format, message):
    model = llama(mlp_bias=False)()
    model.get_submodule(owner).register_parameter(name, torch.nn.Parameter(torch.ones(192)))
    with pytest.raises(qplug.UsageError, match=message):
        exports.planned(model, "int4", format, companions())


def test_a_save_that_would_overwrite_a_users_file_is_refused_before_the_work(tmp_path, monkeypatch):
    project, model = Project(tmp_path), llama()()
    model.save_pretrained(tmp_path / "llama")
    companions()["tokenizer"].save_pretrained(tmp_path / "llama")
    qplug.quantize(model, "fp8")
    qplug.save(model, tmp_path / "out")
    project.write("out/tokenizer.json", "mine")
    monkeypatch.setattr("qplug.run.quantizing.compress", lambda *_, **__: 1 / 0)
    done = project.call("quantize --model llama --backend fp8 --out out")
    assert "tokenizer.json" in done.stdout + done.stderr
    assert done.returncode and (tmp_path / "out/tokenizer.json").read_text() == "mine"


def test_a_refusal_comes_before_the_calibration_data_is_read(tmp_path):
    project = Project(tmp_path)
    NARROW().save_pretrained(tmp_path / "llama")
    exports.tokenizer("qwen2").save_pretrained(tmp_path / "llama")
    project.write(
        "model.py",
        """
        import qplug, torch, transformers

        def calibration():
            open("calibrated", "w").close()
            return qplug.Calibration([torch.randint(96, (8, 64))], "random tokens")

        def build():
            model = transformers.AutoModelForCausalLM.from_pretrained("llama")
            companions = {"tokenizer": transformers.AutoTokenizer.from_pretrained("llama")}
            args = (torch.ones(1, 4, dtype=torch.long),)
            return qplug.Workload(model, args=args, calibration=calibration, companions=companions)
        """,
    )
    line = "quantize --model model.py:build --export gguf --out out --format json --backend"
    done = project.call(f"{line} int4:group=64")
    assert (done.returncode, (tmp_path / "calibrated").exists()) == (2, False), done.stderr
    advice = "int4:group=64:exclude=*.down_proj"
    assert advice in done.stderr
    done = project.call(f"{line} {advice}")
    assert (done.returncode, (tmp_path / "calibrated").exists()) == (0, True), done.stderr
    assert any("llama.cpp gives other tokens" in each for each in rows(done.stdout)[advice]["warnings"])


def test_quantize_has_no_time_limit_unless_one_is_given(tmp_path, monkeypatch):
    limits = []

    def session(kind, timeout, *_):
        limits.append(timeout)
        raise qplug.UsageError("far enough")

    monkeypatch.setattr("qplug.cli.quantize.session", session)
    project = Project(tmp_path)
    for flag in ("", "--timeout 5"):
        project.call(f"quantize --model model.py:build --backend dense --out out {flag}")
    assert limits == [float("inf"), 5]
